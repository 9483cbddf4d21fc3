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
    "the loop had fetched batches that it may not have trained on. No batch is skipped. If it is done with "
    f"all that it has fetched whenever it saves, as a loop that filters or joins them is, {_DECLARING}"
)


class LoopProgress:
    """One for a whole run, since a prefetcher may carry its lead from one epoch into the next."""

    def __init__(self) -> None:
        self.has_trained = False  # whether `backward` has ever run, also before a resume
        self._thread = threading.get_ident()
        self._trains_on_each = True
        self._reading: Reading | None = None  # None if the loop has declared that it holds no batch
        self._done = 0
        self._skipped = 0  # by a resume, until a batch is trained on

    def following(self, reading: Reading, batches: Iterator[Any], is_declared: bool) -> Iterator[Any]:
        """For each epoch, once a resume has left out its batches."""
        if is_declared:
            self._reading = None
            return batches
        self._reading = reading
        self._done = reading.count
        self._skipped = reading.count
        return map(partial(self._fetch, reading), iter(lambda: batches, None))

    def done_of(self, reading: Reading) -> int | None:
        """How many batches are done. None if that is not certain."""
        if reading is not self._reading or reading.is_exhausted:
            return reading.count
        if self._trains_on_each:
            if reading.count > self._done and all(map(about.is_stateful, reading.loaders)):
                # The loader's state is past the batch that waits for its backward pass.
                return None
            return self._done
        # A loop that never calls `backward` has its own. `before_backward` refuses one that calls it later.
        if not self.has_trained:
            return reading.count
        return None

    def _fetch(self, reading: Reading, batches: Iterator[Any]) -> Any:
        waiting = reading.count - self._done
        if threading.get_ident() != self._thread:
            self._trains_on_each = False
        try:
            batch = next(batches)
        except StopIteration:
            if self.has_trained and 0 < waiting <= self._skipped:
                self._refuse_second_skip(waiting)
            raise
        if waiting:
            self._trains_on_each = False
        return batch

    def before_backward(self) -> None:
        if self._reading:
            self._check_the_skip(passed_over=self._reading.count - self._done - 1)
            self._done = self._reading.count
        self._skipped = 0
        self.has_trained = True

    def _check_the_skip(self, passed_over: int) -> None:
        if not self._skipped:
            return
        if not self.has_trained:
            raise ConfigurationError(
                f"batches() has left out {self._skipped} batches, but the state was saved before any call of "
                "backward. If nothing was trained by then, leave out load_state_dict. If the loop was done "
                f"with those batches, {_DECLARING}."
            )
        if passed_over == self._skipped:
            self._refuse_second_skip(passed_over)

    def _refuse_second_skip(self, passed_over: int) -> None:
        message = (
            f"The loop has passed over {passed_over} of the resumed epoch's batches without a call of "
            f"backward, although batches() had already left out the {self._skipped} that were done. If the "
            "loop skips those itself, remove that skip, or iterate over the loader without batches(). If it "
            f"has rejected them, {_DECLARING}."
        )
        # One batch may be the first that a filter rejects, such as the short one at the end of an epoch.
        if passed_over == 1:
            warn(message)
        else:
            raise ConfigurationError(message)
