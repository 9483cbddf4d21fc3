"""The real engines, on the ranks of a test."""

import re

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from support import devices, toy
from support.ranks import world_size

if (
    torch.__version__ < "2.8" and not torch.cuda.device_count()
):  # its gloo sums where FSDP2 asks for an average
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    _fsdp_collectives._get_gradient_divide_factors = lambda *_: (1.0, float(world_size()))
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()  # its HSDP insists on an event
    torch.accelerator.current_stream = torch.cpu.current_stream  # to wait for that event


# The options that leave each rank to itself.
UNCONNECTED = {"auto_microbatch": False, "lockstep": False, "hang_report": False}


def cases(*names):
    """Engine names as test parameters. Only the current environment has DeepSpeed."""
    import pytest  # not at the top, because the GPU check runs without it

    return [pytest.param(name, marks=[pytest.mark.current] * name.startswith("zero")) for name in names]


def zero_config(stage, **options):
    # With the default sizes a toy model would never be partitioned, and buckets would take gigabytes.
    sizes = {"reduce_bucket_size": 200, "allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 200}
    sizes |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    return {
        "train_micro_batch_size_per_gpu": toy.BATCH,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, **sizes, **options},
    }


def join():
    if dist.is_initialized():
        return
    if devices.IS_SIMULATED:
        torch.cuda.set_device(devices.own())
    dist.init_process_group(devices.BACKEND)


def _device_of(model):
    return next((p.device for p in model.parameters() if p.is_cuda), torch.device("cpu"))


def shard(model, units=(toy.Block,), mesh=None, **options):
    mesh = init_device_mesh(_device_of(model).type, (world_size(),)) if mesh is None else mesh
    for module in reversed(list(model.modules())):
        if isinstance(module, units) or module is model:
            fully_shard(module, mesh=mesh, **options)
    return model


def wrap(engine, model, units=(toy.Block,), optimizer=toy.sgd, accumulate=1, **options):
    """For plain loops. Returns the wrapped model and the object to call `step()` on."""
    join()
    if devices.IS_SIMULATED:
        model.to(devices.own())
    if engine.startswith("zero"):
        import deepspeed

        config = zero_config(int(engine[-1]), **options) | {"gradient_accumulation_steps": accumulate}
        wrapped = deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=config)[0]
        return wrapped, wrapped
    if engine == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, **options)
    elif engine == "fsdp1":
        policy = ModuleWrapPolicy(set(units))
        options = {"use_orig_params": True} | options
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=_device_of(model), **options
        )
    elif engine == "fsdp2":
        shard(model, units, **options)
    return model, optimizer(model.parameters())


def plain_name(name):
    return re.sub(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|^module)\.", "", name)


def full_weights(model):
    """Whole copies of all parameters on the host, under the unwrapped names. Collective."""

    def whole(parameter):
        if hasattr(parameter, "ds_id"):
            parts = [torch.empty_like(parameter.ds_tensor) for _ in range(world_size())]
            dist.all_gather(parts, parameter.ds_tensor.detach())
            return torch.cat(parts)[: parameter.ds_numel].view(parameter.ds_shape)
        return (parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter).detach().clone()

    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        return {plain_name(name): whole(parameter).cpu() for name, parameter in model.named_parameters()}


def rebuild_buckets(model):
    """DDP does this once, before its second step. No smaller batch would help a failure there."""
    if hasattr(model, "reducer"):
        model.reducer._rebuild_buckets()
