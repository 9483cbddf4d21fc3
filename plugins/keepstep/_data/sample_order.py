"""The order in which a loader reads its samples, and how to enter it in the middle."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch.utils.data import IterableDataset

from keepstep._patching import replaced


class SampleOrder(NamedTuple):
    """Where the order comes from: `getattr(owner, name)` is a sampler or a stream."""

    owner: object
    name: str

    def starting_at(self, sample: int) -> AbstractContextManager[None]:
        """Inside the block, the loader leaves out that many samples, counted over all ranks."""
        return replaced(self.owner, self.name, _Tail(getattr(self.owner, self.name), sample))


class _Tail(IterableDataset[object]):
    """A sampler or a stream without its first items."""

    def __init__(self, items: Iterable[object], start: int) -> None:
        self._items = items
        self._start = start

    def __iter__(self) -> Iterator[object]:
        return itertools.islice(self._items, self._start, None)

    def __len__(self) -> int:
        if not isinstance(self._items, Sized):
            raise TypeError(f"object of type '{type(self._items).__name__}' has no len()")
        return max(0, len(self._items) - self._start)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._items, "set_epoch"):
            self._items.set_epoch(epoch)
