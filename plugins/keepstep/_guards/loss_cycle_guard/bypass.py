"""Notices gradients that DDP will not average because its forward never ran."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from keepstep._errors import BypassedWrapperError
from keepstep._frames import outwards, package
from keepstep._patching import ModuleHook, after_forward, before_forward, watch_calls
from keepstep._report import warn
from keepstep._tree import ModuleTree


class BypassWatch:
    """A direct call of the model is only a suspicion. It is a fault once a gradient arrives from it."""

    def __init__(self, ddp: Any, tree: ModuleTree, only_warn: bool, cleanup: ExitStack) -> None:
        self._ddp, self._tree, self._only_warn = ddp, tree, only_warn
        self._inside = self._will_sync = False
        self._suspect: str | None = None
        self._hooks, self._traps = cleanup.enter_context(ExitStack()), cleanup.enter_context(ExitStack())
        # These two must run under torch.compile as well, which cannot trace DDP's forward in any case.
        enter, leave = (ModuleHook(torch.compiler.disable(hook)) for hook in (self._enter, self._leave))
        self._hooks.enter_context(before_forward(ddp, enter))
        self._hooks.enter_context(after_forward(ddp, leave))
        self._inner_hooks = self._hooks.enter_context(ExitStack())
        outer = [ddp.module, *ddp.module.children()]
        self._inner = [inner for inner in ddp.module.modules() if inner._parameters and inner not in outer]
        watch_calls(self._hooks, outer, self._called)

    def before_forward(self) -> None:
        """Hooks on every layer would slow each step, so they last from the first pass until it enters DDP."""
        inner, self._inner = self._inner, []
        watch_calls(self._inner_hooks, inner, self._called)

    def backward_ended(self) -> None:
        self._will_sync = self._inside
        self._inner_hooks.close()

    def _enter(self, *_: object) -> None:
        self._inside = True
        if torch.is_grad_enabled():
            self._will_sync = True
            self._inner_hooks.close()
            if self._suspect is not None:
                self._suspect = None
                self._traps.close()

    def _leave(self, *_: object) -> None:
        self._inside = False

    def _called(self, *_: object) -> None:
        if self._will_sync or self._suspect or not torch.is_grad_enabled():
            return
        self._suspect = self._caller()
        for parameter in self._ddp.parameters():
            if parameter.requires_grad:
                self._traps.enter_context(parameter.register_post_accumulate_grad_hook(self._on_gradient))

    def _caller(self) -> str:
        """The loss that is being called, or else the nearest code outside torch and keepstep."""
        for frame in outwards(sys._getframe()):
            if package(frame) not in ("torch", "keepstep"):
                break
            if frame.f_code.co_name == "_call_impl" and (loss := self._name_if_loss(frame.f_locals["self"])):
                return loss
        owner = frame.f_locals.get("self")
        name = frame.f_code.co_name if owner is None else f"{type(owner).__name__}.{frame.f_code.co_name}"
        return f"{name} ({frame.f_code.co_filename}:{frame.f_lineno})"

    def _name_if_loss(self, module: object) -> str | None:
        """Names a submodule that holds the model."""
        if isinstance(module, nn.Module) and any(v is self._ddp.module for v in vars(module).values()):
            return f"{self._tree.label(module)} ({type(module).__name__})"
        return None

    def _on_gradient(self, _: torch.Tensor) -> None:
        if self._suspect is None or not self._ddp.require_backward_grad_sync:  # no_sync(): meant to be local
            return
        message = (
            f"{self._suspect} calls {type(self._ddp.module).__name__} directly, not through its "
            "DistributedDataParallel wrapper. The gradients are not averaged, so each rank would train a "
            "different model. Call keepstep.bind_model(loss, wrapper) after wrapping. For a gradient that is "
            "meant to stay on its rank, use wrapper.no_sync()."
        )
        if not self._only_warn:
            raise BypassedWrapperError(message)
        self._suspect = None
        self._hooks.close()
        warn(message)
