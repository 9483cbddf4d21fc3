"""Fetchers that pad a short rank's batches, so that Lightning's counters agree on all ranks."""

import math
from collections.abc import Sized
from contextlib import ExitStack
from typing import Any

import torch

from keepstep._patching import replaced, wrapped
from keepstep._session import NO_BATCH, Lockstep, Padding, Session
from keepstep_lightning._host import module_of
from keepstep_lightning._logs import reduction_of


def even_out_lengths(trainer: Any, session: Session, patches: ExitStack) -> None:
    """From `setup` on: `estimated_stepping_batches` reads the lengths before the run starts."""

    def longest(length: int) -> int:
        own = torch.tensor(length, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(own, reduce_op="max"))

    def training_length(sized_len: Any, loader: Any) -> Any:
        is_ours = (length := sized_len(loader)) is not None and loader is trainer.fit_loop._combined_loader
        if is_ours and not session.needs.votes:  # a Lockstep that will be refused must not change the length
            session.check(trainer.state.fn == "fit")
        return longest(length) if is_ours and session.find(Lockstep) else length

    def evaluation_limit(parse: Any, *args: Any) -> Any:
        limit = parse(*args)  # a rank with a limit of zero would skip the whole loop
        return limit if limit == float("inf") else max(limit, longest(min(limit, 1)))

    allows_empty = "allow_zero_length_dataloader_with_multiple_devices"
    patches.enter_context(wrapped(module_of(trainer.fit_loop), "sized_len", training_length))
    patches.enter_context(wrapped(module_of(trainer.test_loop), "_parse_num_batches", evaluation_limit))
    patches.enter_context(replaced(trainer.lightning_module, allows_empty, True))


def has_sure_length(combined_loader: Any) -> bool:
    loaders, stream = combined_loader.flattened, torch.utils.data.IterableDataset
    return all(isinstance(x, Sized) and not isinstance(getattr(x, "dataset", x), stream) for x in loaders)


class TrainingBatches:
    def __init__(self, trainer: Any, padding: Padding, patches: ExitStack) -> None:
        self._trainer, self._padding, self.is_idle, self.done = trainer, padding, False, False
        self._loaders: object = None
        self._longest: int | None = None  # of all ranks' loaders
        patches.enter_context(wrapped(trainer.fit_loop.epoch_loop, "advance", self._advance))

    def _advance(self, advance: Any, fetcher: Any) -> None:
        if fetcher.combined_loader is not self._loaders:
            self._loaders = fetcher.combined_loader
            self._longest = self._padding.longest(fetcher.length)
        self._fetcher = fetcher
        with wrapped(self._trainer.fit_loop._results, "log", self._log):
            advance(self)

    def _log(self, log: Any, hook: str, name: str, value: Any, **options: Any) -> None:
        """What a hook logs of a batch that this rank does not have must not count towards the epoch."""
        if self.is_idle and isinstance(value, torch.Tensor):
            value = torch.zeros_like(value) if reduction_of(options) == "sum" else value
            options["batch_size"] = 0
        log(hook, name, value, **options)

    def __next__(self) -> tuple[Any, int, int]:
        fetcher, progress = self._fetcher, self._trainer.fit_loop.epoch_loop.batch_progress
        is_past_end = fetcher.length is not None and fetcher.fetched >= fetcher.length  # as after a resume
        item: Any = None if is_past_end else next(fetcher, None)
        # The count of batches may exceed the data, as in the last epoch of StochasticWeightAveraging.
        length = min(self._trainer.num_training_batches, self._longest or math.inf)
        remaining = length - progress.current.ready
        if not has_sure_length(fetcher.combined_loader):
            remaining = self._padding.longest(0 if item is None else 2 - fetcher.done)
        if remaining <= 0:
            raise StopIteration
        self.done, self.is_idle = remaining == 1, item is None or item[0] is None
        return self._padding.shown(NO_BATCH if self.is_idle else item[0]), 0, 0


class EvaluationBatches:
    def __init__(self, fetcher: Any, padding: Padding) -> None:
        self._fetcher, self._padding, self._item, self.done = fetcher, padding, (), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __next__(self) -> Any:
        item: Any = self._item or next(self._fetcher, ())
        loader, self.done = self._padding.next_loader(item[2] if item else None, not self._fetcher.done)
        if loader is None:
            raise StopIteration
        self._item = () if item and item[2] == loader else item
        return item if item and not self._item else (NO_BATCH, 0, loader)
