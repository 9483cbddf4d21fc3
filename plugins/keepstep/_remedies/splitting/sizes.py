"""The size of a microbatch."""

from dataclasses import dataclass


@dataclass
class Size:
    """All of it is the same on all ranks."""

    value: int | None = None  # the most samples in one pass. None for no limit of keepstep's.
    batch: int = 0  # the samples of the batch that `value` was found for
    reference: int | None = None  # the trainer's own size, whose passes a split must add up to
    is_automatic: bool = (
        False  # whether the trainer's size is a guess, so that the whole batch is the reference
    )
    shown: int | None = None  # what the trainer was last told
    is_inexact: bool = False
    has_changed: bool = False

    @property
    def fixed(self) -> int | None:
        return None if self.is_automatic else self.reference

    def for_batch(self, samples: int) -> int | None:
        """A larger batch gets as many parts. An epoch's short last batch says little about the others."""
        return self.value and max(self.value, self.value * samples // (self.batch or samples or 1))

    def grow(self) -> None:
        self.value = 2 * self.value if self.value and 2 * self.value < self.batch else None

    def in_use(self) -> int:
        return self.value or self.reference or self.batch
