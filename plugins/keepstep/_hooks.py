"""Hooks on the user's modules that copies, TorchScript and `torch.compile` do not notice."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from keepstep._patching import never_compiled, replaced


class ModuleHook:
    """A hook that must also run under `torch.compile`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @never_compiled
    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


class EagerHook(ModuleHook):
    """A hook that `torch.compile` traces as nothing, so that it breaks no graph."""

    @never_compiled
    def __call__(self, *args: Any) -> Any:
        return None if torch.compiler.is_compiling() else self._function(*args)


@contextmanager
def before_forward(module: nn.Module, hook: ModuleHook) -> Iterator[None]:
    with module.register_forward_pre_hook(hook), _hidden_in(module._forward_pre_hooks):
        yield


@contextmanager
def after_forward(module: nn.Module, hook: ModuleHook) -> Iterator[None]:
    """Also after a forward that raises."""
    with module.register_forward_hook(hook, always_call=True), _hidden_in(module._forward_hooks):
        yield


@contextmanager
def _hidden_in(hooks: dict[int, Any]) -> Iterator[None]:
    """Users copy, pickle and script models in the middle of a run, and must get them without our hooks.

    A module's call reads `items()`. TorchScript reads `values()`, and would try to compile each hook.
    """

    def others() -> dict[int, Any]:
        return {key: hook for key, hook in hooks.items() if not isinstance(hook, ModuleHook)}

    with (
        replaced(hooks, "values", lambda: others().values()),
        replaced(hooks, "__reduce_ex__", lambda _: (OrderedDict, (), None, None, iter(others().items()))),
    ):
        yield
