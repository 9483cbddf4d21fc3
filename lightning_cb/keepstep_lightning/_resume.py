"""Lightning resumes its counters, but reads the epoch's first batches again, with new random numbers.

It calls `iter` itself, and spreads the start of an epoch over several methods. So each stage of an Epoch is
called from the method in which it is due:

    fit_loop.setup_data         record     Lightning opens the loaders for the first time.
    fit_loop.reset              decide     The checkpoint's counters are loaded.
    fit_loop.on_advance_start   restore    The user's on_train_epoch_start is next.
    epoch_loop.on_run_start     catch_up   The samplers know their epoch.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch.utils.data import DataLoader

from keepstep._patching import replaced, wrapped
from keepstep._session import Bookmark, Epoch, Progress, Restart, Start
from keepstep_lightning._data import TrainingData
from keepstep_lightning._host import is_hooked
from keepstep_lightning._opening import (
    batches_in_hand,
    look_ahead,
    open_without_fetching,
    opening_late,
    put_back,
    will_resume,
)
from keepstep_lightning._upstream import (
    end_restart,
    finishes_saved_batch,
    module_of,
    opens_loaders_again,
    reset_fit_loop,
)

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.progress import _ProcessedTracker

_NO_RECORD = "the checkpoint has no record of the random state and the place in the epoch"
# Only a Lightning that leaves out a validation on a resume has this method.
_SKIP_VALIDATION = "increment_progress_to_evaluation_end"


def _counts(tracker: object) -> "_ProcessedTracker":
    """Lightning annotates its counters of batches and epochs with a base class that lacks `processed`."""
    return cast("_ProcessedTracker", tracker)


class _RecordedFetcher:
    """Stands for Lightning's fetcher. Each `iter` begins an Epoch, and each `next` goes through it."""

    def __init__(self, fetcher: "_DataFetcher", data: TrainingData, begin_epoch: Callable[[], Epoch]) -> None:
        # All other attributes are set on the fetcher itself.
        vars(self).update(_fetcher=fetcher, _data=data, _begin_epoch=begin_epoch)

    _fetcher: "_DataFetcher"
    _data: TrainingData
    _begin_epoch: Callable[[], Epoch]

    def __getattr__(self, name: str) -> object:
        return getattr(self._fetcher, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._fetcher, name, value)

    def __iter__(self) -> Iterator[object]:
        self._begin_epoch().follow(self._fetcher)
        return iter(self._fetcher)

    def __next__(self) -> object:
        return next(self._data.epoch.own_batches())


class Resume:
    """Records the epochs of one `fit`, and mends what Lightning gets wrong when it resumes one."""

    def __init__(self, trainer: "Trainer", data: TrainingData, patches: ExitStack) -> None:
        self._trainer = trainer
        self._data = data
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        # This epoch has a bookmark that fits, and the loop has not entered it yet.
        self._resumed: Epoch | None = None
        self._epoch_number = 0
        self._unrecorded = 0  # So many batches of the epoch were done before its loaders were opened.
        self._opens_late = will_resume(trainer)
        self._has_loader_states = False  # Whether Lightning has found any in the checkpoint.
        self._during_setup = patches.enter_context(ExitStack())

        fit_loop = self._fit_loop
        val_loop = self._epoch_loop.val_loop
        patches.enter_context(wrapped(fit_loop, "setup_data", self._setup_data))
        patches.enter_context(wrapped(fit_loop, "_load_combined_loader_states", self._before_first_iter))
        patches.enter_context(wrapped(module_of(fit_loop), "_select_data_fetcher", self._make_fetcher))
        patches.enter_context(wrapped(fit_loop, "reset", self._reset))
        patches.enter_context(wrapped(fit_loop, "on_advance_start", self._before_epoch))
        patches.enter_context(wrapped(self._epoch_loop, "run", self._run_epoch))
        patches.enter_context(wrapped(self._epoch_loop, "on_run_start", self._enter_epoch))
        if hasattr(val_loop, _SKIP_VALIDATION):
            patches.enter_context(wrapped(val_loop, _SKIP_VALIDATION, _without_drawing))

    # Recording

    def _begin_epoch(self) -> Epoch:
        """Lightning is about to open the loaders."""
        self._unrecorded = 0
        source = dataclasses.replace(
            self._data.source(), open=self._open_again, progress=self._progress, restart=self._restart
        )
        epoch = self._data.begin(source)
        epoch.record()
        return epoch

    def _setup_data(self, setup: Callable[[], None]) -> None:
        with self._during_setup:
            setup()

    def _before_first_iter(self, load_states: Callable[[], None]) -> None:
        self._look_for_loader_states()
        load_states()
        self._begin_epoch()

    def _look_for_loader_states(self) -> None:
        if self._fit_loop._combined_loader_states_to_load:
            self._has_loader_states = True

    def _make_fetcher(self, make: Callable[..., object], trainer: "Trainer", *args: object) -> object:
        fetcher = make(trainer, *args)
        if trainer is self._trainer and self._opens_late:
            self._during_setup.enter_context(opening_late(self._data.loaders.flattened))
            self._during_setup.enter_context(replaced(fetcher, "prefetch_batches", 0))
        return fetcher

    def _run_epoch(self, run: Callable[[object], None], fetcher: "_DataFetcher") -> None:
        if hasattr(fetcher, "_batch_idx"):
            # The step takes `dataloader_iter`, and fetches as it likes.
            self._data.epoch.stop_recording()
            run(fetcher)
            return
        self._data.epoch.follow(fetcher)
        run(_RecordedFetcher(fetcher, self._data, self._begin_epoch))

    def is_before_place(self) -> bool:
        """Until a resumed run is at its place, a save gets the loaded bookmarks, and needs no peer."""
        return self._data.epoch.is_undecided or self._resumed is not None

    def _progress(self) -> Progress | None:
        if self.is_before_place():
            return None
        loop = self._epoch_loop
        fetcher = self._fit_loop._data_fetcher
        counts = _counts(loop.batch_progress.current)
        is_in_batch = counts.completed < counts.processed
        is_automatic = self._trainer.lightning_module.automatic_optimization
        notes = {
            "epoch": self._epoch_number,
            "is_over": loop._num_ready_batches_reached(),
            "is_in_batch": is_in_batch,
            "is_accumulating": bool(counts.ready > 0 and is_automatic and loop._should_accumulate()),
            "validates": bool(fetcher is not None and is_in_batch and loop._should_check_val_fx(fetcher)),
        }
        return Progress(max(0, counts.processed - self._unrecorded), batches_in_hand(fetcher), notes)

    # Resuming

    def _restart(self, saved: Bookmark | None) -> Restart:
        progress = self._epoch_loop.batch_progress
        done = 0
        if saved is not None and not saved.is_over and (saved.done > 0 or not self._is_past(saved)):
            done = _counts(progress.current).processed
        if_missing = ""
        if _counts(progress.total).processed > 0:
            if_missing = _NO_RECORD
        # One takes the loaders' states out of a checkpoint to go on with other data.
        return Restart(done, is_placed_by_user=not self._has_loader_states, if_missing=if_missing)

    def _current_epoch_number(self) -> int:
        return _counts(self._fit_loop.epoch_progress.current).processed

    def _is_past(self, saved: Bookmark) -> bool:
        """Whether Lightning's counters are in a later epoch than the saved one."""
        saved_number = saved.notes["epoch"]
        assert isinstance(saved_number, int)
        return self._current_epoch_number() > saved_number

    def _reset(self, reset: Callable[[], None]) -> None:
        epoch = self._data.epoch
        self._look_for_loader_states()
        epoch.decide()
        saved = epoch.saved
        if self._opens_late:
            self._opens_late = False
            self._finish_opening(saved)
        if saved is None:
            self._resumed = None
            reset()
            return

        self._resumed = epoch
        fit_loop = self._fit_loop
        if saved.done > 0 and not saved.is_over and self._is_past(saved):
            # An epoch that was cut short has been counted as whole.
            for tracker in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
                counts = _counts(tracker)
                counts.processed -= 1
                counts.completed = counts.processed
            fit_loop.restarting = True
        reset_fit_loop(self._trainer, reset, partial(self._is_past, saved))

    def _finish_opening(self, saved: Bookmark | None) -> None:
        """Does what Lightning's first `iter` would have done, as far as the bookmark does not replace it."""
        replaces_states = saved is not None and saved.loader_states is not None and not saved.is_over
        if self._has_loader_states and not replaces_states:
            # A loader takes up the state that Lightning has given it only when it is opened.
            open_without_fetching(self._data.fetcher)
        if saved is None:
            look_ahead(self._data.fetcher)

    def _before_epoch(self, begin: Callable[[], None]) -> None:
        epoch = self._resumed
        if epoch is None or epoch.saved is None:
            begin()
            return
        epoch.tell(self._what_is_lost(epoch.saved))
        self._start_validation_workers(epoch.saved)
        # If the saved epoch's own hooks run again, what they draw must not count.
        repeats_hooks = finishes_saved_batch(self._trainer) and not self._is_past(epoch.saved)
        if repeats_hooks:
            begin()
        if epoch.start is Start.AFTER_SAVED_EPOCH:
            epoch.restore()
            self._draw_validation_seeds(epoch.saved)
        if not repeats_hooks:
            begin()

    def _enter_epoch(self, enter: Callable[[object], None], fetcher: Iterator[object]) -> None:
        epoch = self._resumed
        self._resumed = None
        self._epoch_number = self._current_epoch_number()
        progress = self._epoch_loop.batch_progress
        if epoch is not None and epoch.saved is not None:
            if progress.current.ready == 0 or self._is_past(epoch.saved):
                # After a stream's last batch, Lightning does not reset its counters.
                progress.reset_on_run()
                if not opens_loaders_again(self._trainer):
                    # Lightning's own iterator is from before the sampler knew its epoch.
                    iter(fetcher)
            elif epoch.start.is_within_saved_epoch and isinstance(fetcher, _RecordedFetcher):
                rest = epoch.catch_up()
                if epoch.start is Start.AT_SAVED_PLACE:
                    put_back(self._data.fetcher, rest)
                self._draw_validation_seeds(epoch.saved)
        enter(fetcher)
        self._unrecorded = _counts(progress.current).processed - self._data.epoch.fetched
        if epoch is not None and epoch.saved is not None:
            end_restart(self._trainer, fetcher, was_in_batch=bool(epoch.saved.notes["is_in_batch"]))

    def _open_again(self) -> Iterator[object]:
        """This is Lightning's `iter` while the Epoch catches up."""
        epoch = self._data.epoch
        fetcher = self._data.fetcher
        assert epoch.saved is not None
        if epoch.start is Start.AT_USERS_PLACE:
            # `_finish_opening` has opened the loaders where they are.
            look_ahead(fetcher)
            return fetcher
        if epoch.saved.fetches_in_states > epoch.saved.done:
            # The batch that Lightning would take ahead is in the bookmark.
            return open_without_fetching(fetcher)
        return iter(fetcher)

    def _what_is_lost(self, saved: Bookmark) -> str:
        trainer = self._trainer
        if saved.notes["is_accumulating"]:
            return "it was saved between the batches of one optimizer step, whose gradients are lost"
        if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            return "Lightning leaves out one step of a scheduler that follows a metric"
        if finishes_saved_batch(trainer):
            return ""
        if saved.done > 0 and not saved.is_over and is_hooked(trainer, "on_train_epoch_start"):
            return "Lightning does not call on_train_epoch_start again, and what that has set may be lost"
        if saved.is_over and saved.notes["is_in_batch"] and is_hooked(trainer, "on_train_epoch_end"):
            return "Lightning leaves out on_train_epoch_end for the epoch in whose last batch it has saved"
        return ""

    # Validation loaders draw their seeds from the generator that training draws from.

    def _validation_loaders(self) -> list[DataLoader[object]]:
        combined = self._epoch_loop.val_loop._combined_loader
        if combined is None:
            return []
        return [loader for loader in combined.flattened if isinstance(loader, DataLoader)]

    def _leaves_out_validation(self, saved: Bookmark) -> bool:
        return bool(saved.notes["validates"]) and not finishes_saved_batch(self._trainer)

    def _draw_validation_seeds(self, saved: Bookmark) -> None:
        """Each loader of a validation that was due, and is left out, would have drawn a seed."""
        if not self._leaves_out_validation(saved):
            return
        for loader in self._validation_loaders():
            if not loader.persistent_workers:
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def _start_validation_workers(self, saved: Bookmark) -> None:
        """Persistent workers draw a seed only when they start, which in the unbroken run they have."""
        trainer = self._trainer
        val_loop = self._epoch_loop.val_loop
        has_validated = trainer.num_sanity_val_steps > 0 or val_loop.batch_progress.total.ready > 0
        if not (trainer.enable_validation and (has_validated or self._leaves_out_validation(saved))):
            return
        trainer.validating = True
        val_loop.setup_data()
        trainer.training = True
        for loader in self._validation_loaders():
            if loader.persistent_workers:
                # A training loader that is left to the user may still have to draw its order.
                with torch.random.fork_rng(devices=[]):
                    iter(loader)


def _without_drawing(skip_validation: Callable[[], None]) -> None:
    """Lightning opens the validation loaders just to move its counters, and that would draw seeds."""
    with torch.random.fork_rng(devices=[]):
        skip_validation()
