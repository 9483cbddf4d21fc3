"""ExactResume: a resumed run goes on with each rank's own random state, at its own place in the epoch."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch.distributed as dist

from keepstep._distributed import Coordinator
from keepstep._guards.base import Guard
from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.bookmark import ITER, Bookmark
from keepstep._guards.exact_resume.reading import Reading
from keepstep._patching import replaced
from keepstep._report import say
from keepstep._step.random_state import RandomState

_REFETCHED = 3  # after a skip. A loader that looks ahead has made the last batch in the fetch before.
_MANY_BATCHES = 1000


class ExactResume(Guard):
    part = "bookmarks"
    reading: Reading | None = None
    saved: Bookmark | None = None  # until the adapter has used it
    is_resuming = False
    _coordinator: Coordinator | None = None
    _bookmarks: list[str] | None = None
    problem = ""  # with the checkpoint's bookmarks
    _has_told = False

    def set_up(self) -> None:
        self._span, self._looks_ahead = 1, False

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
        self._span, self._looks_ahead = span, looks_ahead
        self.reading = Reading(loaders, self.host.device(), span, looks_ahead)
        return self.reading

    def mark(self, done: int | None = None, **notes: Any) -> list[str] | None:
        """Takes all ranks' bookmarks, for the next `save`. By default all batches are done. Collective."""
        self._bookmarks = None
        if reading := self.reading:
            done, layout = reading.count if done is None else done, self._layout(reading.loaders)
            own = reading.bookmark(self.host.step_count(), layout, done, notes).encode()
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
            say(f"ExactResume: this run will not be exactly an unbroken one, because {problem}.")

    could_keep_place = staticmethod(about.could_keep_place)

    def restore_random(self, state: list[Any]) -> None:
        RandomState.from_plain(state, self.host.device()).restore()

    def restore_between_epochs(self, saved: Bookmark, loaders: Sequence[Any]) -> None:
        """Puts the loaders as the last epoch has left them. The global generators stay as they are."""
        now = RandomState(self.host.device())
        if saved.loader_states:
            for loader, state in zip(loaders, saved.loader_states[1], strict=True):
                loader.load_state_dict(state)
                batches = iter(loader)
                # A sampler takes up its state only at a fetch, and a stream may start over when it runs out.
                has_ended = saved.is_exhausted and about.length(loader) is not None
                goes_on = saved.looks_ahead or has_ended or not about.is_stream(loader)
                for _ in range(saved.done - saved.loader_states[0] + goes_on):
                    next(batches, None)
        about.restore_surroundings(loaders, saved.at_end)
        now.restore()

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
        skipped = saved.done - _REFETCHED
        if skipping and skipped > 0 and not saved.loader_states:
            batches = self._catch_up(saved, lambda: skipping(skipped), skipped)
            if self._has_arrived(saved):
                return batches
        skipped = saved.loader_states[0] if saved.loader_states else 0
        if saved.done - skipped >= _MANY_BATCHES:
            say(f"ExactResume: loading {saved.done} batches again. A StatefulDataLoader would not.")
        batches = self._catch_up(saved, start, skipped)
        if not self._has_arrived(saved):
            self.tell("the loader gives other batches than before, as when its workers are persistent")
        return batches

    def _catch_up(self, saved: Bookmark, start: Callable[[], Iterator[Any]], skipped: int) -> Iterator[Any]:
        assert self.reading is not None
        loaders = self.reading.loaders
        is_at_end = all(about.length(each) == saved.done for each in loaders)
        if saved.is_exhausted or (saved.loader_states and is_at_end):
            self.restore_random(saved.random)
            self.restore_between_epochs(saved, loaders)
            self.reading.count = saved.done
            return iter(())
        about.restore_surroundings(loaders, saved.at_start)
        for loader, state in zip(loaders, saved.loader_states[1], strict=True) if saved.loader_states else ():
            loader.load_state_dict(state)
        self.restore_random(saved.before_fetch[ITER])
        reading = self.open(loaders, self._span, self._looks_ahead)
        with about.seeding_aside(loaders) if saved.loader_states else nullcontext():
            if saved.loader_states and saved.looks_ahead:  # `start` makes the next batch
                self.restore_random(saved.before_fetch[saved.done])
            batches, reading.count = start(), skipped
        with suppress(StopIteration):
            for number in range(skipped + 1, saved.done + 1):
                is_first = number == skipped + 1 and not saved.loader_states  # which may draw the order
                if state := saved.before_fetch.get(1 if is_first else number):
                    self.restore_random(state)
                reading.fetch(batches)
        self.restore_random(saved.random)
        return batches

    def _has_arrived(self, saved: Bookmark) -> bool:
        assert self.reading is not None
        digest = self.reading.digest(saved.done)
        return all(
            self._gather(
                self.reading.count == saved.done
                and (None in (digest, saved.digest) or digest == saved.digest)
            )
        )
