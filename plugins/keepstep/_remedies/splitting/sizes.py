"""The size of a microbatch."""

import math
from dataclasses import dataclass

from keepstep._remedies.base import Shortage


@dataclass
class TrainersSize:
    """The size of a trainer's own microbatches, which keepstep may lower and raise again."""

    # The size that the user has set. A split must add up to the passes that it gives.
    reference: int | None = None
    # The size that the trainer was last told. If it has another, the user has set a new reference.
    shown: int | None = None


@dataclass(frozen=True)
class Size:
    """A plan's limit on a microbatch, together with the trainer's. It is the same on all ranks."""

    # The most samples in one pass, or None if keepstep sets no limit.
    value: int | None = None
    # The samples of the batch for which `value` was found.
    batch: int = 0
    reference: int | None = None
    # Whether the trainer's size is only a first guess, so that the whole batch is the reference.
    is_automatic: bool = False
    is_inexact: bool = False

    @property
    def fixed(self) -> int | None:
        """The size of the passes that the trainer would make without keepstep."""
        if self.is_automatic:
            return None
        return self.reference

    def for_batch(self, samples: int) -> int | None:
        """A larger batch gets as many parts. An epoch's short last batch says little about the others."""
        if not self.value:
            return None
        return max(self.value, self.value * samples // (self.batch or samples or 1))

    def in_use(self) -> int:
        return self.value or self.reference or self.batch


def half_of(samples: int) -> int:
    return (samples + 1) // 2


def next_size(shortage: Shortage, samples: int, tries: int) -> int:
    """Returns the size after `samples` has failed. The third try is 1, since a small size grows back."""
    size = half_of(samples)
    # An evaluation's check finds the size with no failed attempt, and a trainer's own search halves.
    if not shortage.step.is_training or shortage.step.spec.splitting.is_size_automatic:
        return size
    if tries == 1:
        size = math.isqrt(samples)
    elif tries > 1:
        size = 1
    if shortage.room:
        need = (shortage.used + shortage.requested) / shortage.progress.share
        size = min(size, int(samples * shortage.room / need))
    return size
