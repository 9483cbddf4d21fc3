"""Notices gradients that DDP will not average because its forward never ran."""

import sys
from contextlib import ExitStack
from types import FrameType

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from keepstep._errors import BypassedWrapperError
from keepstep._patching import ModuleHook
from keepstep._report import warn
from keepstep._tree import ModuleTree


class BypassWatch:
    """A direct call of the model is only a suspicion. It is a fault once a gradient arrives from it."""

    def __init__(self, ddp: DistributedDataParallel, tree: ModuleTree, only_warn: bool) -> None:
        self._ddp, self._tree, self._only_warn = ddp, tree, only_warn
        self._inside = False
        self._will_sync = False
        self._suspect: str | None = None
        self._hooks, self._traps = ExitStack(), ExitStack()
        self._hooks.enter_context(ddp.register_forward_pre_hook(ModuleHook(self._enter)))
        self._hooks.enter_context(ddp.register_forward_hook(ModuleHook(self._leave), always_call=True))
        # Hooks on every layer would slow each step, so those last only for the first backward pass.
        self._inner_hooks = self._hooks.enter_context(ExitStack())
        outer = {id(module) for module in (ddp.module, *ddp.module.children())}
        for module in ddp.module.modules():
            hooks = self._hooks if id(module) in outer else self._inner_hooks
            if (id(module) in outer or module._parameters) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(ModuleHook(self._called)))

    def close(self) -> None:
        self._hooks.close()
        self._traps.close()

    def backward_ended(self) -> None:
        self._will_sync = self._inside
        self._inner_hooks.close()

    def _enter(self, *_: object) -> None:
        self._inside = True
        if torch.is_grad_enabled():
            self._will_sync = True
            if self._suspect is not None:
                self._suspect = None
                self._traps.close()

    def _leave(self, *_: object) -> None:
        self._inside = False

    def _called(self, *_: object) -> None:
        if torch.compiler.is_compiling() or self._will_sync or self._suspect or not torch.is_grad_enabled():
            return
        self._suspect = self._caller()
        for parameter in self._ddp.parameters():
            if parameter.requires_grad:
                self._traps.enter_context(parameter.register_post_accumulate_grad_hook(self._on_gradient))

    def _caller(self) -> str:
        """The loss that is being called, or else the nearest code outside torch and keepstep."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "keepstep"):
            if frame.f_code.co_name == "_call_impl" and (
                loss := self._name_if_loss(frame.f_locals.get("self"))
            ):
                return loss
            frame = frame.f_back
        if frame is None:
            return "A loss"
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
