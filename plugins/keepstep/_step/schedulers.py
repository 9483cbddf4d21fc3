"""Notices a training step that advances a learning rate scheduler, and so does that again in each retry.

Nothing takes such an advance back. One in an accumulation window is what the step would have made alone, as
when it sets the scheduler to the step count, or advances it only after the backward pass that had failed.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._distributed import Coordinator
from keepstep._heap import instances_of


def _position_of(scheduler: LRScheduler) -> float:
    """One that only chains others has none."""
    position: float = getattr(scheduler, "last_epoch", 0)
    return position


@dataclass
class _Progress:
    before_batch: float
    in_window: float = 0  # what its batches have added, and not the loop between them


class Schedulers:
    def __init__(self) -> None:
        self._progress = WeakIdKeyDictionary()  # of each scheduler
        # Set on all ranks at the first retry or probe. Until then, only the trainer has repeated the step.
        self.has_recovered = False

    def follow_those_of(self, optimizers: Iterable[Optimizer]) -> None:
        # The search is slow. A scheduler notes the initial rate in its optimizer, unless it follows a metric.
        groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
        if not (self.has_recovered or any("initial_lr" in group for group in groups)):
            return
        for scheduler in instances_of(LRScheduler):
            self._progress.setdefault(scheduler, _Progress(_position_of(scheduler)))

    def before_batch(self, opens_window: bool) -> None:
        for scheduler, progress in self._progress.items():
            progress.before_batch = _position_of(scheduler)
            if opens_window:
                progress.in_window = 0

    def after_batch(self) -> None:
        for scheduler, progress in self._progress.items():
            progress.in_window += _position_of(scheduler) - progress.before_batch

    def overrun(self, ranks: Coordinator) -> str:
        """After a batch, the class of one that the window has advanced more than once. Collective."""
        if not self.has_recovered:
            return ""
        own = [type(each).__name__ for each, known in self._progress.items() if known.in_window > 1]
        everyones: list[str] = ranks.gather(max(own, default=""))
        return max(everyones)
