"""Lightning resumes its counters, but reads the epoch's first batches again, with new random numbers."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader

from keepstep._patching import replaced, wrapped
from keepstep._session import Bookmark, ExactResume, Fetching, say
from keepstep_lightning._host import is_hooked, module_of
from keepstep_lightning._opening import look_ahead, open_without_fetching, opening_late, put_back, will_resume


class _Fetcher:
    """Lightning's, with each `iter` and `next` shown to the guard."""

    def __init__(self, fetcher: Any, resume: "Resume") -> None:
        vars(self).update(inner=fetcher, _resume=resume)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.inner, name, value)

    def __iter__(self) -> Any:
        self._resume.open()
        return iter(self.inner)

    def __next__(self) -> Any:
        return self._resume.guard.reading.fetch(self.inner)


class Resume:
    def __init__(self, trainer: Any, guard: ExactResume) -> None:
        self.guard, self._trainer = guard, trainer
        self._loop, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._saved: Bookmark | None = None
        self._epoch_index = 0  # of the loaders' pass
        self._uncounted = 0  # batches of the epoch that were done before the loaders' pass began
        self._opens_late = will_resume(trainer)
        self._has_loader_states = False  # whether Lightning has found any in the checkpoint
        patches: ExitStack = guard.cleanup
        self._during_setup = patches.enter_context(ExitStack())
        patches.enter_context(wrapped(self._loop, "setup_data", self._setup_data))
        patches.enter_context(wrapped(self._loop, "_load_combined_loader_states", self._before_first_iter))
        patches.enter_context(wrapped(module_of(self._loop), "_select_data_fetcher", self._make_fetcher))
        patches.enter_context(wrapped(self._loop, "reset", self._reset))
        patches.enter_context(wrapped(self._loop, "on_advance_start", self._begin_epoch))
        patches.enter_context(wrapped(self._epoch, "run", self._run_epoch))
        patches.enter_context(wrapped(self._epoch, "on_run_start", self._enter_epoch))
        patches.enter_context(wrapped(self._epoch.val_loop, "increment_progress_to_evaluation_end", _unseen))

    def _loaders(self) -> Any:
        return self._loop._combined_loader.flattened

    def _looks_ahead(self) -> bool:
        """With no length, Lightning takes a batch more, to tell which is the last."""
        combined = self._loop._combined_loader
        return bool((min if combined._mode == "min_size" else max)(combined.limits) == math.inf)

    def open(self) -> None:
        self._uncounted = 0
        fetching = Fetching(looks_ahead=self._looks_ahead(), is_numbered=True, loads_states=True)
        self.guard.open(self._loaders(), fetching)

    def _setup_data(self, setup: Any) -> None:
        with self._during_setup:
            setup()

    def _before_first_iter(self, load: Any) -> None:
        self._has_loader_states |= bool(self._loop._combined_loader_states_to_load)
        load()
        self.open()

    def _make_fetcher(self, make: Any, trainer: Any, *args: Any) -> Any:
        fetcher = make(trainer, *args)
        if trainer is self._trainer and self._opens_late:
            self._during_setup.enter_context(opening_late(self._loaders()))
            self._during_setup.enter_context(replaced(fetcher, "prefetch_batches", 0))
        return fetcher

    def _run_epoch(self, run: Any, fetcher: Any) -> None:
        if hasattr(fetcher, "_batch_idx"):  # the step takes dataloader_iter, and fetches as it likes
            self.guard.reading = None
        run(_Fetcher(fetcher, self) if self.guard.reading else fetcher)

    def is_before_place(self) -> bool:
        """Until then a save gets the loaded bookmarks, for which no peer is needed."""
        return self.guard.is_resuming or self._saved is not None

    def mark(self, is_needed: bool = True) -> None:
        """Before a save, and when the loop ends, since a later save cannot count on the peers. Collective."""
        if self.is_before_place():
            self.guard.mark_as_loaded()
            return
        epoch, fetcher = self._epoch, self._loop._data_fetcher
        progress, is_automatic = (
            epoch.batch_progress.current,
            self._trainer.lightning_module.automatic_optimization,
        )
        is_in_batch = progress.completed < progress.processed
        self.guard.mark(
            max(0, progress.processed - self._uncounted),
            ahead=getattr(fetcher, "batches", ()),
            is_needed=is_needed,
            epoch=self._epoch_index,
            is_over=epoch._num_ready_batches_reached(),
            is_in_batch=is_in_batch,
            is_accumulating=bool(progress.ready and is_automatic and epoch._should_accumulate()),
            validates=bool(fetcher and is_in_batch and epoch._should_check_val_fx(fetcher)),
        )

    def _reset(self, reset: Any) -> None:
        has_trained = self._epoch.batch_progress.total.processed > 0
        if_missing = "the checkpoint has no record of the random state and the place in the epoch"
        saved = self._saved = self.guard.take_saved(self._loaders(), if_missing * has_trained)
        self._has_loader_states |= bool(self._loop._combined_loader_states_to_load)
        if saved and not self._has_loader_states:
            # The user has taken them out of the checkpoint, as one does to go on with other data.
            saved = self._saved = saved._replace(loader_states=None)
        if self._opens_late and self._has_loader_states and not self._replaces_states(saved):
            # A loader takes up the state that Lightning has given it only when it is opened.
            open_without_fetching(self._loop._data_fetcher)
        if self._opens_late and not saved:
            look_ahead(self._loop._data_fetcher)
        self._opens_late = False
        if saved and saved.done and not saved.notes["is_over"] and self._is_past(saved):
            # An epoch that was cut short has been counted as whole.
            for counts in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
                counts.completed = counts.processed = counts.processed - 1
            self._loop.restarting = True
        reset()
        if saved and self._is_past(saved) and self._loop.restarted_mid_epoch:
            self._loop.reset_restart_stage()  # or else the new epoch would begin without its hooks

    def _replaces_states(self, saved: Bookmark | None) -> bool:
        return bool(saved and saved.loader_states and not saved.notes["is_over"])

    def _is_past(self, saved: Bookmark) -> bool:
        return bool(self._loop.epoch_progress.current.processed > saved.notes["epoch"])

    def _begin_epoch(self, begin: Any) -> None:
        if saved := self._saved:
            self.guard.tell(self._what_is_lost(saved))
            self._prepare_validation(saved)
            if saved.notes["is_over"] or not saved.done:
                self.guard.restore_between_epochs(saved, self._loaders())
                self._go_on_from(saved)
        begin()

    def _enter_epoch(self, enter: Any, fetcher: Any) -> None:
        saved = self._saved
        self._saved = None
        self._epoch_index = self._loop.epoch_progress.current.processed
        progress = self._epoch.batch_progress
        if saved and (not progress.current.ready or self._is_past(saved)):
            progress.reset_on_run()  # after a stream's last batch, Lightning does not
            iter(fetcher)  # Lightning's is from before the sampler knew its epoch
        elif saved and not saved.notes["is_over"] and self.guard.reading:
            self._place(saved, fetcher.inner)
            self._go_on_from(saved)
        enter(fetcher)
        if reading := self.guard.reading:
            self._uncounted = progress.current.processed - reading.count

    def _place(self, saved: Bookmark, fetcher: Any) -> None:
        if self._has_own_place(saved):
            say("ExactResume: the place in the epoch is left to the loader.")
            look_ahead(fetcher)
            return
        place = saved.done
        if saved.loader_states:
            place = saved.loader_states[0]

        def start() -> Any:
            if place <= saved.done:
                return iter(fetcher)
            return open_without_fetching(fetcher)

        rest = self.guard.reopen(saved, start, is_skipped_anyway=self._has_states())
        if rest.batches is not fetcher:  # this rank had run out
            fetcher.iterator = rest.batches
        put_back(fetcher, rest.taken)
        if place > saved.done + len(saved.ahead) + saved.is_exhausted:
            self.guard.tell("the loader's state is past a batch that was not trained on yet")

    def _has_states(self) -> bool:
        """Lightning itself skips the batches of such loaders, also where their states lack the order."""
        return all(map(self.guard.has_state, self._loaders()))

    def _has_own_place(self, saved: Bookmark) -> bool:
        if all(map(self.guard.is_stateful, self._loaders())):
            return saved.loader_states is None
        return self._has_states() and not self._has_loader_states

    def _what_is_lost(self, saved: Bookmark) -> str:
        notes, trainer = saved.notes, self._trainer
        if notes["is_accumulating"]:
            return "it was saved between the batches of one optimizer step, whose gradients are lost"
        if self.guard.host.follows_a_metric():
            return "Lightning leaves out one step of a scheduler that follows a metric"
        if saved.done and not notes["is_over"] and is_hooked(trainer, "on_train_epoch_start"):
            return "Lightning does not call on_train_epoch_start again, and what that has set may be lost"
        if notes["is_over"] and notes["is_in_batch"] and is_hooked(trainer, "on_train_epoch_end"):
            return "Lightning leaves out on_train_epoch_end for the epoch in whose last batch it has saved"
        return ""

    def _go_on_from(self, saved: Bookmark) -> None:
        self.guard.restore_random(saved.random)
        if saved.notes["validates"]:  # Lightning leaves that out. Each of its loaders would draw a seed.
            for loader in self._validation_loaders():
                if not loader.persistent_workers:
                    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def _validation_loaders(self) -> list[Any]:
        loaders = getattr(self._epoch.val_loop._combined_loader, "flattened", ())
        return [each for each in loaders if isinstance(each, DataLoader)]

    def _prepare_validation(self, saved: Bookmark) -> None:
        """Persistent workers draw a seed only when they start, which in the unbroken run they have."""
        trainer, loop = self._trainer, self._epoch.val_loop
        has_run = trainer.num_sanity_val_steps or loop.batch_progress.total.ready
        if trainer.enable_validation and (has_run or saved.notes["validates"]):
            trainer.validating = True
            loop.setup_data()
            trainer.training = True
            for loader in self._validation_loaders():
                if loader.persistent_workers:
                    # A training loader that is left to the user may still have to draw its order.
                    with torch.random.fork_rng(devices=[]):
                        iter(loader)


def _unseen(skip_validation: Any) -> None:
    """It opens the validation loaders, which draws seeds."""
    with torch.random.fork_rng(devices=[]):
        skip_validation()
