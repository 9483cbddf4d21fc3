"""The order in which one of accelerate's loaders reads its samples, and how to enter it in the middle."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from accelerate import PartialState, data_loader
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

from keepstep._patching import replaced


class Order(NamedTuple):
    """`owner.name` is a sampler or a stream."""

    owner: Any
    name: str

    @classmethod
    def of(cls, loader: Any) -> "Order | None":
        """None unless the order is the same for any batch size and any number of ranks."""
        if (base := getattr(loader, "base_dataloader", None)) is None:
            return None
        if isinstance(base.dataset, IterableDataset):
            if base.num_workers > 1:  # which take turns, batch by batch
                return None
            if isinstance(base.dataset, data_loader.IterableDatasetShard):
                return cls(base.dataset, "dataset")
            has_one_reader = (
                type(loader) is data_loader.DataLoaderDispatcher or PartialState().num_processes == 1
            )
            return cls(base, "dataset") if has_one_reader else None
        batcher = base.batch_sampler
        batcher = batcher.batch_sampler if type(batcher) is data_loader.BatchSamplerShard else batcher
        if getattr(type(batcher), "__iter__", None) is not BatchSampler.__iter__:
            return None
        is_plain = type(batcher.sampler) in (data_loader.SeedableRandomSampler, SequentialSampler)
        return cls(batcher, "sampler") if is_plain else None

    def starting_at(self, sample: int) -> AbstractContextManager[None]:
        return replaced(self.owner, self.name, _Tail(getattr(self.owner, self.name), sample))


class _Tail(IterableDataset[Any]):
    def __init__(self, items: Any, start: int) -> None:
        self._items, self._start = items, start

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._items, self._start, None)

    def __len__(self) -> int:
        return max(0, len(self._items) - self._start)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._items, "set_epoch"):
            self._items.set_epoch(epoch)
