"""Follows one epoch's pass over the loaders, and notes what it would take to come to the same place again.

A loader's order, its workers' seeds and its random transforms come from the global generators, which the
model draws from too. So their state is noted before the first fetch, and before the latest ones.
"""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.bookmark import ITER, Bookmark
from keepstep._step.excerpts import Excerpt
from keepstep._step.random_state import RandomState

_ROWS, _VALUES = 16, 16


class _Fetch(NamedTuple):
    number: int
    before: RandomState
    batch: Excerpt


class Reading:
    """Make it just before `iter`.

    `span` is how many batches the trainer fetches at once. With `looks_ahead`, it has always taken one more
    from the loaders than it has handed over.
    """

    def __init__(self, loaders: Sequence[Any], device: torch.device, span: int, looks_ahead: bool) -> None:
        self.loaders, self.device, self._span, self._looks_ahead = list(loaders), device, span, looks_ahead
        self._is_stateful = all(map(about.is_stateful, loaders))
        self._lengths = set(map(about.length, loaders))
        self._has_workers = any(getattr(each, "num_workers", 0) for each in loaders)
        self.begin()

    def begin(self) -> None:
        self.count, self.is_exhausted = 0, False
        self._first, self._at_start = {ITER: RandomState(self.device)}, about.surroundings(self.loaders)
        self._recent: deque[_Fetch] = deque(maxlen=self._span + 2)
        self._snapshot: tuple[int, list[Any]] | None = None

    def fetch(self, batches: Iterator[Any]) -> Any:
        # The state at a save will not do if it is ahead, or if the loader has run out and would start again.
        # With workers, one from a batch earlier lets a resume find out whether they give the same batches.
        if self._is_stateful and (self._looks_ahead or self.count in self._lengths or self._has_workers):
            self._snapshot = self.count + self._looks_ahead, self._loader_states()
        before = RandomState(self.device)
        self._first.setdefault(1, before)
        try:
            batch = next(batches)
        except StopIteration:
            self.is_exhausted = True
            raise
        self.count += 1
        self._recent.append(_Fetch(self.count, before, Excerpt(batch, _ROWS, _VALUES)))
        return batch

    def following(self, batches: Iterator[Any]) -> Iterator[Any]:
        return map(self.fetch, iter(lambda: batches, None))

    def _loader_states(self) -> list[Any]:
        return copy.deepcopy([loader.state_dict() for loader in self.loaders])

    def digest(self, number: int) -> int | None:
        return next(
            (each.batch.digest() for each in self._recent if each.number == number and each.batch.is_whole),
            None,
        )

    def bookmark(self, step: int, layout: list[Any], done: int, notes: dict[str, Any]) -> Bookmark:
        """Batches beyond `done` have been fetched, and will be again."""
        done = min(done, self.count)
        before = self._first | {each.number: each.before for each in self._recent}
        states = self._snapshot if self._snapshot and self._snapshot[0] <= done else None
        if self._is_stateful and not (states or self._looks_ahead) and 0 < done == self.count:
            states = done, self._loader_states()
        random = before[ITER] if not done else before.get(done + 1) or RandomState(self.device)
        return Bookmark(
            step,
            layout,
            done,
            self.is_exhausted and done == self.count,
            random.plain(),
            {number: before[number].plain() for number in {ITER, 1, done - 1, done} & before.keys()},
            self._at_start,
            about.surroundings(self.loaders) if done else self._at_start,
            self.digest(done),
            states,
            self._looks_ahead,
            notes,
        )
