"""Finds the engine that runs a model."""

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from keepstep._engines import ddp, fsdp1, fsdp2, zero
from keepstep._engines.base import Engine
from keepstep._engines.inspection import wrapped_by
from keepstep._errors import UnsupportedError


def is_deepspeed(module: nn.Module) -> bool:
    return hasattr(type(module), "zero_optimization_stage")


def find_engine(model: nn.Module) -> Engine:
    layer: nn.Module | None = model
    while layer is not None:
        if isinstance(layer, DistributedDataParallel):
            return ddp.DDP(layer)
        if is_deepspeed(layer):
            return zero.engine_for(layer)
        layer = wrapped_by(layer)
    modules = list(model.modules())
    if any(isinstance(module, FullyShardedDataParallel) for module in modules):
        return fsdp1.FSDP1(model)
    if any(hasattr(type(module), "_get_fsdp_state") for module in modules):
        return fsdp2.FSDP2(model)
    for module in modules:
        if isinstance(module, DistributedDataParallel) or type(module).__name__.startswith("DDP"):
            raise UnsupportedError("DDP must wrap the whole model, with DistributedDataParallel.")
    return Engine(model)


def is_distributed(model: nn.Module) -> bool:
    """Whether an engine ties the model to other ranks."""
    kinds = (DistributedDataParallel, FullyShardedDataParallel)
    return any(
        isinstance(m, kinds) or is_deepspeed(m) or hasattr(type(m), "_get_fsdp_state")
        for m in model.modules()
    )
