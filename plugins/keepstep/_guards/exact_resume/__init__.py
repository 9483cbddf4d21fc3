"""ExactResume: a resumed run goes on with each rank's own random state, at its own place in the epoch."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from keepstep._distributed import Coordinator
from keepstep._guards.base import Guard
from keepstep._guards.exact_resume import catching_up
from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.bookmark import Bookmark
from keepstep._guards.exact_resume.reading import Reading
from keepstep._integrations.datasets import forget_loaded_state
from keepstep._patching import replaced
from keepstep._report import say, warn

_REFETCHED = 3  # after a skip. A loader that looks ahead has made the last batch in the fetch before.
_MANY_BATCHES = 1000


class ExactResume(Guard):
    part = "bookmarks"
    reading: Reading | None = None
    saved: Bookmark | None = None  # until the adapter has used it
    is_resuming = False
    problem = ""  # with the checkpoint's bookmarks
    could_keep_place = staticmethod(about.could_keep_place)
    _coordinator: Coordinator | None = None
    _bookmarks: list[str] | None = None
    _resumed: Sequence[Any] = ()  # the loaders that may hold a loaded state
    _has_told = False

    def connected(self, coordinator: Any) -> None:
        coordinator.cleanup.enter_context(replaced(self, "_coordinator", coordinator))

    def _gather(self, own: Any) -> list[Any]:
        if self._coordinator or self.host.world_size == 1:
            return self._coordinator.gather(own) if self._coordinator else [own]
        dist.all_gather_object(everyones := [None] * self.host.world_size, own)
        return everyones

    def _layout(self, loaders: Sequence[Any]) -> list[Any]:
        return [self.host.device().type, *about.layout(loaders)]

    def open(self, loaders: Sequence[Any], span: int = 1, looks_ahead: bool = False) -> Reading:
        """Just before `iter` of an epoch's loaders. See Reading."""
        resumed, self._resumed = self._resumed, ()
        for loader in filter(about.is_stateful, resumed):
            forget_loaded_state(getattr(loader, "dataset", None))
        self.reading = Reading(loaders, self.host.device(), span, looks_ahead)
        return self.reading

    def mark(self, done: int | None = None, **notes: Any) -> list[str] | None:
        """Takes all ranks' bookmarks, for the next `save`. By default all batches are done. Collective."""
        self._bookmarks = None
        if reading := self.reading:
            done, layout = reading.count if done is None else done, self._layout(reading.loaders)
            try:
                own = reading.bookmark(self.host.step_count(), layout, done, notes).encode()
            except Exception as error:  # a loader's state must not cost the checkpoint
                own = ""
                warn(f"ExactResume cannot save this rank's place in the data: {error!r}")
            with suppress(RuntimeError):  # the groups are closed, and the weights matter more
                self._bookmarks = self._gather(own)
        return self._bookmarks

    def save(self, checkpoint: dict[str, Any]) -> list[str] | None:
        bookmarks, self._bookmarks = self._bookmarks, None
        return bookmarks

    def is_whole(self, state: Any, checkpoint: dict[str, Any]) -> bool:
        return isinstance(state, list) and all(isinstance(each, str) for each in state)

    def load(self, state: Any, checkpoint: dict[str, Any]) -> None:
        self.saved, self.is_resuming, world = None, bool(checkpoint), self.host.world_size
        self.problem = "" if state is None else f"it was saved on {len(state)} ranks, and not {world}"
        if self.is_resuming and len(state or ()) == world:
            try:
                self.saved, self.problem = Bookmark.decode(state[dist.get_rank() if world > 1 else 0]), ""
            except pickle.UnpicklingError:
                self.problem = "its loader's state needs torch.serialization.add_safe_globals to be read"
            except Exception:
                self.problem = "its record of the random state is damaged"

    def take_saved(self, loaders: Sequence[Any], if_missing: str = "") -> Bookmark | None:
        """This rank's bookmark, once, if every rank has one that fits. Otherwise says why not. Collective."""
        if not self.is_resuming:
            return None
        saved, self.saved, self.is_resuming, problem = self.saved, None, False, self.problem
        if saved is None or saved.step != self.host.step_count():
            saved, problem = None, problem or if_missing
        elif len(saved.layout) == 1:  # it was saved with no loader
            saved, problem = None, if_missing
        elif saved.layout != self._layout(loaders):
            saved, problem = None, "the loader's length, its batch size or the kind of device has changed"
        elif len(set(map(about.is_stateful, loaders))) > 1:
            saved, problem = None, "only some of the loaders have a state_dict"
        problems = self._gather(None if saved else problem)
        self.tell(next(filter(None, problems), ""))
        return saved if all(each is None for each in problems) else None

    def tell(self, problem: str) -> None:
        if problem and not self._has_told:
            self._has_told = True
            say(f"ExactResume: this run may differ from an unbroken one, because {problem}.")

    def restore_random(self, state: list[Any]) -> None:
        catching_up.restore_random(state, self.host.device())

    def restore_between_epochs(self, saved: Bookmark, loaders: Sequence[Any]) -> None:
        """Before `open` for the next epoch. The global generators stay as they are."""
        catching_up.to_end_of_epoch(saved, loaders, self.host.device())
        self._resumed = loaders

    def reopen(
        self,
        saved: Bookmark,
        start: Callable[[], Iterator[Any]],
        skipping: Callable[[int], Iterator[Any]] | None = None,
    ) -> Iterator[Any]:
        """The rest of the epoch that `open` was called for. Collective.

        `start` is the trainer's `iter`. `skipping(n)` leaves out the first batches without loading them,
        which is tried first, and is exact unless workers draw random numbers.
        """
        assert self.reading is not None
        reading, skipped, self._resumed = self.reading, saved.done - _REFETCHED, self.reading.loaders
        if skipping and skipped > 0 and not saved.loader_states:
            batches = catching_up.to_place(saved, reading, lambda: skipping(skipped), skipped)
            if all(self._gather(catching_up.has_arrived(saved, reading))):
                return batches
        skipped = saved.loader_states[0] if saved.loader_states else 0
        if saved.done - skipped >= _MANY_BATCHES:
            say(f"ExactResume: loading {saved.done} batches again. A StatefulDataLoader would not.")
        batches = catching_up.to_place(saved, reading, start, skipped)
        if not all(self._gather(catching_up.has_arrived(saved, reading))):
            self.tell("the loader has given another batch than before at the same place")
        return batches
