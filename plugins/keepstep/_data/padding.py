"""Gives every rank as many batches as the longest has. Each method is collective."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from keepstep._containers.batches import mapped
from keepstep._distributed import Coordinator
from keepstep._step import NO_BATCH


class Padding:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._examples = coordinator, dict[str, Any]()

    def longest(self, length: int | None) -> int | None:
        """None if any rank does not know its own."""
        lengths = [n for (n,) in self._coordinator.distinct([-1 if length is None else length])]
        return max(lengths) if min(lengths) >= 0 else None

    def sizes(self, own: Sequence[int]) -> list[tuple[int, ...]]:
        """For each of the coming batches, its samples on every rank. A rank that lacks it passes 0."""
        return list(zip(*self._coordinator.exchange(own), strict=True))

    def until_all_are_done(self, own: Iterable[Any]) -> Iterator[Any]:
        batches = iter(own)
        while self.longest((batch := next(batches, NO_BATCH)) is not NO_BATCH):
            yield NO_BATCH if batch is None else batch

    def next_loader(self, own: int | None, has_more: bool) -> tuple[int | None, bool]:
        """No rank moves on to the next loader before all have. `own` is that of this rank's next batch.

        Returns the loader whose turn it is, or None after the last, and whether this is the last batch.
        """
        rows = self._coordinator.distinct([sys.maxsize, 0] if own is None else [own, has_more])
        turn = min(rows)[0]
        is_last = not any(more or turn < loader < sys.maxsize for loader, more in rows)
        return None if turn == sys.maxsize else turn, is_last

    def shown(self, batch: Any, label: str = "") -> Any:
        """What the trainer's hooks see: the batch, or for NO_BATCH the loader's first, perhaps a peer's."""
        if label not in self._examples:
            has = [has for (has,) in self._coordinator.exchange([batch is not NO_BATCH])]
            example = None if batch is NO_BATCH else mapped(batch, lambda tensor: tensor.cpu())
            if any(has) and not all(has):
                example = self._coordinator.share(mapped(example, torch.clone), has.index(1))
            self._examples |= {label: example} if any(has) else {}
        return mapped(self._examples.get(label), torch.clone) if batch is NO_BATCH else batch
