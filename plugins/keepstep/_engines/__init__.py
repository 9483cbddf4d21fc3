"""Finds the engine that runs a model. Each folder holds one engine's private names, reset and stand-in."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from keepstep._engines.base import Engine, Replica, Slot, optimized_parameters, shape_of
from keepstep._engines.ddp import DDP
from keepstep._engines.ddp.stand_in import DDPStandIn
from keepstep._engines.fsdp1 import FSDP1
from keepstep._engines.fsdp1.stand_in import FSDP1StandIn
from keepstep._engines.fsdp2 import FSDP2
from keepstep._engines.fsdp2.stand_in import FSDP2StandIn
from keepstep._engines.stand_in import StandIn, bits
from keepstep._engines.zero import Zero, Zero1, Zero3
from keepstep._engines.zero.stand_in import Zero1StandIn, Zero3StandIn, ZeroStandIn
from keepstep._errors import UnsupportedError
from keepstep._tree import unwrapping

# The first engine that has a unit in a model runs it.
ENGINES: dict[type[Engine], type[StandIn]] = {
    DDP: DDPStandIn,
    Zero1: Zero1StandIn,
    Zero3: Zero3StandIn,
    Zero: ZeroStandIn,
    FSDP1: FSDP1StandIn,
    FSDP2: FSDP2StandIn,
}


def find_engine(model: nn.Module) -> Engine:
    wrappers, modules = list(unwrapping(model)), list(model.modules())
    for kind in ENGINES:
        for unit in filter(kind.is_unit, wrappers if kind.wraps_all else modules):
            return kind(unit if kind.wraps_all else model)
    if any(DDP.is_unit(module) or type(module).__name__.startswith("DDP") for module in modules):
        raise UnsupportedError("DDP must wrap the whole model, with DistributedDataParallel.")
    return Engine(model)


def is_unit(module: nn.Module) -> bool:
    return any(kind.is_unit(module) for kind in ENGINES)


def parameters_by_module(modules: Iterable[nn.Module]) -> dict[nn.Module, list[Any]]:
    """Each module's own parameters, as the optimizer knows them."""
    own = {module: [p for p in module._parameters.values() if p is not None] for module in modules}
    taken: dict[nn.Module, list[Tensor]] = {}
    for module in own:
        own[module] = [parameter for parameter in own[module] if not FSDP1.is_flat(parameter)]
        for owner, parameter in (*FSDP1.parameters_taken_by(module), *FSDP2.parameters_taken_by(module)):
            taken.setdefault(owner, []).append(parameter)
    return own | taken
