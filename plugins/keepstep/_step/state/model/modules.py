"""Tells which modules and attributes hold the user's state."""

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from keepstep._tree import wrapped_by

OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def is_metric(module: nn.Module) -> bool:
    return "_defaults" in vars(module) and "_reductions" in vars(module)


def keeps_own_state(module: nn.Module) -> bool:
    """An engine resets its wrapper, a metric has its own states, and a lazy layer stays made."""
    return wrapped_by(module) is not None or is_metric(module) or isinstance(module, LazyModuleMixin)


def is_engines(name: object) -> bool:
    """ZeRO-3 keeps its own counts on each module."""
    return isinstance(name, str) and name.startswith(
        ("ds_", "applied_pre", "applied_post", "_external_params")
    )
