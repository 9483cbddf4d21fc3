"""The engines around a model, for the plain loop, and whole weights out of any of them."""

import importlib
import re

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

ZERO_STAGES = {"zero2": 2, "zero3": 3}
ENGINES = ["ddp", "fsdp1", "fsdp2", *ZERO_STAGES]


def import_deepspeed(device):
    """With a GPU, call it only on a rank. It may start CUDA, after which no rank could be forked."""
    if device.type == "cpu":
        # It imports Lightning, which the other engines must not need.
        return importlib.import_module("on_cpu").import_deepspeed()
    return importlib.import_module("deepspeed")


def zero_config(engine, bucket_size=200):
    """With the default sizes a small model would never be partitioned, and buckets would take gigabytes."""
    return {
        "train_micro_batch_size_per_gpu": 8,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": ZERO_STAGES[engine],
            "reduce_bucket_size": bucket_size,
            "allgather_bucket_size": bucket_size,
            "stage3_prefetch_bucket_size": bucket_size,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        },
    }


def shard(model, unit, mesh):
    for module in model.modules():
        if isinstance(module, unit):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def wrap(engine, model, unit, device, make_optimizer, **zero_options):
    """Starts the process group. Returns the wrapped model, and the object whose `step` updates it."""
    dist.init_process_group(dist.Backend.default_device_backend_map[device.type])
    model.to(device)
    if engine in ZERO_STAGES:
        deepspeed = import_deepspeed(device)
        optimizer = make_optimizer(model.parameters())
        config = zero_config(engine, **zero_options)
        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        return model, model
    model = _wrap_in_torch(engine, model, unit, device)
    return model, make_optimizer(model.parameters())


def _wrap_in_torch(engine, model, unit, device):
    """Each module of the type `unit` is sharded by itself."""
    if engine == "ddp":
        return DistributedDataParallel(model)
    if engine == "fsdp1":
        policy = ModuleWrapPolicy({unit})
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=device, use_orig_params=True
        )
    return shard(model, unit, init_device_mesh(device.type, (dist.get_world_size(),)))


def _gathered_from_zero(parameter):
    shards = [parameter.ds_tensor.new_empty(parameter.ds_tensor.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, parameter.ds_tensor.detach())
    return torch.cat(shards)[: parameter.ds_numel].view(parameter.ds_shape)


def full_weights(model):
    """Returns whole copies of all parameters, under their names in the bare net. All ranks must call it."""
    weights = {}
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        for name, parameter in model.named_parameters():
            if isinstance(parameter, DTensor):
                parameter = parameter.full_tensor()
            if hasattr(parameter, "ds_tensor"):
                parameter = _gathered_from_zero(parameter)
            weights[re.sub(r"\b(_fsdp_wrapped_module|module|net)\.", "", name)] = parameter.detach().clone()
    return weights
