"""Lightning resumes its counters, but reads the epoch's first batches again, with new random numbers."""

import math
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from keepstep._adapter import Bookmark, ExactResume, say
from keepstep._patching import replaced, wrapped
from keepstep_lightning._host import is_hooked, is_users, module_of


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
        patches: ExitStack = guard.cleanup
        self._before_prefetch = patches.enter_context(ExitStack())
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
        self.guard.open(self._loaders(), looks_ahead=self._looks_ahead())

    def _before_first_iter(self, load: Any) -> None:
        load()
        self.open()

    def _make_fetcher(self, make: Any, trainer: Any, *args: Any) -> Any:
        """Lightning opens the loaders early. A batch that it took then might be lost to the resumed epoch."""
        fetcher = make(trainer, *args)
        if trainer is self._trainer and self.guard.saved and self._looks_ahead():
            self._before_prefetch.enter_context(replaced(fetcher, "prefetch_batches", 0))
        return fetcher

    def _prefetch(self) -> None:
        """If the loaders stay as Lightning has opened them."""
        fetcher = self._loop._data_fetcher
        if self._looks_ahead() and getattr(fetcher, "batches", None) == []:
            with suppress(StopIteration):
                fetcher.batches.append(next(fetcher))

    def _run_epoch(self, run: Any, fetcher: Any) -> None:
        if hasattr(fetcher, "_batch_idx"):  # the step takes dataloader_iter, and fetches as it likes
            self.guard.reading = None
        run(_Fetcher(fetcher, self) if self.guard.reading else fetcher)

    def mark(self) -> None:
        """Before a save, and when the loop ends, since a later save cannot count on the peers. Collective."""
        epoch, fetcher = self._epoch, self._loop._data_fetcher
        progress, is_automatic = (
            epoch.batch_progress.current,
            self._trainer.lightning_module.automatic_optimization,
        )
        is_in_batch = progress.completed < progress.processed
        self.guard.mark(
            progress.processed,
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
        self._before_prefetch.close()
        if not saved:
            self._prefetch()
        if saved and saved.done and not saved.notes["is_over"] and self._is_past(saved):
            # An epoch that was cut short has been counted as whole.
            for counts in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
                counts.completed = counts.processed = counts.processed - 1
            self._loop.restarting = True
        reset()
        if saved and self._is_past(saved) and self._loop.restarted_mid_epoch:
            self._loop.reset_restart_stage()  # or else the new epoch would begin without its hooks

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
        saved, self._saved, ready = self._saved, None, self._epoch.batch_progress.current.ready
        self._epoch_index = self._loop.epoch_progress.current.processed
        if saved and (not ready or self._is_past(saved)):
            self._epoch.batch_progress.reset_on_run()  # after a stream's last batch, Lightning does not
            iter(fetcher)  # Lightning's is from before the sampler knew its epoch
        elif saved and not saved.notes["is_over"]:
            if self._has_own_place():
                say("ExactResume: the place in the epoch is left to the datamodule's load_state_dict.")
                self._prefetch()
            else:
                self.guard.reopen(saved, lambda: iter(fetcher.inner))
                fetcher.fetched -= saved.done - (saved.loader_states[0] if saved.loader_states else 0)
            self._go_on_from(saved)
        enter(fetcher)

    def _has_own_place(self) -> bool:
        """Then skipping batches could skip them twice."""
        loads = getattr(self._trainer.datamodule, "load_state_dict", None)
        return bool(loads) and is_users(loads) and any(map(self.guard.could_keep_place, self._loaders()))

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
                    iter(loader)


def _unseen(skip_validation: Any) -> None:
    """It opens the validation loaders, which draws seeds."""
    with torch.random.fork_rng(devices=[]):
        skip_validation()
