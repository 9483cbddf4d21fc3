"""Sees the user's modules and parameters through whatever an engine has made of them."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

# By class name, so that asking does not import an engine.
_INNER_MODULE = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
}


@functools.lru_cache(maxsize=1024)
def _inner_name(kind: type) -> str | None:
    return next((_INNER_MODULE[c.__name__] for c in kind.__mro__ if c.__name__ in _INNER_MODULE), None)


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside an engine's, compiler's or checkpointing wrapper. None for other modules."""
    kind: type = type(module)
    name = _inner_name(kind)
    return None if name is None else module._modules.get(name)


def own_parameters(module: nn.Module) -> list[tuple[str, Any]]:
    """Past ZeRO-3's dict, which gathers what is read from it. A scripted module's registry is no dict."""
    registry: Any = module._parameters
    items = dict.items(registry) if isinstance(registry, dict) else registry.items()
    return [(name, parameter) for name, parameter in items if parameter is not None]


def parameters_by_module(modules: Iterable[nn.Module]) -> dict[nn.Module, list[Tensor]]:
    """Each module's own parameters, as the optimizer knows them."""
    own: dict[nn.Module, list[Tensor]] = {module: [] for module in modules}
    sharded: dict[nn.Module, list[Tensor]] = {}
    for module in own:
        for parameter in module._parameters.values():
            if hasattr(parameter, "_param_infos"):  # FSDP1 took the parameters away from their modules
                flat: Any = parameter
                for info in (*flat._param_infos, *flat._shared_param_infos):
                    sharded.setdefault(info.module, []).append(flat)
            elif parameter is not None:
                own[module].append(parameter)
        for parameter_state in fsdp2_parameters(module):  # a gathered unit shows temporary copies
            info = parameter_state._module_info
            for owner in (info.module, *info.shared_modules):
                sharded.setdefault(owner, []).append(parameter_state.sharded_param)
    return own | sharded


def fsdp2_parameters(module: Any) -> list[Any]:
    return [parameter for group in fsdp2_groups(module) for parameter in group.fsdp_params]


def fsdp2_groups(module: Any) -> list[Any]:
    """The parameter groups that `fully_shard(module)` made, if it was called."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def optimized_parameters(optimizers: Iterable[Any]) -> set[Tensor]:
    found: set[Tensor] = set()
    for optimizer in optimizers:
        groups = [group["params"] for group in getattr(optimizer, "param_groups", ())]
        # DeepSpeed puts flat partitions in the groups, and keeps the model's parameters aside.
        for name in ("bit16_groups", "fp16_groups", "bf16_groups"):
            groups += getattr(optimizer, name, ())
        for group in groups:
            found.update(group)
    return found
