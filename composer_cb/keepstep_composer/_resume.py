"""Composer reads a resumed epoch's first batches again, but from other seeds, and knows no stateful loader.

Each rank's bookmark goes beside its random state, where Composer does not look.
"""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from composer.core import TrainerMode
from composer.utils import reproducibility

from keepstep._patching import replaced, wrapped
from keepstep._session import Checkpoint, Event, ExactResume, Fetching, Session
from keepstep_composer import _upstream

_KEY = "keepstep"


class _Opener:
    """Stands for the loader until Composer opens it, which it does before it fires any event."""

    def __init__(self, resume: "Resume", swap: ExitStack) -> None:
        self._resume, self._swap = resume, swap

    def __iter__(self) -> Iterator[Any]:
        self._swap.close()
        return self._resume.open()


class Resume:
    def __init__(self, state: Any, session: Session, patches: ExitStack) -> None:
        self._state, self._session, self._guard = state, session, session.find(ExactResume)
        self._trainer: Any = None
        patches.enter_context(wrapped(reproducibility, "get_rng_state", self._with_bookmarks))
        patches.enter_context(_upstream.optional_in_sharded_random_state(_KEY))

    def _with_bookmarks(self, gather: Any) -> Any:
        """Every save of more than weights calls it, on all ranks."""
        caller, states = sys._getframe(1), gather()
        if caller.f_locals.get("state") is self._state and "save" in caller.f_code.co_name:
            self._session.emit(Event.BEFORE_SAVING)
            for own, bookmark in zip(states, (self._guard and self._guard.mark()) or (), strict=False):
                own[_KEY] = bookmark
        return states

    def follow(self, trainer: Any, patches: ExitStack) -> None:
        """During a fit."""
        if self._guard is None:
            return
        patches.enter_context(
            replaced(self, "_trainer", trainer)
        )  # only for now, so that it can be collected
        if loaded := trainer._rng_state:
            bookmarks = [each.get(_KEY) for each in loaded]
            self._guard.load(
                bookmarks if self._guard.is_whole(bookmarks, Checkpoint()) else None, Checkpoint()
            )
        patches.enter_context(wrapped(trainer, "_iter_dataloader", self._iterate))

    def _iterate(self, iterate: Any, mode: TrainerMode) -> Iterator[Any]:
        with ExitStack() as swap:
            if mode is TrainerMode.TRAIN:
                swap.enter_context(replaced(self._state, "_dataloader", _Opener(self, swap)))
            yield from iterate(mode)

    def open(self) -> Iterator[Any]:
        guard, state, trainer = self._guard, self._state, self._trainer
        assert guard is not None
        loaders, done = [state.dataloader], int(state.timestamp.batch_in_epoch)
        saved = guard.take_saved(loaders)
        # Otherwise the user places the loader, or Composer has given the dataset its state.
        spins = trainer.spin_dataloaders and "train" not in state.dataset_resumption
        if saved and not spins:
            saved = saved._replace(loader_states=None)
        if saved and not done:
            guard.restore_between_epochs(saved, loaders)
        reading = guard.open(loaders, Fetching(skips_on_resume=True))
        if not (saved and done):
            return reading.following(iter(state.dataloader))
        trainer._rng_state = None
        if spins:
            batches = guard.reopen_and_skip(saved, lambda: iter(state.dataloader))
        else:
            batches = iter(state.dataloader)
            guard.restore_random(saved.random)
        # Composer still passes over as many batches as are done.
        return itertools.chain(itertools.repeat(None, saved.done * spins), reading.following(batches))
