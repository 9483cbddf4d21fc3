"""Has Lightning's loops read their batches through an Epoch, so that its counters agree on all ranks."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from keepstep._patching import replaced, wrapped
from keepstep._session import NO_BATCH, Epoch, Event, Session, Skip, Source
from keepstep_lightning._logs import reduction_of
from keepstep_lightning._upstream import module_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.utilities import CombinedLoader


def even_out_lengths(trainer: "Trainer", session: Session, patches: ExitStack) -> None:
    """Has every rank count with the longest one's length.

    It starts in `setup`, because `estimated_stepping_batches` reads the lengths before the run does. The
    ranks are not connected by then, so they reduce through the strategy. Close the `patches` if the session
    no longer needs padding.
    """

    def longest(length: int) -> int:
        own = torch.tensor(length, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(own, reduce_op="max"))

    def training_length(sized_len: Callable[[object], int | None], loader: object) -> int | None:
        length = sized_len(loader)
        if length is None or loader is not trainer.fit_loop._combined_loader:
            return length
        if trainer.state.fn == "fit" and not session.needs.votes:
            # A guard that will be refused must not change the length.
            session.emit(Event.COUNTING_BATCHES)
        if not session.needs.padding:
            patches.close()
            return length
        return longest(length)

    def evaluation_limit(parse: Callable[..., float], *args: object) -> float:
        """A rank with a limit of zero would skip the whole loop, in which its peers wait for it."""
        limit = parse(*args)
        if limit == math.inf or not session.needs.padding:
            return limit
        return max(limit, longest(int(limit > 0)))

    allows_empty = "allow_zero_length_dataloader_with_multiple_devices"
    patches.enter_context(wrapped(module_of(trainer.fit_loop), "sized_len", training_length))
    patches.enter_context(wrapped(module_of(trainer.test_loop), "_parse_num_batches", evaluation_limit))
    patches.enter_context(replaced(trainer.lightning_module, allows_empty, True))


class TrainingData:
    """Describes the fit loop's loaders, and holds the Epoch through which they are being read."""

    def __init__(self, trainer: "Trainer", session: Session) -> None:
        self.epoch = session.epoch(Source([]))
        self._trainer = trainer
        self._session = session
        self._loaders_of_epoch: CombinedLoader | None = None
        # The longest rank's length is voted on once for these loaders.
        self._measured_loaders: CombinedLoader | None = None
        self._longest: int | None = None

    @property
    def loaders(self) -> "CombinedLoader":
        assert self._trainer.fit_loop._combined_loader is not None
        return self._trainer.fit_loop._combined_loader

    @property
    def fetcher(self) -> "_DataFetcher":
        assert self._trainer.fit_loop._data_fetcher is not None
        return self._trainer.fit_loop._data_fetcher

    def source(self) -> Source:
        return Source(
            list(self.loaders.flattened),
            looks_ahead=self._looks_ahead(),
            is_numbered=True,
            label="train",
            has_more=self._has_more,
            remaining=self._remaining,
            skip=Skip.BY_STATE,
        )

    def begin(self, source: Source) -> Epoch:
        self._loaders_of_epoch = self.loaders
        self.epoch = self._session.epoch(source)
        return self.epoch

    def current_epoch(self) -> Epoch:
        """If the place is kept, each `iter` begins an Epoch. If not, one serves until the loaders change."""
        if self._loaders_of_epoch is not self.loaders:
            self.begin(self.source()).follow(self.fetcher)
        return self.epoch

    def _looks_ahead(self) -> bool:
        """With no length, Lightning takes a batch more, to tell which is the last."""
        limits = self.loaders.limits
        assert limits is not None
        if self.loaders._mode == "min_size":
            return min(limits) == math.inf
        return max(limits) == math.inf

    def _has_more(self) -> bool:
        fetcher = self.fetcher
        # After a resume a short rank's count may be past its length, although the fetcher is not `done`.
        is_past_end = fetcher.length is not None and fetcher.fetched >= fetcher.length
        return not (fetcher.done or is_past_end)

    def _remaining(self) -> float:
        if self._measured_loaders is not self.loaders:
            self._measured_loaders = self.loaders
            self._longest = self.epoch.longest(self.fetcher.length)
        length = self._trainer.num_training_batches
        if self._longest:
            # The count of batches may exceed the data, as in the last epoch of StochasticWeightAveraging.
            length = min(length, self._longest)
        return length - self._trainer.fit_loop.epoch_loop.batch_progress.current.ready


class PaddedTrainingFetcher:
    """Takes the fetcher's place in `advance`, where Lightning reads only its next item and `done`."""

    def __init__(self, trainer: "Trainer", data: TrainingData, patches: ExitStack) -> None:
        self.is_padding = False  # Whether this rank lacks the current batch, and is shown an example.
        self.done = False
        self._trainer = trainer
        self._data = data
        patches.enter_context(wrapped(trainer.fit_loop.epoch_loop, "advance", self._advance))

    def __next__(self) -> tuple[object, int, int]:
        epoch = self._data.current_epoch()
        batch = epoch.source.batch_in(next(epoch))
        if batch is None:
            batch = NO_BATCH
        self.is_padding = batch is NO_BATCH
        self.done = epoch.participation.is_last
        return epoch.shown(batch), 0, 0

    def _advance(self, advance: Callable[[object], None], fetcher: object) -> None:
        with wrapped(self._trainer.fit_loop._results, "log", self._log):
            advance(self)

    def _log(self, log: Callable[..., None], hook: str, name: str, value: object, **options: Any) -> None:
        """What a hook logs of a batch that this rank does not have must not count towards the epoch."""
        if self.is_padding and isinstance(value, torch.Tensor):
            if reduction_of(options) == "sum":
                value = torch.zeros_like(value)
            options["batch_size"] = 0
        log(hook, name, value, **options)


def evaluation_source(fetcher: "_DataFetcher") -> Source:
    """Lightning has opened the loaders already, and reads them one after another."""
    loaders = list(fetcher.combined_loader.flattened)
    return Source(loaders, is_numbered=True, has_more=lambda: not fetcher.done)


class PaddedEvaluationFetcher:
    """Takes the place of an evaluation loop's fetcher."""

    def __init__(self, fetcher: "_DataFetcher", epoch: Epoch) -> None:
        self.done = False
        self._fetcher = fetcher
        self._epoch = epoch
        epoch.follow(fetcher)

    def __getattr__(self, name: str) -> object:
        return getattr(self._fetcher, name)

    def __next__(self) -> object:
        item = next(self._epoch)
        participation = self._epoch.participation
        self.done = participation.is_last
        if item is NO_BATCH:
            return NO_BATCH, 0, participation.loader
        return item
