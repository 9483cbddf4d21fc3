"""Watches the real passes of a split batch for what no probe can see."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._patching import wrapped
from keepstep._remedies.splitting.findings import Findings, NotSplit, NotThisBatch, Undeclared, moves_state
from keepstep._remedies.splitting.known import Witness, put_back_hooks
from keepstep._step.passes import PassHook, PassRunner
from keepstep._step.step import Microbatch, Result, Step
from keepstep._step.window import Window
from keepstep._tensors import version


class Watch(PassHook):
    """Raises NotSplit, on this rank alone, if a part does what the whole batch would do only once."""

    def __init__(self, window: Window, passes: PassRunner, findings: Findings) -> None:
        self._window = window
        self._findings = findings
        self._passes = passes
        self._microbatch = Microbatch(None)
        self._is_in_later_forward = False  # that of any part but the first

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as patches:
            patches.enter_context(self._passes.hooked(self))
            if self._findings.is_known:  # A compiled graph would hide the call of the stock loss.
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            if self._window.is_training:
                for kind in (torch.optim.Optimizer, nn.Module):
                    patches.enter_context(wrapped(kind, "zero_grad", self._on_zero_grad))
                for hooks in filter(None, (p._backward_hooks for p in self._window.parameters())):
                    patches.callback(put_back_hooks, hooks, dict(hooks))
                    hooks.update({key: partial(self._on_gradient, hook) for key, hook in hooks.items()})
            yield

    def around(self, run: Callable[[], Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        self._microbatch = microbatch
        self._gradients = None
        if not (part := microbatch.part):
            return run()
        if part.is_first:
            window.saver.weights.look(by_value=True)
            self._state = window.saver.save()
            self._edits: list[Any] = []
            self._has_loss: set[bool] = set()
        self._is_in_later_forward = not part.is_first
        if self._findings.is_known:
            result = self._run_witnessed(run, step)
        else:
            result = run()
        if self._gradients:
            self._edits.append(_differ(self._gradients, self._read_gradients()))
        if part.is_last:
            self._conclude()
        return result

    def _run_witnessed(self, run: Callable[[], Result], step: Step) -> Result:
        witness = Witness(self._microbatch.batch)
        with witness.watching(step, self._window.saver.modules, self._passes):
            result = run()
        if self._findings.weighting not in witness.rules:
            raise Undeclared(witness.reason or "its stock loss is given other labels than before")
        return result

    def after_forward(self, loss: Tensor | None) -> None:
        if not self._window.is_training:
            return
        self._is_in_later_forward = False
        if self._microbatch.part:
            self._has_loss.add(loss is not None and loss.requires_grad)
            if len(self._has_loss) > 1:
                raise NotThisBatch("only some parts of the batch give a loss")

    def after_backward(self) -> None:
        if self._microbatch.part and self._window.loop.acts_after_backward and not self._gradients:
            self._gradients = self._read_gradients()

    def _read_gradients(self) -> Any:
        """With their norms, because a write through `.data` leaves the version as it was."""
        found = self._window.engine.gradients(self._window.parameters())
        dense = [each.detach() for each in found if not each.is_sparse and each.numel()]
        norms = [
            norm.float().to(self._window.saver.device)
            for norm in (torch._foreach_norm(dense) if dense else ())
        ]
        return list(map(version, found)), torch.stack(norms).nan_to_num() if norms else torch.zeros(0)

    def _on_zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_in_later_forward:
            raise NotSplit("the step calls zero_grad, which would clear the earlier parts' gradients")
        zero_grad(*args, **kwargs)

    def _on_gradient(self, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
        before, result = version(gradient), hook(gradient)
        if self._microbatch.part:
            self._edits.append((result is not None and result is not gradient) or version(gradient) != before)
        return result

    def _conclude(self) -> None:
        if moved := self._state.moved(by_value=True):
            raise NotSplit(moves_state(moved))
        if any(self._edits):
            raise NotSplit("a hook changes the gradients, as clipping does, and would do so for each part")


def _differ(before: Any, after: Any) -> Any:
    """True, or a tensor that is read only after the last part."""
    return before[0] != after[0] or before[1].shape != after[1].shape or (before[1] != after[1]).any()
