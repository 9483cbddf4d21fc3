"""The places where an engine expects the model's parameters, and what it must be told when they change."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from keepstep._engines.base import Engine
from keepstep._engines.fsdp1 import FSDP1
from keepstep._engines.fsdp2 import FSDP2
from keepstep._engines.inspection import own_parameters
from keepstep._engines.zero import Zero, Zero3
from keepstep._engines.zero_state import shape_of

Slot = tuple[nn.Module, str]


def slots(engine: Engine, modules: Iterable[nn.Module]) -> dict[Slot, tuple[Any, torch.Size]]:
    """The parameter that the optimizer would know for each slot, with its whole shape."""
    found = {(m, name): (p, shape_of(p)) for m in modules for name, p in own_parameters(m)}
    for group in engine.groups if isinstance(engine, FSDP2) else ():
        for state in group.fsdp_params:
            found[state._module_info.module, state._module_info.param_name] = (
                state.sharded_param,
                state.sharded_param.shape,
            )
    for handle in engine.handles if isinstance(engine, FSDP1) else ():
        flat = handle.flat_param
        for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
            found[info.module, info.param_name] = flat._params[index] if flat._params else flat, shape
    return found


def swap(engine: Engine, old: Any, new: Any) -> None:
    """For a frozen parameter that an engine which does not shard it may simply let go."""
    for owner in (engine.engine, engine.optimizer) if isinstance(engine, Zero) else ():
        if old in getattr(owner, "param_names", ()):
            owner.param_names[new] = owner.param_names.pop(old)


def forget(engine: Engine, parameter: Any) -> None:
    """For a parameter that the model no longer has."""
    if isinstance(engine, Zero3) and hasattr(parameter, "ds_status"):
        if not engine.coordinator.is_invalid_trace():
            engine.coordinator._invalidate_trace()  # which would go on prefetching it
        parameter.ds_active_sub_modules.clear()
        parameter.partition()
        parameter.ds_persist = False
        persistent = engine.offload.persistent_parameters
        persistent[:] = [other for other in persistent if other is not parameter]
        for module in engine.engine.module.modules():
            getattr(module, "_external_params", {}).pop(id(parameter), None)


def rename(engine: Engine, parameter: Any, name: str) -> None:
    """DeepSpeed saves under the names that it saw at the start."""
    for owner in (engine.engine, engine.optimizer) if isinstance(engine, Zero) else ():
        if parameter in getattr(owner, "param_names", ()):
            owner.param_names[parameter] = name
