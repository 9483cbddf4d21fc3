"""Notices gradients that DDP will not average, because the model was called and its wrapper was not."""

import sys
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from keepstep._errors import BypassedWrapperError
from keepstep._frames import outwards, package
from keepstep._patching import ModuleHook, after_forward, before_forward, watch_calls
from keepstep._report import warn
from keepstep._tree import ModuleTree


class BypassWatch:
    """Watches one DDP wrapper.

    A direct call of the model is only a suspicion: a later call of the wrapper would still have the gradient
    averaged. It is a fault once a gradient arrives with no such call.
    """

    def __init__(
        self, ddp: DistributedDataParallel, tree: ModuleTree, only_warns: bool, cleanup: ExitStack
    ) -> None:
        self._ddp = ddp
        self._tree = tree
        self._only_warns = only_warns
        self._is_in_wrapper = False
        # The wrapper has run with gradients on, so DDP will average in the next backward.
        self._will_sync = False
        # This names the code that has called the model directly, while that call is under suspicion.
        self._suspect: str | None = None

        self._hooks = cleanup.enter_context(ExitStack())
        self._gradient_hooks = cleanup.enter_context(ExitStack())
        # These two must run under torch.compile as well, which cannot trace DDP's forward in any case.
        self._hooks.enter_context(before_forward(ddp, ModuleHook(torch.compiler.disable(self._enter))))
        self._hooks.enter_context(after_forward(ddp, ModuleHook(torch.compiler.disable(self._leave))))
        self._layer_hooks = self._hooks.enter_context(ExitStack())
        outer = [ddp.module, *ddp.module.children()]
        self._layers = [layer for layer in ddp.module.modules() if layer._parameters and layer not in outer]
        watch_calls(self._hooks, outer, self._on_call)

    def before_forward(self) -> None:
        """Hooks on every layer would slow each step, so they last from the first pass until it enters DDP."""
        watch_calls(self._layer_hooks, self._layers, self._on_call)
        self._layers = []

    def backward_ended(self) -> None:
        # Lightning runs a step with manual optimization, its backward included, inside the wrapper.
        self._will_sync = self._is_in_wrapper
        self._layer_hooks.close()

    def _enter(self, *_: object) -> None:
        self._is_in_wrapper = True
        if torch.is_grad_enabled():
            self._will_sync = True
            self._layer_hooks.close()
            if self._suspect is not None:
                self._suspect = None
                self._gradient_hooks.close()

    def _leave(self, *_: object) -> None:
        self._is_in_wrapper = False

    def _on_call(self, *_: object) -> None:
        if self._will_sync or self._suspect is not None or not torch.is_grad_enabled():
            return
        self._suspect = self._caller()
        for parameter in self._ddp.parameters():
            if parameter.requires_grad:
                handle = parameter.register_post_accumulate_grad_hook(self._on_gradient)
                self._gradient_hooks.enter_context(handle)

    def _caller(self) -> str:
        """Names the loss that is being called, or else the nearest code outside torch and keepstep."""
        for frame in outwards(sys._getframe()):
            if package(frame) not in ("torch", "keepstep"):
                break
            if frame.f_code.co_name == "_call_impl":
                module = frame.f_locals["self"]
                if isinstance(module, nn.Module) and self._holds_model(module):
                    return f"{self._tree.label(module)} ({type(module).__name__})"
        function = frame.f_code.co_name
        owner = frame.f_locals.get("self")
        if owner is not None:
            function = f"{type(owner).__name__}.{function}"
        return f"{function} ({frame.f_code.co_filename}:{frame.f_lineno})"

    def _holds_model(self, module: nn.Module) -> bool:
        return any(value is self._ddp.module for value in vars(module).values())

    def _on_gradient(self, _: torch.Tensor) -> None:
        # Under `no_sync()`, a gradient is meant to stay on its rank.
        if self._suspect is None or not self._ddp.require_backward_grad_sync:
            return
        message = (
            f"{self._suspect} calls {type(self._ddp.module).__name__} directly, not through its "
            "DistributedDataParallel wrapper. The gradients are not averaged, so each rank would train a "
            "different model. Call keepstep.bind_model(loss, wrapper) after wrapping. For a gradient that is "
            "meant to stay on its rank, use wrapper.no_sync()."
        )
        if not self._only_warns:
            raise BypassedWrapperError(message)
        self._suspect = None
        self._hooks.close()
        warn(message)
