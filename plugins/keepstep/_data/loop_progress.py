"""Which of an epoch's batches a plain loop is done with.

That is certain only while each batch has had its backward pass before the next is fetched. Past that, the
calls cannot tell a batch that a filter has rejected from one that waits in a prefetcher.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat

from keepstep._data.loaders import are_stateful
from keepstep._data.recorder import Recorder


@dataclass
class LoopBatches:
    """Only the loop's iterator holds this, so that a loader's workers end when the loop lets go of that."""

    iterator: Iterator[object]
    # After a skip, it gives the batches with which to go on if the loop turns out to skip by itself.
    undo_skip: Callable[[], Iterator[object]] | None = None


class LoopProgress:
    """Make it for each epoch, once a resume has left out its batches."""

    def __init__(self, recorder: Recorder, previous: "LoopProgress | None") -> None:
        self._recorder = recorder
        self._thread = threading.get_ident()
        self._done = recorder.count
        self._has_trained = False
        # A prefetcher may carry its lead from one epoch into the next. A validation pass carries none.
        self._has_trained_while_ahead: bool = previous is not None and previous._has_trained_while_ahead
        self._is_ahead = self._has_trained_while_ahead

    def following(self, batches: LoopBatches) -> Iterator[object]:
        return map(self._fetch, repeat(batches))

    def _fetch(self, batches: LoopBatches) -> object:
        is_waiting = self._is_waiting()
        if threading.get_ident() != self._thread:
            self._is_ahead = True
        if is_waiting and batches.undo_skip is not None and not self._has_trained:
            batches.iterator = batches.undo_skip()
            batches.undo_skip = None
        batch = next(batches.iterator)
        # A fetch that finds the end does not count, since a loop may leave out an incomplete last batch.
        if is_waiting:
            self._is_ahead = True
        return batch

    def _is_waiting(self) -> bool:
        """Whether the last batch that was fetched has had no backward pass."""
        return self._recorder.count > self._done

    def before_backward(self) -> None:
        self._done = self._recorder.count
        self._has_trained_while_ahead = self._is_ahead
        self._has_trained = True

    def done(self) -> int | None:
        """How many batches are done. None if that is not certain."""
        if self._is_ahead:
            return None
        if self._recorder.is_exhausted:
            return self._recorder.count
        if self._is_waiting() and are_stateful(self._recorder.loaders):
            # The loader's state is past the batch that waits for its backward pass.
            return None
        return self._done
