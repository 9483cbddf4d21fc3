"""Finds the stand-in for an engine."""

from collections.abc import Mapping

from torch import nn
from torch.distributed.tensor import DTensor

from keepstep._engines.base import Engine
from keepstep._engines.ddp import DDP
from keepstep._engines.fsdp1 import FSDP1
from keepstep._engines.fsdp2 import FSDP2
from keepstep._engines.stand_ins import ddp, fsdp1, fsdp2, zero, zero3
from keepstep._engines.stand_ins.base import StandIn
from keepstep._engines.zero import Zero, Zero3
from keepstep._errors import UnsupportedError


def find_stand_in(engine: Engine, names: Mapping[nn.Module, str]) -> StandIn:
    groups = engine.groups if isinstance(engine, FSDP2) else []
    by_fsdp = {id(p.sharded_param) for group in groups for p in group.fsdp_params if not p.is_dtensor}
    for module, name in names.items():
        if any(isinstance(p, DTensor) and id(p) not in by_fsdp for p in module.parameters(recurse=False)):
            raise UnsupportedError(f"{name} is tensor parallel, so its forward has collectives of its own.")
    if isinstance(engine, DDP):
        return ddp.DDPStandIn(engine, names)
    if isinstance(engine, FSDP1):
        return fsdp1.FSDP1StandIn(engine, names)
    if isinstance(engine, FSDP2):
        return fsdp2.FSDP2StandIn(engine, names)
    if isinstance(engine, Zero3):
        return zero3.Zero3StandIn(engine, names)
    if isinstance(engine, Zero):
        return zero.Zero1StandIn(engine, names) if engine.stage == 1 else zero.ZeroStandIn(engine, names)
    return StandIn(names)
