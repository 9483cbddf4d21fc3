"""One pass over one microbatch: forward, and in training backward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keepstep._containers.batches import mapped
from keepstep._step.origins import Origins
from keepstep._step.step import Microbatch, Result, Step
from keepstep._step.window import Window

OnLoss = Callable[[Tensor], None]


class PassHook:
    """A remedy's way into the passes of an attempt. A healthy step has none."""

    def around(self, run: Callable[[], Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        return run()

    def after_forward(self, loss: Tensor | None) -> None:
        """Sees the loss with its graph, before it is weighted."""

    def after_backward(self) -> None:
        """Is called if the trainer goes on to run hooks that look at the gradients."""


class PassRunner:
    """Runs passes that all ranks make alike. Lockstep's subclass also lets the ranks differ."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.hooks: list[PassHook] = []
        # It watches the passes while a replay looks for the origin of a NaN.
        self.origins: Origins | None = None
        # Whether the attempt may still fail after its last pass, so that it needs a vote of its own.
        self.is_judged_later = False

        # Only Lockstep changes the rest.
        # Whether a rank with no loss runs backward all the same, for the sake of its peers or its engine.
        self.stands_in = False
        # Whether no rank goes on to backward before all have finished forward.
        self.meets_after_forward = False
        # Whether a rank can leave out a batch, and whether it does so for a NaN.
        self.can_skip = False
        self.skips_non_finite = False
        # Whether some rank had no batch or no loss in the latest pass, and for how many batches that was so.
        self.is_uneven = False
        self.skipped_batches = 0

    def run(
        self, window: Window, step: Step, microbatch: Microbatch, on_loss: OnLoss | None = None
    ) -> Result:
        """Runs the step once. `on_loss` sees the loss before backward, if it will count. Collective."""
        run = partial(self._run_pass, window, step, microbatch, on_loss)
        for hook in self.hooks:
            run = partial(hook.around, run, window, step, microbatch)
        return run()

    def _run_pass(self, window: Window, step: Step, microbatch: Microbatch, on_loss: OnLoss | None) -> Result:
        if window.is_training:
            result = step.run(microbatch, _Backward(self, window, microbatch, on_loss))
        else:
            result = step.run(microbatch, None)
            for hook in self.hooks:
                hook.after_forward(result.loss)
        return detached(result)

    def around_manual(self, window: Window, batch: object) -> AbstractContextManager[bool]:
        """Surrounds a manual step in place of `run`, and tells whether any rank has a batch. Collective."""
        return nullcontext(True)

    @contextmanager
    def hooked(self, hook: PassHook) -> Iterator[None]:
        """A later hook surrounds an earlier one."""
        self.hooks.append(hook)
        try:
            yield
        finally:
            self.hooks.remove(hook)

    @contextmanager
    def tracing(self, origins: Origins) -> Iterator[None]:
        """Has `origins` watch a replay, in which no batch is left out for its NaN."""
        earlier = self.origins
        skipped = self.skips_non_finite
        self.origins = origins
        self.skips_non_finite = False
        try:
            yield
        finally:
            self.origins = earlier
            self.skips_non_finite = skipped

    def loss_weight(self, loss: Tensor | None) -> float:
        """Returns the factor that makes up for the ranks with no loss, or 0 on one of those. Collective."""
        return 1.0

    def backward_ended(self) -> None:
        """Completes this rank's gradients. Collective."""

    def open_window(self, window: Window) -> None:
        """Is called when no gradient is waiting for the optimizer."""

    def abandon(self) -> None:
        """Forgets a failed attempt."""

    def metrics(self) -> dict[str, int]:
        return {}

    def summary(self) -> list[str]:
        return []


def detached(result: Result) -> Result:
    """A result outlives its pass, and must not keep the graph alive."""
    if isinstance(result.loss, Tensor):
        return result._replace(loss=result.loss.detach())
    return result


class _Backward:
    """The `Backward` that a step gets for one training pass."""

    def __init__(
        self, passes: PassRunner, window: Window, microbatch: Microbatch, on_loss: OnLoss | None
    ) -> None:
        self._passes = passes
        self._window = window
        self._microbatch = microbatch
        self._on_loss = on_loss

    def __call__(self, loss: Tensor | None, run: Callable[[Tensor], object]) -> None:
        target = self._weighted(loss, loss, self._microbatch.factor)
        if target is not None:
            run(target)
        elif self._passes.stands_in:
            run(self._placeholder())

    def begin(self, loss: Tensor | None, terms: object, is_weighted: bool = False) -> Any:
        factor = self._microbatch.factor
        if is_weighted:
            factor = 1.0
        target = self._weighted(loss, terms, factor)
        if target is None:
            return self._placeholder()
        return target

    def end(self) -> None:
        self._passes.backward_ended()
        for hook in self._passes.hooks:
            hook.after_backward()

    def _weighted(self, loss: Tensor | None, terms: object, factor: float) -> Any:
        """Ends forward. Returns the weighted terms, or None if this rank adds no gradient. Collective."""
        passes = self._passes
        self._window.after_forward(self._microbatch)
        for hook in passes.hooks:
            hook.after_forward(loss)
        if passes.origins is not None and loss is not None:
            passes.origins.see_loss(loss)
        weight = passes.loss_weight(loss)
        if not weight:
            return None
        if self._on_loss and loss is not None:
            self._on_loss(loss)
        if factor * weight == 1:
            return terms
        return mapped(terms, partial(torch.mul, other=factor * weight))

    def _placeholder(self) -> Tensor:
        """Backward on this tensor adds no gradient, but fires the trainer's hooks as on the other ranks."""
        with torch.enable_grad():
            return torch.zeros((), device=self._passes.device, requires_grad=True).clone()
