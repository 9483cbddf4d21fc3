"""ExactResume: a resumed run goes on with each rank's own random state, at its own place in the epoch."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from keepstep._data import catching_up
from keepstep._data import loaders as about
from keepstep._data.aside import Aside
from keepstep._data.bookmark import Bookmark, TooLargeError
from keepstep._data.catching_up import Rest
from keepstep._data.placing import Placing
from keepstep._data.reading import Fetching, Reading
from keepstep._distributed import Coordinator
from keepstep._guards import entry
from keepstep._guards.base import Checkpoint, Guard
from keepstep._integrations.datasets import forget_loaded_state
from keepstep._patching import replaced
from keepstep._report import say, warn
from keepstep._step.state.rng.global_state import GENERATORS, RandomState


def _warn_of_unsaved(error: Exception) -> None:
    warn(f"ExactResume cannot save this rank's place in the data: {error!r}")


def _encode_alone(bookmark: Bookmark) -> list[str]:
    try:
        return [bookmark.encode()]
    except Exception as error:
        _warn_of_unsaved(error)
        return [""]


class ExactResume(Guard):
    part = "bookmarks"
    reading: Reading | None = None
    saved: Bookmark | None = None  # until the adapter has used it
    is_resuming = False
    problem = ""  # with the checkpoint's bookmarks
    has_state = staticmethod(about.has_state)
    is_stateful = staticmethod(about.is_stateful)
    after = staticmethod(about.after)
    _coordinator: Coordinator | None = None
    _bookmarks: list[str] | entry.Deferred | None = None
    _loaded: list[str] | None = None
    _resumed: Sequence[Any] = ()  # the loaders that may hold a loaded state
    _restored_early: tuple[RandomState, RandomState] | None = None  # the states before and after that
    _told: frozenset[str] = frozenset()  # the causes that are in the log

    def connected(self, coordinator: Any) -> None:
        coordinator.cleanup.enter_context(replaced(self, "_coordinator", coordinator))

    def gather(self, own: Any) -> list[Any]:
        if self._coordinator or self.host.spec.world_size == 1:
            return self._coordinator.gather(own) if self._coordinator else [own]
        dist.all_gather_object(everyones := [None] * self.host.spec.world_size, own)
        return everyones

    def layout(self, loaders: Sequence[Any]) -> list[Any]:
        return [self.host.device().type, *about.layout(loaders)]

    def open(self, loaders: Sequence[Any], fetching: Fetching) -> Reading:
        """Just before `iter` of an epoch's loaders."""
        resumed, self._resumed = self._resumed, ()
        for loader in filter(about.is_stateful, resumed):
            forget_loaded_state(getattr(loader, "dataset", None))
        self.reading = Reading(loaders, self.host.device(), fetching, self.options.same_data)
        return self.reading

    def mark(
        self,
        done: int | None = None,
        ahead: Sequence[Any] = (),
        is_needed: bool = True,
        **notes: Any,
    ) -> list[str] | None:
        """Takes all ranks' bookmarks, for the next `save`. Collective.

        By default all batches are done. `ahead` are those that the trainer has taken, and not yet handed
        over. Without `is_needed` no save may follow, so a failure is not told, and nothing is returned.
        """
        self._bookmarks = None
        reading = self.reading
        if reading is None:
            return None
        if done is None:
            done = reading.count
        layout = self.layout(reading.loaders)
        try:
            bookmark = reading.bookmark(self.host.step_count(), layout, done, ahead, notes)
            if not is_needed and self.host.spec.world_size == 1:
                # No peer has to get it now, and a loader's state can be slow to encode.
                self._bookmarks = entry.Deferred(partial(_encode_alone, bookmark))
                return None
            own = bookmark.encode()
        except Exception as error:  # a loader's state must not cost the checkpoint
            own = ""
            if is_needed:
                _warn_of_unsaved(error)
        with suppress(RuntimeError):  # the groups are closed, and the weights matter more
            self._bookmarks = self.gather(own)
            return self._bookmarks
        return None

    def mark_as_loaded(self) -> None:
        """In place of `mark`, while a resumed run has not come to its place yet."""
        self._bookmarks = self._loaded

    def save(self, checkpoint: Checkpoint | None) -> list[str] | entry.Deferred | None:
        if checkpoint and not checkpoint.has_position:
            return None
        bookmarks, self._bookmarks = self._bookmarks, None
        return bookmarks

    def is_whole(self, state: Any, checkpoint: Checkpoint) -> bool:
        return isinstance(state, list) and all(isinstance(each, str) for each in state)

    def load(self, state: Any, checkpoint: Checkpoint | None) -> None:
        self._loaded = state
        self.saved, self.is_resuming, world = None, bool(checkpoint), self.host.spec.world_size
        self.problem = "" if state is None else f"it was saved on {len(state)} ranks, and not {world}"
        if self.is_resuming and len(state or ()) == world:
            try:
                self.saved, self.problem = Bookmark.decode(state[dist.get_rank() if world > 1 else 0]), ""
            except pickle.UnpicklingError:
                self.problem = "its loader's state needs torch.serialization.add_safe_globals to be read"
            except TooLargeError as error:
                self.problem = f"its record of the random state {error}"
            except Exception:
                self.problem = "its record of the random state is damaged"

    def take_saved(self, loaders: Sequence[Any], if_missing: str = "", refusal: str = "") -> Bookmark | None:
        """This rank's bookmark, once, if every rank has one that fits. Otherwise says why not. Collective.

        A `refusal` is the adapter's own reason not to use it.
        """
        if not self.is_resuming:
            return None
        saved, self.saved, self.is_resuming, problem = self.saved, None, False, self.problem
        if saved is None or saved.step != self.host.step_count():
            saved, problem = None, problem or if_missing
        elif len(saved.layout) == 1:  # it was saved with no loader
            saved, problem = None, if_missing
        elif saved.layout != self.layout(loaders):
            saved, problem = None, "the loader's length, its batch size or the kind of device has changed"
        elif len({(about.has_state(each), about.is_stateful(each)) for each in loaders}) > 1:
            saved, problem = None, "only some of the loaders have a state_dict"
        elif refusal:
            saved = None
            problem = refusal
        problems = self.gather(None if saved else problem)
        self.tell(next(filter(None, problems), ""))
        return saved if all(each is None for each in problems) else None

    def tell(self, problem: str) -> None:
        if problem and problem not in self._told:
            self._told |= {problem}
            say(f"ExactResume: this run may differ from an unbroken one, because {problem}.")

    def restore_random(self, state: list[Any]) -> None:
        catching_up.restore_random(state, self.host.device())

    def restore_random_early(self, saved: Bookmark) -> None:
        """For a loop that may never show its loader. One that does can still open it as it would alone."""
        before = RandomState(self.host.device())
        self.restore_random(saved.random)
        self._restored_early = before, RandomState(self.host.device())

    def open_alone(self, start: catching_up.Start) -> Iterator[Any]:
        """After `open`, for loaders that do not fit a bookmark whose random state was restored early."""
        assert self.reading is not None
        return self.reading.open_aside(start, self._aside())

    def restore_between_epochs(self, saved: Bookmark, loaders: Sequence[Any]) -> None:
        """Before `open` for the next epoch. The global generators stay as they are."""
        catching_up.to_end_of_epoch(saved, loaders, self.host.device())
        self._resumed = loaders

    def reopen(self, saved: Bookmark, start: catching_up.Start, is_skipped_anyway: bool = False) -> Rest:
        """The rest of the epoch that `open` was called for, under a trainer that skips nothing. Collective.

        `start` is the trainer's `iter`. If the result has `taken` batches, the trainer must get them first.
        `is_skipped_anyway` says that the loaders' own states would leave out the batches that are done.
        """
        placing = self._placing(saved)
        if is_skipped_anyway:
            return self._go_on(saved, placing.by_count(start))
        if self.options.same_data:
            return self._go_on(saved, placing.as_declared(start))
        return self._go_on(saved, placing.if_it_is_the_same_epoch(start))

    def reopen_and_skip(
        self,
        saved: Bookmark,
        start: catching_up.Start,
        skipping: Callable[[int], Iterator[Any]] | None = None,
    ) -> Iterator[Any]:
        """Like `reopen`, in place of a trainer's own skip. `skipping(n)` is that skip, if it is fast."""
        rest = self._go_on(saved, self._placing(saved).by_count(start, skipping))
        return about.after(rest.taken, rest.batches)

    def _placing(self, saved: Bookmark) -> Placing:
        assert self.reading is not None
        self._resumed = self.reading.loaders
        return Placing(saved, self.reading, self._aside(), self.gather)

    def _aside(self) -> Aside:
        """It serves until a batch is trained on, since a loop may pass over those that are done."""
        device = self.host.device()
        now = RandomState(device)
        alone = now
        if self._restored_early:
            before, after = self._restored_early
            # A generator that the script has seeded or used since then is as the script wants it.
            before.restore(set(GENERATORS) - now.differences(after))
            alone = RandomState(device)
            now.restore()
        step = self.host.step_count()
        return Aside(alone, device, lambda: self.host.step_count() == step)

    def _go_on(self, saved: Bookmark, rest: Rest) -> Rest:
        self.restore_random(saved.random)
        self.tell(rest.problem)
        return rest
