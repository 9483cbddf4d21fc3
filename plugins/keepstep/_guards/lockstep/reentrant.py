"""Notices a reentrant activation checkpoint that is detached, because none of its inputs needs a gradient.

Such a checkpoint runs its modules under `no_grad`, and backward never comes to run them again. So their
parameters silently get no gradient.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from keepstep._frames import calling_line
from keepstep._patching import replaced, watch_calls

# Each of these has a `CheckpointFunction`. DeepSpeed's counts only if the user has imported it.
_LIBRARIES = ("torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing")


class DetachedCheckpoints:
    """Patches the checkpoint functions until `cleanup` closes."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.has_occurred = False  # in this pass
        # For each watched module that has run in one during this pass, this has the line that called it.
        self.inside: dict[nn.Module, str] = {}
        self._to_watch: Callable[[], Iterable[nn.Module]] | None = None
        self._calling_line: str | None = None  # of the detached checkpoint that is running
        self._hooks = cleanup.enter_context(ExitStack())
        for name in _LIBRARIES:
            library = sys.modules.get(name)
            if library is not None:
                function = library.CheckpointFunction
                earlier = inspect.getattr_static(function, "apply")  # It is torch's, or another session's.
                cleanup.enter_context(replaced(function, "apply", classmethod(partial(self._apply, earlier))))

    def begin(self, to_watch: Callable[[], Iterable[nn.Module]] | None) -> None:
        """Starts a pass. The modules are asked for, and hooked, only if a checkpoint is detached."""
        self.has_occurred = False
        self.inside = {}
        self._to_watch = to_watch

    def stop_watching(self) -> None:
        self._to_watch = None
        self._hooks.close()

    def _apply(self, earlier: Any, function: type[torch.autograd.Function], *args: object) -> object:
        apply = earlier.__get__(None, function)  # The function may be a subclass with a backward of its own.
        if not torch.is_grad_enabled() or any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return apply(*args)
        self.has_occurred = True
        if self._to_watch is not None:
            watch_calls(self._hooks, self._to_watch(), self._on_forward)
            self._to_watch = None
        self._calling_line = calling_line()
        # No hook runs in a module that is compiled in place, so the checkpointed callable is looked at too.
        called = _module_of(args[0])
        if called is not None:
            self.inside.setdefault(called, self._calling_line)
        try:
            return apply(*args)
        finally:
            self._calling_line = None

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if self._calling_line:
            self.inside.setdefault(module, self._calling_line)


def _module_of(function: object) -> nn.Module | None:
    """Returns the module that `function` calls as a whole, if it plainly does."""
    if isinstance(function, partial):
        function = function.func
    if getattr(function, "__name__", None) in ("_wrapped_call_impl", "forward"):
        function = getattr(function, "__self__", None)
    if isinstance(function, nn.Module):
        return function
    return None
