"""Follows which of a plain loop's batches are done, by the order of its fetches and backward passes."""

import threading
from collections.abc import Iterator
from typing import Any

from keepstep._errors import ConfigurationError
from keepstep._report import warn


class LoopProgress:
    """A batch that the loop may still train on does not count as done, so a resume gives it again."""

    def __init__(self) -> None:
        self.trains_on_each = True  # whether each batch so far was trained on before the next was fetched
        self._thread = threading.get_ident()
        self._begin(0)

    def _begin(self, skipped: int) -> None:
        self._fetched = skipped
        self._done = skipped
        self._lead: int | None = None  # how many batches the loop keeps in hand, known at its first backward
        self._is_fetched_in_a_thread = False
        self._has_trained_behind = False
        # The batches that a resume has left out, until a batch is trained on.
        self._skipped = 0
        if self.trains_on_each:
            self._skipped = skipped

    def following(self, batches: Iterator[Any], skipped: int) -> Iterator[Any]:
        self._begin(skipped)
        return map(self._fetch, iter(lambda: batches, None))

    def place(self) -> tuple[int, bool]:
        """How many batches are done, and whether the next was fetched before the last was trained on."""
        return self._done, self._has_trained_behind

    def before_backward(self) -> None:
        earlier = max(0, self._fetched - self._done - 1)
        # One batch alone may be the first that a filter has ever rejected.
        if earlier == self._skipped > 1:
            raise ConfigurationError(self._second_skip(earlier))
        self._skipped = 0
        if self._lead is None:
            self._lead = earlier
        self._done = min(self._done + 1, self._fetched)
        if not self._is_fetched_in_a_thread:
            # A loop does not widen its lead later. It has rejected the further batches.
            self._done = max(self._done, self._fetched - self._lead)
        self._has_trained_behind = self._done < self._fetched

    def _fetch(self, batches: Iterator[Any]) -> Any:
        self._is_fetched_in_a_thread |= threading.get_ident() != self._thread
        waiting = self._fetched - self._done
        if waiting:
            self.trains_on_each = False
        try:
            batch = next(batches)
        except StopIteration:
            # A loop may well leave out an epoch's last batches, such as those of an incomplete step.
            if 0 < waiting <= self._skipped:
                warn(self._second_skip(waiting))
            raise
        self._fetched += 1
        return batch

    def _second_skip(self, passed_over: int) -> str:
        return (
            f"The loop has passed over {passed_over} of the resumed epoch's batches without a call of "
            f"backward, although batches() had already left out the {self._skipped} that were done. If the "
            "loop skips those itself, remove that skip, or iterate over the loader without batches()."
        )
