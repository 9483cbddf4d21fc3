"""Notices a reentrant checkpoint none of whose inputs needs a gradient. It is cut off from backward."""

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

_LIBRARIES = ("torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing")


class CutCheckpoints:
    def __init__(self, cleanup: ExitStack) -> None:
        self.has_occurred = False  # in this pass
        self.inside: dict[nn.Module, str] = {}  # the watched modules that ran in one, with the caller's line
        self._to_watch: Callable[[], Iterable[nn.Module]] | None = None
        self._line: str | None = None
        self._hooks = cleanup.enter_context(ExitStack())
        for library in filter(None, map(sys.modules.get, _LIBRARIES)):
            base = library.CheckpointFunction
            earlier = inspect.getattr_static(base, "apply")  # torch's, or another session's
            cleanup.enter_context(replaced(base, "apply", classmethod(partial(self._apply, earlier))))

    def begin(self, to_watch: Callable[[], Iterable[nn.Module]] | None) -> None:
        """Starts a pass. The modules are asked for, and hooked, only if a checkpoint is cut off."""
        self.has_occurred, self.inside, self._to_watch = False, {}, to_watch

    def stop_watching(self) -> None:
        self._to_watch = None
        self._hooks.close()

    def _apply(self, earlier: Any, kind: Any, *args: Any) -> Any:
        apply = earlier.__get__(None, kind)  # `kind` may be a subclass with a backward of its own
        if not torch.is_grad_enabled() or any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return apply(*args)
        self.has_occurred = True
        to_watch, self._to_watch = self._to_watch, None
        watch_calls(self._hooks, to_watch() if to_watch else (), self._on_forward)
        self._line = calling_line()
        if (called := _module_of(args[0])) is not None:  # no hook runs in a module that is compiled in place
            self.inside.setdefault(called, self._line)
        try:
            return apply(*args)
        finally:
            self._line = None

    def _on_forward(self, module: nn.Module, _: object) -> None:
        if self._line:
            self.inside.setdefault(module, self._line)


def _module_of(function: Any) -> nn.Module | None:
    """The module that `function` calls as a whole, if it plainly does."""
    function = function.func if isinstance(function, partial) else function
    if getattr(function, "__name__", None) in ("_wrapped_call_impl", "forward"):
        function = getattr(function, "__self__", None)
    return function if isinstance(function, nn.Module) else None
