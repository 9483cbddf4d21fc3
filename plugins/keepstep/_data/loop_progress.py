"""Which of an epoch's batches a plain loop is done with.

That is certain only while each batch has had its backward pass before the next is fetched. Past that, the
calls cannot tell a batch that a filter has rejected from one that waits in a prefetcher.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from keepstep._data import loaders as about
from keepstep._data.reading import Reading


@dataclass
class Source:
    """Only the loop's iterator holds it, so that a loader's workers end when the loop lets go of that."""

    batches: Iterator[Any]
    # After a skip, it gives the batches with which to go on if the loop turns out to skip by itself.
    undo_skip: Callable[[], Iterator[Any]] | None = None


class LoopProgress:
    """Make it for each epoch, once a resume has left out its batches."""

    def __init__(self, reading: Reading, previous: "LoopProgress | None") -> None:
        self._reading = reading
        self._has_trained = False
        self._thread = threading.get_ident()
        self._done = reading.count
        # A prefetcher may carry its lead from one epoch into the next. A validation pass carries none.
        self._has_trained_behind: bool = previous is not None and previous._has_trained_behind
        self._is_ahead = self._has_trained_behind

    def following(self, source: Source) -> Iterator[Any]:
        return map(self._fetch, repeat(source))

    def _fetch(self, source: Source) -> Any:
        is_waiting = self._is_waiting()
        if threading.get_ident() != self._thread:
            self._is_ahead = True
        if is_waiting and source.undo_skip and not self._has_trained:
            source.batches = source.undo_skip()
            source.undo_skip = None
        batch = next(source.batches)
        # A fetch that finds the end does not count, since a loop may leave out an incomplete last batch.
        if is_waiting:
            self._is_ahead = True
        return batch

    def _is_waiting(self) -> bool:
        """Whether the last batch that was fetched has had no backward pass."""
        return self._reading.count > self._done

    def before_backward(self) -> None:
        self._done = self._reading.count
        self._has_trained_behind = self._is_ahead
        self._has_trained = True

    def done(self) -> int | None:
        """How many batches are done. None if that is not certain."""
        reading = self._reading
        if self._is_ahead:
            return None
        if reading.is_exhausted:
            return reading.count
        if self._is_waiting() and all(map(about.is_stateful, reading.loaders)):
            # The loader's state is past the batch that waits for its backward pass.
            return None
        return self._done
