"""The engines around a model, for the plain loop, and whole weights out of any of them."""

import re

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

ENGINES = ["ddp", "fsdp1", "fsdp2"]


def shard(model, unit, mesh):
    for module in model.modules():
        if isinstance(module, unit):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def wrap(engine, model, unit, device):
    """Starts the process group. Each module of the type `unit` is sharded by itself."""
    dist.init_process_group(dist.Backend.default_device_backend_map[device.type])
    model.to(device)
    if engine == "ddp":
        return DistributedDataParallel(model)
    if engine == "fsdp1":
        policy = ModuleWrapPolicy({unit})
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=device, use_orig_params=True
        )
    return shard(model, unit, init_device_mesh(device.type, (dist.get_world_size(),)))


def full_weights(model):
    """Whole copies of all parameters, under the names that they have in the bare net. Collective."""
    weights = {}
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        for name, parameter in model.named_parameters():
            if isinstance(parameter, DTensor):
                parameter = parameter.full_tensor()
            weights[re.sub(r"\b(_fsdp_wrapped_module|module|net)\.", "", name)] = parameter.detach().clone()
    return weights
