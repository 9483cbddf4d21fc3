"""Finds the engine that spreads a model over the ranks: DDP, FSDP1, FSDP2 or DeepSpeed's ZeRO.

Each engine has a folder, and no other code touches its private names. The folder holds an `Engine`, which
can reset it after an abandoned attempt, and a `StandIn`, which lets ranks take different paths through it.
A *unit* is a module that an engine has wrapped or sharded.
"""

from collections.abc import Iterable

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

# The first engine that has a unit in a model runs it. `Zero` accepts any stage, so it follows its subclasses.
ENGINES: dict[type[Engine], type[StandIn]] = {
    DDP: DDPStandIn,
    Zero1: Zero1StandIn,
    Zero3: Zero3StandIn,
    Zero: ZeroStandIn,
    FSDP1: FSDP1StandIn,
    FSDP2: FSDP2StandIn,
}


def find_engine(model: nn.Module) -> Engine:
    """Returns the engine of a model, which is a plain `Engine` if nothing distributes it."""
    wrappers = list(unwrapping(model))
    modules = list(model.modules())
    for kind in ENGINES:
        if kind.wraps_all:
            for wrapper in wrappers:
                if kind.is_unit(wrapper):
                    return kind(wrapper)
        elif any(map(kind.is_unit, modules)):
            return kind(model)
    # Torch's `replicate` wraps nothing. It gives the module a class whose name begins with DDP.
    if any(DDP.is_unit(module) or type(module).__name__.startswith("DDP") for module in modules):
        raise UnsupportedError("DDP must wrap the whole model, with DistributedDataParallel.")
    return Engine(model)


def is_unit(module: nn.Module) -> bool:
    """Whether any engine has wrapped or sharded that very module."""
    return any(kind.is_unit(module) for kind in ENGINES)


def parameters_by_module(modules: Iterable[nn.Module]) -> dict[nn.Module, list[Tensor]]:
    """Returns each module's own parameters as the optimizer knows them, even where FSDP has taken them."""
    own: dict[nn.Module, list[Tensor]] = {}
    taken: dict[nn.Module, list[Tensor]] = {}
    for module in dict.fromkeys(modules):
        registered = module._parameters.values()
        own[module] = [each for each in registered if each is not None and not FSDP1.is_flat(each)]
        for owner, parameter in FSDP1.parameters_taken_by(module) + FSDP2.parameters_taken_by(module):
            taken.setdefault(owner, []).append(parameter)
    return own | taken
