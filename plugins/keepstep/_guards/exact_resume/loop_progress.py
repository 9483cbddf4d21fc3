"""Which of an epoch's batches a plain loop is done with.

That is certain only while each batch has had its backward pass before the next is fetched. Past that, the
calls cannot tell a batch that a filter has rejected from one that waits in a prefetcher.
"""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from keepstep._errors import ConfigurationError
from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.reading import Reading
from keepstep._report import warn

_DECLARING = "declare that with batches(loader, done_when_saved=True)"
MAY_HOLD_BATCHES = (
    "the loop had fetched batches that it may not have trained on, so keepstep skips none. If the loop saves "
    f"after its step, fetches nothing for later steps and has no skip of its own, {_DECLARING}"
)


class LoopProgress:
    """One for a whole run, since a prefetcher may carry its lead from one epoch into the next."""

    def __init__(self) -> None:
        self.has_trained = False  # whether `backward` has ever run, also before a resume
        self._thread = threading.get_ident()
        self._has_trained_behind = False  # whether `backward` has ever run in an epoch that was ahead
        self._reading: Reading | None = None  # the epoch's, unless the loop has declared that it is done
        self._is_ahead = False  # whether this epoch has had a fetch before the last batch's backward pass
        self._done = 0
        self._skipped = 0  # by a resume, until a batch is trained on

    def following(self, reading: Reading, batches: Iterator[Any], is_declared: bool) -> Iterator[Any]:
        """For each epoch, once a resume has left out its batches."""
        if is_declared:
            self._reading = None
            return batches
        self._reading = reading
        self._is_ahead = self._has_trained_behind
        self._done = reading.count
        self._skipped = reading.count
        return map(partial(self._fetch, reading), iter(lambda: batches, None))

    def done_of(self, reading: Reading) -> int | None:
        """How many batches are done. None if that is not certain."""
        if self._reading is None:
            return reading.count
        if self._is_ahead:
            if self.has_trained:
                return None
            # The loop runs backward passes of its own. If it calls `backward` later, that is refused.
            return reading.count
        if reading.is_exhausted:
            return reading.count
        if reading.count > self._done and all(map(about.is_stateful, reading.loaders)):
            # The loader's state is past the batch that waits for its backward pass.
            return None
        return self._done

    def _fetch(self, reading: Reading, batches: Iterator[Any]) -> Any:
        waiting = reading.count - self._done
        if threading.get_ident() != self._thread:
            self._is_ahead = True
        try:
            batch = next(batches)
        except StopIteration:
            # This is no error, since a loop may leave out the batches of an incomplete last step.
            if self.has_trained and 0 < waiting <= self._skipped:
                warn(self._second_skip(waiting))
            raise
        if waiting:
            self._is_ahead = True
        return batch

    def before_backward(self) -> None:
        if self._reading:
            self._check_the_skip(passed_over=self._reading.count - self._done - 1)
            self._done = self._reading.count
            self._has_trained_behind = self._is_ahead
        self._skipped = 0
        self.has_trained = True

    def _check_the_skip(self, passed_over: int) -> None:
        if self._skipped and not self.has_trained:
            raise ConfigurationError(
                f"batches() has left out {self._skipped} batches, but the state was saved before any call of "
                "backward. If nothing was trained by then, leave out load_state_dict. If the loop was done "
                f"with those batches, {_DECLARING}."
            )
        if not passed_over or passed_over != self._skipped:
            return
        if passed_over > 1:
            raise ConfigurationError(self._second_skip(passed_over))
        # One batch may be the first that a filter rejects.
        warn(self._second_skip(passed_over))

    def _second_skip(self, passed_over: int) -> str:
        return (
            f"The loop has passed over {passed_over} of the resumed epoch's batches without a call of "
            f"backward, although batches() had already left out the {self._skipped} that were done. If the "
            "loop skips those itself, remove that skip, or iterate over the loader without batches(). If it "
            f"has rejected them, {_DECLARING}."
        )
