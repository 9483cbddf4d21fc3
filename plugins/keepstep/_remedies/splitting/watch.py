"""Watches the real passes of a split batch for what no probe can see."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from keepstep._patching import wrapped
from keepstep._remedies.splitting.history import SplitRules
from keepstep._remedies.splitting.obstacles import Abandon, Lasts, Obstacle, moves_state
from keepstep._remedies.splitting.stock_loss import StockLossObserver, put_back_hooks
from keepstep._step.passes import PassHook, PassRunner
from keepstep._step.state.saver import TensorState
from keepstep._step.step import Microbatch, Result, Step
from keepstep._step.window import Window
from keepstep._tensors import version

_CALLS_ZERO_GRAD = Obstacle("the step calls zero_grad, which would clear the earlier parts' gradients")
_EDITS_GRADIENTS = Obstacle("a hook changes the gradients, as clipping does, and would do so for each part")


class _Gradients(NamedTuple):
    """It has their norms too, because a write through `.data` leaves the version as it was."""

    versions: list[int]
    norms: Tensor

    def differs_from(self, other: "_Gradients") -> bool | Tensor:
        """A tensor is read only after the last part, since that syncs the device."""
        if self.versions != other.versions or self.norms.shape != other.norms.shape:
            return True
        return (self.norms != other.norms).any()


class Watch(PassHook):
    """Abandons the attempt if a part does what the whole batch would do only once."""

    def __init__(self, window: Window, passes: PassRunner, rules: SplitRules, abandon: Abandon) -> None:
        self._window = window
        self._passes = passes
        self._rules = rules
        self._abandon = abandon
        self._microbatch = Microbatch(None)
        # Whether the forward of any part but the first is running.
        self._is_in_later_forward = False
        # The gradients as backward has left them, before the trainer's hooks have run.
        self._gradients: _Gradients | None = None
        # The rest begins anew with each first part. An edit is true if a hook has changed a gradient.
        self._state: TensorState | None = None
        self._edits: list[bool | Tensor] = []
        self._has_loss: set[bool] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patches torch and the parameters' hooks, so it surrounds only the passes of a split batch."""
        with ExitStack() as patches:
            patches.enter_context(self._passes.hooked(self))
            # A compiled graph would hide the call of the stock loss.
            if self._rules.needs_stock_loss:
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            if self._window.is_training:
                for kind in (torch.optim.Optimizer, nn.Module):
                    patches.enter_context(wrapped(kind, "zero_grad", self._on_zero_grad))
                for parameter in self._window.parameters():
                    hooks = parameter._backward_hooks
                    if not hooks:
                        continue
                    patches.callback(put_back_hooks, hooks, dict(hooks))
                    hooks.update({key: partial(self._on_gradient, hook) for key, hook in hooks.items()})
            yield

    def around(self, run: Callable[[], Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        self._microbatch = microbatch
        self._gradients = None
        part = microbatch.part
        if part is None:
            return run()
        if part.is_first:
            window.saver.weights.look(by_value=True)
            self._state = window.saver.save()
            self._edits = []
            self._has_loss = set()
        self._is_in_later_forward = not part.is_first
        if self._rules.needs_stock_loss:
            result = self._run_observed(run, step)
        else:
            result = run()
        if self._gradients:
            self._edits.append(self._gradients.differs_from(self._read_gradients()))
        if part.is_last:
            self._after_last_part()
        return result

    def _run_observed(self, run: Callable[[], Result], step: Step) -> Result:
        """The check has seen only a few rows, and the step may compute another loss for others."""
        observer = StockLossObserver(self._microbatch.batch)
        with observer.watching(step, self._window.saver.modules, self._passes):
            result = run()
        if self._rules.weighting not in observer.rules:
            reason = observer.reason or "its stock loss is given other labels than before"
            self._abandon(Obstacle(reason, needs_declaration=True))
        return result

    def after_forward(self, loss: Tensor | None) -> None:
        """A part with no loss would drop samples that the whole batch trains on."""
        if not self._window.is_training:
            return
        self._is_in_later_forward = False
        if self._microbatch.part:
            self._has_loss.add(loss is not None and loss.requires_grad)
            if len(self._has_loss) > 1:
                self._abandon(Obstacle("only some parts of the batch give a loss", Lasts.BATCH))

    def after_backward(self) -> None:
        """The trainer's hooks come next, and would see or change each part's gradients."""
        if self._microbatch.part and self._window.loop.acts_after_backward and not self._gradients:
            self._gradients = self._read_gradients()

    def _read_gradients(self) -> _Gradients:
        found = self._window.engine.gradients(self._window.parameters())
        versions = [version(each) for each in found]
        dense = [each.detach() for each in found if not each.is_sparse and each.numel()]
        if not dense:
            return _Gradients(versions, torch.zeros(0))
        norms = [norm.float().to(self._window.saver.device) for norm in torch._foreach_norm(dense)]
        return _Gradients(versions, torch.stack(norms).nan_to_num())

    def _on_zero_grad(self, zero_grad: Callable[..., None], *args: object, **kwargs: object) -> None:
        if self._is_in_later_forward:
            self._abandon(_CALLS_ZERO_GRAD)
        zero_grad(*args, **kwargs)

    def _on_gradient(self, hook: Callable[[Tensor], Tensor | None], gradient: Tensor) -> Tensor | None:
        """Runs a parameter's hook, and notes whether it has changed the gradient."""
        before = version(gradient)
        result = hook(gradient)
        if self._microbatch.part:
            is_replaced = result is not None and result is not gradient
            self._edits.append(is_replaced or version(gradient) != before)
        return result

    def _after_last_part(self) -> None:
        assert self._state is not None
        if moved := self._state.moved(by_value=True):
            self._abandon(Obstacle(moves_state(moved)))
        if any(self._edits):
            self._abandon(_EDITS_GRADIENTS)
