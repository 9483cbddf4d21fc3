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
        self._fetched_at_backward = skipped
        self._first_intake: int | None = None  # how many batches were fetched before the first backward
        self._later_intakes: set[int] = set()  # and between any two later ones
        self._is_fetched_in_a_thread = False
        # The batches that a resume has left out, until a batch is trained on.
        self._skipped = 0
        if self.trains_on_each:
            self._skipped = skipped

    def following(self, batches: Iterator[Any], skipped: int) -> Iterator[Any]:
        self._begin(skipped)
        return map(self._fetch, iter(lambda: batches, None))

    def place(self) -> tuple[int, bool]:
        """How many batches are done, and whether the next was fetched before the last was trained on."""
        done = self._done
        if self._first_intake and self._later_intakes and not self._is_fetched_in_a_thread:
            if self._later_intakes - {0} == {1}:
                # The loop's lead is steady, however many backward passes each batch gets.
                done = self._fetched_at_backward - (self._first_intake - 1)
            elif 0 not in self._later_intakes:
                # A loop that joins several batches for each backward pass does not keep those in hand.
                in_hand = max(0, self._first_intake - min(self._later_intakes))
                done = max(done, self._fetched_at_backward - in_hand)
        return done, done < self._fetched_at_backward

    def before_backward(self) -> None:
        intake = self._fetched - self._fetched_at_backward
        self._fetched_at_backward = self._fetched
        # One batch alone may be the first that a filter has ever rejected.
        if intake - 1 == self._skipped > 1:
            raise ConfigurationError(self._second_skip(intake - 1))
        self._skipped = 0
        if self._first_intake is None:
            self._first_intake = max(1, intake)
        else:
            self._later_intakes.add(intake)
        self._done = min(self._done + 1, self._fetched)
        if not self._is_fetched_in_a_thread:
            # A loop keeps no more in hand later than at first. It has rejected the further batches.
            self._done = max(self._done, self._fetched - self._first_intake + 1)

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
