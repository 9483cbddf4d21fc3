"""Composer reads a resumed epoch's first batches again, but from other seeds, and knows no stateful loader.

Each rank's bookmark goes beside its random state, where Composer does not look.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from composer import State, Trainer
from composer.core import TrainerMode
from composer.utils import reproducibility

from keepstep._patching import replaced, wrapped
from keepstep._session import Event, Session
from keepstep_composer import _upstream
from keepstep_composer._batches import open_training_epoch

_KEY = "keepstep"
# Nothing beside a random state tells the version of the entry, so bookmarks there are of the first.
_FIRST_VERSION = 1

_RandomStates = list[dict[str, object]]


class _Opener:
    """Stands for the loader until Composer opens it, which it does before it fires any event."""

    def __init__(self, trainer: Trainer, session: Session, swap: ExitStack) -> None:
        self._trainer = trainer
        self._session = session
        self._swap = swap

    def __iter__(self) -> Iterator[object]:
        self._swap.close()
        return open_training_epoch(self._trainer, self._session).own_batches()


class Resume:
    """Carries the bookmarks to and from Composer's checkpoints, for as long as a Trainer lives."""

    def __init__(self, state: State, session: Session, patches: ExitStack) -> None:
        self._state = state
        self._session = session
        patches.enter_context(wrapped(reproducibility, "get_rng_state", self._with_bookmarks))
        patches.enter_context(_upstream.optional_in_sharded_random_state(_KEY))

    def _with_bookmarks(self, gather: Callable[[], _RandomStates]) -> _RandomStates:
        """Every save of more than weights calls it, on all ranks. So does other code, which gets none."""
        caller = sys._getframe(1)
        random_states = gather()
        if caller.f_locals.get("state") is not self._state or "save" not in caller.f_code.co_name:
            return random_states
        self._session.emit(Event.BEFORE_SAVING)
        bookmarks = self._session.state_dict().get("bookmarks")
        if isinstance(bookmarks, list):
            for random_state, bookmark in zip(random_states, bookmarks, strict=False):
                random_state[_KEY] = bookmark
        return random_states

    def follow(self, trainer: Trainer, patches: ExitStack) -> None:
        """Call it when a fit begins. The `patches` last for that fit."""
        if not self._session.needs.position:
            return
        if trainer._rng_state:
            self._load(trainer._rng_state)
        # With padding, `Batches` has replaced Composer's iterator, and opens the epoch itself.
        if not self._session.needs.padding:
            patches.enter_context(wrapped(trainer, "_iter_dataloader", partial(self._iterate, trainer)))

    def _load(self, random_states: _RandomStates) -> None:
        entry: dict[str, object] = {"version": _FIRST_VERSION}
        bookmarks = [random_state.get(_KEY) for random_state in random_states]
        if all(isinstance(bookmark, str) for bookmark in bookmarks):
            entry["bookmarks"] = bookmarks
        self._session.load_state_dict(entry, only_position=True)

    def _iterate(
        self, trainer: Trainer, iterate: Callable[[TrainerMode], Iterator[object]], mode: TrainerMode
    ) -> Iterator[object]:
        with ExitStack() as swap:
            if mode is TrainerMode.TRAIN:
                opener = _Opener(trainer, self._session, swap)
                swap.enter_context(replaced(self._state, "_dataloader", opener))
            yield from iterate(mode)
