"""The votes by which every rank gets as many batches as the longest has. Each method is collective."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from keepstep._containers.batches import mapped
from keepstep._distributed import Coordinator
from keepstep._step import NO_BATCH

# A rank with no batch left votes for this loader, which comes after all real ones.
_NO_LOADER = sys.maxsize


class Participation(NamedTuple):
    """How this rank and its peers take part in one batch."""

    is_padding: bool = False  # Whether this rank has no batch, and only keeps in step.
    is_last: bool = False  # Whether no rank has a later batch. It takes `Source.has_more` or `remaining`.
    loader: int = 0  # The index of the loader whose turn it is, where several are read one after another.
    # Only `Epoch.take` finds the next two.
    is_ragged: bool = False  # Whether the ranks differ in their numbers of samples.
    weight: float = 1.0  # The factor by which the ranks that have a batch make up for those that have none.


class Lengths(NamedTuple):
    """The ranks' numbers of batches. Each is None if it is unknown."""

    own: int | None
    longest: int | None
    may_differ: bool  # If they are sure not to, the batches need no votes.


class Example:
    """A real batch, which a short rank shows to the trainer's hooks in place of a padding batch."""

    def __init__(self) -> None:
        self.is_found = False
        self.batch: object = None


class Padding:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._examples: dict[str, Example] = {}

    def any(self, flag: bool) -> bool:
        return self._coordinator.any(flag)

    def longest(self, length: int | None) -> int | None:
        """The greatest of the ranks' lengths. None if any rank does not know its own."""
        if length is None:
            length = -1
        lengths = [each for (each,) in self._coordinator.distinct([length])]
        if min(lengths) < 0:
            return None
        return max(lengths)

    def next_batch(self, loader: int | None, has_more: bool) -> Participation | None:
        """Returns None once no rank has a batch. `loader` is that of this rank's next batch, if it has one.

        No rank moves on to the next loader before all have.
        """
        if loader is None:
            loader = _NO_LOADER
        votes = self._coordinator.distinct([loader, has_more])
        offers = [(index, more) for index, more in votes if index != _NO_LOADER]
        if not offers:
            return None
        current = min(index for index, _ in offers)
        has_later_batch = any(more or index > current for index, more in offers)
        return Participation(is_padding=loader != current, is_last=not has_later_batch, loader=current)

    def next_window(self, samples: Sequence[int]) -> list[Participation]:
        """Covers several batches in one vote, and ends where no rank has one.

        `samples` is this rank's count for each of them, with 0 for a batch that it lacks.
        """
        window = []
        by_batch = zip(*self._coordinator.exchange(samples), strict=True)
        for own, by_rank in zip(samples, by_batch, strict=True):
            ranks_with_batch = sum(count > 0 for count in by_rank)
            if ranks_with_batch == 0:
                break
            is_ragged = len(set(by_rank)) > 1
            weight = len(by_rank) / ranks_with_batch
            window.append(Participation(is_padding=own == 0, is_ragged=is_ragged, weight=weight))
        return window

    def example_for(self, label: str) -> Example:
        """This method alone does not communicate."""
        return self._examples.setdefault(label, Example())

    def find_example(self, example: Example, batch: object) -> None:
        """Keeps this rank's batch on the host. If some rank has none, all keep that of the first that has."""
        has_batch = [has for (has,) in self._coordinator.exchange([batch is not NO_BATCH])]
        if not any(has_batch):
            return
        if batch is not NO_BATCH:
            example.batch = mapped(batch, lambda tensor: tensor.cpu())
        if not all(has_batch):
            # A view would be pickled with all of its storage.
            example.batch = self._coordinator.share(mapped(example.batch, torch.clone), has_batch.index(1))
        example.is_found = True
