"""One pass: forward, and in training backward. Lockstep's subclass surrounds it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keepstep._containers.batches import mapped
from keepstep._step.interface import NO_BATCH, FusedStep, Microbatch, Result, Step
from keepstep._step.origins import Origins
from keepstep._step.window import Window


class PassRunner:
    stands_in = False  # whether a rank with no loss runs backward all the same, for its peers or its engine
    has_gradient = True  # on any rank, since the accumulation window opened
    is_uneven = False  # whether some rank had no batch or no loss, in the latest pass
    skipped_batches = 0
    can_skip = False  # whether a rank can leave out a batch
    skips_non_finite = False  # whether it does for a NaN, which may take a replay
    origins: Origins | None = None  # while a replay looks for a NaN's
    on_loss: Callable[[Tensor], None] | None = None  # between forward and backward, if this rank has one
    is_judged_later = False  # whether the attempt may still fail after its last pass
    meets_after_forward = False  # whether no rank goes on to backward before all have finished forward

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run(self, window: Window, step: Step, microbatch: Microbatch) -> Result:
        has_batch, step.microbatch = microbatch.batch is not NO_BATCH, microbatch._replace(batch=None)
        if has_batch and window.is_training and isinstance(step, FusedStep):
            return step.run(microbatch)
        with step.around_pass() as logged:
            loss, outputs = step.forward(microbatch.batch) if has_batch else (None, None)
            if window.is_training:
                window.after_forward(microbatch)
                if (target := self.backward_target(loss, loss, microbatch.factor)) is not None:
                    step.backward(target)
        return Result(None if loss is None else loss.detach(), outputs, logged)

    def backward_target(self, loss: Tensor | None, terms: Any, factor: float = 1.0) -> Any:
        """Ends forward. Returns what backward runs on: `terms` scaled, a placeholder or None. Collective."""
        if self.origins is not None and loss is not None:
            self.origins.see_loss(loss)
        if not (weight := self.loss_weight(loss)):
            return self.placeholder() if self.stands_in else None
        if self.on_loss and loss is not None:
            self.on_loss(loss)
        return terms if factor * weight == 1 else mapped(terms, partial(torch.mul, other=factor * weight))

    def placeholder(self) -> Tensor:
        """What a rank with no loss runs backward on, so that the trainer's hooks fire as on its peers."""
        with torch.enable_grad():
            return torch.zeros((), device=self.device, requires_grad=True).clone()

    def loss_weight(self, loss: Tensor | None) -> float:
        """What makes up for the ranks that have no loss. 0 on those. Collective."""
        return 1.0

    def backward_ended(self) -> None:
        """Completes this rank's gradients. Collective. The end of the pass does it if no adapter has."""

    def open_window(self) -> None:
        """No gradient is waiting for the optimizer."""

    def abandon(self) -> None:
        """The attempt has failed."""

    def metrics(self) -> dict[str, int]:
        return {}

    def summary(self) -> list[str]:
        return []
