"""Follows one epoch's fetches, and notes what it would take to come to the same place again.

A loader's order, its workers' seeds and its random transforms come from the global generators, which the
model draws from too. So their state is noted before the first fetch, and before the latest ones. Batches that
are to be compared on a resume also need it wherever something else has drawn in between.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import torch

from keepstep._data.bookmark import OPENING, Bookmark
from keepstep._data.digests import EpochDigest
from keepstep._data.excerpts import Excerpt
from keepstep._data.loaders import (
    Loader,
    are_stateful,
    batches_behind,
    has_state,
    layout,
    length,
    why_placeable,
)
from keepstep._data.seeding import seed_sources
from keepstep._data.source import Open, Progress, Skip, Source
from keepstep._data.stored_batches import stored
from keepstep._data.unrestored_random import UnrestoredRandom
from keepstep._step.state.rng.global_state import RandomState

# A bookmark holds so many random states for its digest. Past them, the digest ends.
_NOTED_STATES = 1024
# The excerpt by which a batch is known again has so many rows, and so many values of each.
_EXCERPT_ROWS = 16
_EXCERPT_VALUES = 16


class _Fetch(NamedTuple):
    number: int
    before: RandomState
    excerpt: Excerpt


def layout_of(loaders: Sequence[Loader], device: torch.device) -> list[object]:
    """What must be the same in a resumed run for a bookmark to fit."""
    return [device.type, *(layout(loader) for loader in loaders)]


def _will_be_compared(source: Source, is_declared: bool) -> bool:
    """Whether a resume would compare the batches before it skips them, which takes a digest of each."""
    if is_declared or source.skip.goes_by_count:
        return False
    if source.skip is Skip.BY_STATE and any(has_state(loader) for loader in source.loaders):
        return False
    return not any(why_placeable(loader) for loader in source.loaders)


class Recorder:
    """Make it just before `iter`. It holds no iterator, so that it keeps no loader's workers alive."""

    def __init__(self, source: Source, device: torch.device, is_declared: bool) -> None:
        """Data that `is_declared` to be the same on a resume needs no digests."""
        self.source = source
        self.loaders = list(source.loaders)
        self.device = device
        self._is_stateful = are_stateful(self.loaders)
        self._lengths = {each for each in map(length, self.loaders) if each}
        self._takes_digests = _will_be_compared(source, is_declared)
        self._unrestored: UnrestoredRandom | None = None
        self.begin()

    def begin(self) -> None:
        """Forgets all fetches, because the loaders are about to be opened again."""
        # The random states before `iter` and before the first fetch, one of which draws the order.
        self._first = {OPENING: RandomState(self.device)}
        self._at_start = seed_sources(self.loaders)
        # By fetch, these are the states that do not follow from the loaders' own draws before it.
        self._noted: dict[int, RandomState] = {}
        self._after_last_fetch: RandomState | None = None
        # The generators that other code has drawn from since the last state was noted.
        self._drawn_by_others: set[str] = set()
        self.rewind()

    def rewind(self) -> None:
        """Counts from 0 again, because the batches that have been fetched so far will come once more."""
        self.count = 0
        self.is_exhausted = False
        self._trained = 0
        self._count_when_trained = 0
        # By a loader's length, this is the latest fetch at which it began anew, as the shorter of two does.
        self._restarts: dict[int, tuple[int, RandomState]] = {}
        # A save may come before the batches of a whole window, and needs the two fetches before those.
        lag = self.source.window + 2
        self.digests = EpochDigest(self._takes_digests, lag)
        self._recent: deque[_Fetch] = deque(maxlen=lag)

    def note_skipped(self) -> None:
        """All batches so far count as trained on, since a resume has dropped them."""
        self._trained = self.count

    def note_trained(self) -> None:
        self._trained += 1
        self._count_when_trained = self.count

    def progress(self) -> Progress | None:
        if self.source.progress is None:
            return Progress(self._trained)
        return self.source.progress()

    def has_drawn(self) -> bool:
        """Whether anything has drawn from a global generator since `begin`."""
        return bool(RandomState(self.device).differences(self._first[OPENING]))

    def open_unrestored(self, open_loaders: Open, unrestored: UnrestoredRandom) -> Iterator[object]:
        """Opens the loaders with the random numbers that they would get without keepstep."""
        # An order is drawn by the first fetch at the latest. A trainer that looks ahead makes it at once.
        if not self.source.looks_ahead:
            self._unrestored = unrestored
        with unrestored.active():
            self.begin()
            return open_loaders()

    def recording(self, batches: Iterator[object]) -> Iterator[object]:
        """The same batches, each through `fetch`. Unlike a generator, it outlives a loader's error."""
        return map(self.fetch, repeat(batches))

    def fetch(self, batches: Iterator[object]) -> object:
        """Takes the place of `next(batches)`."""
        if self._unrestored is not None and self._unrestored.is_needed():
            with self._unrestored.active():
                return self._fetch(batches)
        return self._fetch(batches)

    def _fetch(self, batches: Iterator[object]) -> object:
        before = RandomState(self.device)
        # After a skip, it is the first fetch that draws the order, whatever its number.
        self._first.setdefault(1, before)
        try:
            item = next(batches)
        except StopIteration:
            self.is_exhausted = True
            raise
        given_before = self.count + int(self.source.looks_ahead)
        self.count += 1
        for loader_length in self._lengths:
            if given_before > 0 and given_before % loader_length == 0:
                self._restarts[loader_length] = (self.count, before)
        if self.digests.is_open:
            self._add_to_digests(item, before)
        self._recent.append(_Fetch(self.count, before, Excerpt(item, _EXCERPT_ROWS, _EXCERPT_VALUES)))
        return item

    def _add_to_digests(self, item: object, before: RandomState) -> None:
        """A batch comes out the same again only from the same state of the generators that it draws from."""
        if self._after_last_fetch is not None:
            self._drawn_by_others |= before.differences(self._after_last_fetch)
        self._after_last_fetch = RandomState(self.device)
        drawn_by_loaders = before.differences(self._after_last_fetch)
        if self._drawn_by_others & drawn_by_loaders:
            if len(self._noted) == _NOTED_STATES:
                self.digests.is_open = False
                return
            self._noted[self.count] = before
            self._drawn_by_others.clear()
        self.digests.add(self.source.batch_in(item))

    def digest(self, number: int) -> int | None:
        """The digest of an excerpt of one of the latest batches. None if that batch could not be read."""
        for fetch in self._recent:
            if fetch.number == number and fetch.excerpt.is_whole:
                return fetch.excerpt.digest()
        return None

    def bookmark(self, step: int, progress: Progress) -> Bookmark:
        """Batches that are fetched and not done will be fetched again after a resume."""
        done = self.count
        if progress.done is not None:
            done = min(progress.done, self.count)
        prefix = self.digests.prefix(done)
        deciding = self._first | dict(self._restarts.values())
        if prefix.length == done:
            deciding |= self._noted
        recent = {fetch.number: fetch.before for fetch in self._recent}
        # A batch that was compared and then handed over was made before its latest fetch.
        before = recent | deciding
        numbers = {*deciding, done - 1, done} & before.keys()

        random = before[OPENING]
        at_end = self._at_start
        if done > 0:
            random = RandomState(self.device)
            if not self._has_trained_after_fetch(done + 1):
                # The next batch will be fetched again, and must draw the same numbers.
                random = recent.get(done + 1, random)
            at_end = seed_sources(self.loaders)
        has_run_out = self.is_exhausted or (self.source.looks_ahead and not progress.ahead)

        bookmark = Bookmark(
            step=step,
            layout=layout_of(self.loaders, self.device),
            done=done,
            is_exhausted=has_run_out and done == self.count,
            random=random.plain(),
            before_fetch={number: before[number].plain() for number in numbers},
            at_start=self._at_start,
            at_end=at_end,
            digest=self.digest(done),
            loader_states=None,
            looks_ahead=self.source.looks_ahead,
            notes=dict(progress.notes),
        )
        if self._takes_digests:
            bookmark = bookmark._replace(prefix=tuple(prefix))
        if self._needs_states(done):
            # A loader is asked only for a bookmark, because its state may be slow to take, or raise.
            states = [loader.state_dict() for loader in self.loaders if has_state(loader)]
            fetches = self.count + len(progress.ahead) + int(has_run_out)
            fetches -= max(map(batches_behind, self.loaders))
            bookmark = bookmark._replace(loader_states=(fetches, states), ahead=stored(progress.ahead))
        return bookmark

    def _has_trained_after_fetch(self, number: int) -> bool:
        """It is so under a trainer that reads ahead. An adapter that gives its `progress` hides that."""
        return self.source.progress is None and number <= self._count_when_trained

    def _needs_states(self, done: int) -> bool:
        if not self._is_stateful or done == 0:
            return False
        if done == self.count:
            return True
        # The states are past batches that are not done. They are kept only if they may be all there is.
        return self.source.progress is not None and not self.source.skip.goes_by_count
