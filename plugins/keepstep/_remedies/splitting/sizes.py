"""The size of a microbatch."""

from dataclasses import dataclass


@dataclass
class TrainersSize:
    """The size of a trainer's own microbatches, which keepstep may lower and raise again."""

    # The size that the user has set. A split must add up to the passes that it gives.
    reference: int | None = None
    # The size that the trainer was last told. If it has another, the user has set a new reference.
    shown: int | None = None


@dataclass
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
