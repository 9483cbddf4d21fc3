"""The order in which one of accelerate's loaders reads its samples, and how to enter it in the middle."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from keepstep._patching import replaced


class SampleOrder(NamedTuple):
    """Where the order comes from: `getattr(owner, name)` is a sampler or a stream."""

    owner: object
    name: str

    def starting_at(self, sample: int) -> AbstractContextManager[None]:
        """Inside the block, the loader leaves out that many samples, counted over all ranks."""
        return replaced(self.owner, self.name, _Tail(getattr(self.owner, self.name), sample))


def sample_order(loader: object) -> SampleOrder | None:
    """None unless the order is the same for any batch size and any number of ranks."""
    base = getattr(loader, "base_dataloader", None)
    if base is None:
        return None
    if isinstance(base.dataset, IterableDataset):
        return _order_of_stream(loader, base)
    return _order_of_sampler(base.batch_sampler)


def _order_of_stream(loader: object, base: DataLoader[object]) -> SampleOrder | None:
    # The core does not depend on accelerate, but this loader is accelerate's.
    from accelerate import PartialState, data_loader

    if base.num_workers > 1:
        # Workers take turns batch by batch, so the order depends on the batch size.
        return None
    if isinstance(base.dataset, data_loader.IterableDatasetShard):
        return SampleOrder(base.dataset, "dataset")
    has_one_reader = type(loader) is data_loader.DataLoaderDispatcher or PartialState().num_processes == 1
    if has_one_reader:
        return SampleOrder(base, "dataset")
    return None


def _order_of_sampler(batch_sampler: object) -> SampleOrder | None:
    from accelerate import data_loader

    if type(batch_sampler) is data_loader.BatchSamplerShard:
        batch_sampler = getattr(batch_sampler, "batch_sampler", None)
    if getattr(type(batch_sampler), "__iter__", None) is not BatchSampler.__iter__:
        return None
    sampler = getattr(batch_sampler, "sampler", None)
    if type(sampler) in (data_loader.SeedableRandomSampler, SequentialSampler):
        return SampleOrder(batch_sampler, "sampler")
    return None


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
