"""Follows one epoch's pass over the loaders, and notes what it would take to come to the same place again.

A loader's order, its workers' seeds and its random transforms come from the global generators, which the
model draws from too. So their state is noted before the first fetch, and before the latest ones. Batches that
are to be compared on a resume also need it wherever something else has drawn in between.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from keepstep._data import loaders as about
from keepstep._data.aside import Aside
from keepstep._data.bookmark import ITER, Bookmark
from keepstep._data.digests import EpochDigest, excerpt_of
from keepstep._data.excerpts import Excerpt
from keepstep._data.stored_batches import stored
from keepstep._step.state.rng.global_state import RandomState

# A bookmark holds so many random states for its digest. Past them, the digest ends.
_NOTED_STATES = 1024


class Fetching(NamedTuple):
    """How a trainer takes batches from its loaders."""

    span: int = 1  # how many it fetches at once
    looks_ahead: bool = False  # whether it has always taken one more than it has handed over
    is_numbered: bool = False  # whether each item is a tuple of the batch and its indices
    skips_on_resume: bool = False  # whether it drops a resumed epoch's first batches without keepstep too
    loads_states: bool = False  # whether it gives stateful loaders their states without keepstep too


class _Fetch(NamedTuple):
    number: int
    before: RandomState
    batch: Excerpt


class Reading:
    """Make it just before `iter`. Data that `is_declared` to be the same on a resume needs no digests."""

    def __init__(
        self, loaders: Sequence[Any], device: torch.device, fetching: Fetching, is_declared: bool
    ) -> None:
        self.loaders = list(loaders)
        self.device = device
        self._fetching = fetching
        self._aside: Aside | None = None
        self._is_stateful = all(map(about.is_stateful, loaders))
        self._lengths = set(filter(None, map(about.length, loaders)))
        is_placed_by_state = fetching.loads_states and any(map(about.has_state, loaders))
        is_placed_by_count = fetching.skips_on_resume or is_declared or is_placed_by_state
        self._takes_digests = not is_placed_by_count and not any(map(about.why_placeable, loaders))
        self.begin()

    def begin(self) -> None:
        self._first = {ITER: RandomState(self.device)}
        self._at_start = about.surroundings(self.loaders)
        # By fetch, the states that do not follow from the loaders' own draws before it.
        self._noted: dict[int, RandomState] = {}
        self._after: RandomState | None = None  # the latest fetch
        self._drawn_by_others: set[str] = set()  # the generators, since the last state was noted
        self.rewind()

    def has_drawn(self) -> bool:
        """Whether anything has drawn from a global generator since `begin`."""
        return bool(RandomState(self.device).differences(self._first[ITER]))

    def rewind(self) -> None:
        """The batches that have been fetched so far will come once more."""
        self.count = 0
        self.is_exhausted = False
        # By a loader's length, the latest fetch at which it began anew, as the shorter of two does.
        self._restarts: dict[int, tuple[int, RandomState]] = {}
        self.digests = EpochDigest(self._takes_digests, lag=self._fetching.span + 2)
        self._recent: deque[_Fetch] = deque(maxlen=self._fetching.span + 2)

    def open_aside(self, start: Callable[[], Iterator[Any]], aside: Aside) -> Iterator[Any]:
        """An order is drawn by the first fetch at the latest. A trainer that looks ahead makes it at once."""
        if not self._fetching.looks_ahead:
            self._aside = aside
        with aside.drawing():
            self.begin()
            return start()

    def fetch(self, batches: Iterator[Any]) -> Any:
        if self._aside and self._aside.is_needed():
            with self._aside.drawing():
                return self._fetch(batches)
        return self._fetch(batches)

    def _fetch(self, batches: Iterator[Any]) -> Any:
        before = RandomState(self.device)
        # After a skip, it is the first fetch that draws the order, whatever its number.
        self._first.setdefault(1, before)
        try:
            batch = next(batches)
        except StopIteration:
            self.is_exhausted = True
            raise
        given = self.count + self._fetching.looks_ahead
        self.count += 1
        for length in self._lengths:
            if given and given % length == 0:
                self._restarts[length] = self.count, before
        if self.digests.is_open:
            self._add_to_digests(batch, before)
        self._recent.append(_Fetch(self.count, before, excerpt_of(batch)))
        return batch

    def _data_of(self, batch: Any) -> Any:
        if self._fetching.is_numbered:
            return batch[0]
        return batch

    def _add_to_digests(self, batch: Any, before: RandomState) -> None:
        if self._after:
            self._drawn_by_others |= before.differences(self._after)
        self._after = RandomState(self.device)
        drawn = before.differences(self._after)
        if self._drawn_by_others & drawn:
            if len(self._noted) == _NOTED_STATES:
                self.digests.is_open = False
                return
            self._noted[self.count] = before
            self._drawn_by_others.clear()
        self.digests.add(self._data_of(batch))

    def following(self, batches: Iterator[Any]) -> Iterator[Any]:
        return map(self.fetch, iter(lambda: batches, None))

    def digest(self, number: int) -> int | None:
        """Of an excerpt of one of the latest batches."""
        for each in self._recent:
            if each.number == number and each.batch.is_whole:
                return each.batch.digest()
        return None

    def bookmark(
        self, step: int, layout: list[Any], done: int, ahead: Sequence[Any], notes: dict[str, Any]
    ) -> Bookmark:
        """Batches beyond `done` have been fetched, and will be again. So will those in `ahead`."""
        done = min(done, self.count)
        drawing = self._first | dict(self._restarts.values())
        prefix = self.digests.prefix(done)
        if prefix.length == done:
            drawing |= self._noted
        recent = {each.number: each.before for each in self._recent}
        # A batch that was held and handed over was made before its latest fetch.
        before = recent | drawing
        if done:
            random = recent.get(done + 1) or RandomState(self.device)
            at_end = about.surroundings(self.loaders)
        else:
            random = before[ITER]
            at_end = self._at_start
        has_run_out = self.is_exhausted or (self._fetching.looks_ahead and not ahead)
        states = self._loader_states(done, len(ahead) + has_run_out)
        numbers = {*drawing, done - 1, done} & before.keys()
        return Bookmark(
            step=step,
            layout=layout,
            done=done,
            is_exhausted=has_run_out and done == self.count,
            random=random.plain(),
            before_fetch={number: before[number].plain() for number in numbers},
            at_start=self._at_start,
            at_end=at_end,
            digest=self.digest(done),
            loader_states=states,
            looks_ahead=self._fetching.looks_ahead,
            notes=notes,
            prefix=tuple(prefix) if self._takes_digests else None,
            ahead=stored(ahead) if states else (),
        )

    def _loader_states(self, done: int, further_fetches: int) -> tuple[int, list[Any]] | None:
        """A loader is asked only for a bookmark, because its state may be slow to take, or raise."""
        if not (self._is_stateful and done):
            return None
        if done < self.count and self._fetching.skips_on_resume:
            # The states are past batches that are not done, and the trainer's own skip loses none.
            return None
        return self.count + further_fetches, [loader.state_dict() for loader in self.loaders]
