"""Loads the batches that a bookmark counts as done, and tells whether they are those that were trained on."""

from functools import cached_property
from typing import Any

from torch import Tensor

from keepstep._guards.exact_resume.bookmark import Bookmark
from keepstep._guards.exact_resume.catching_up import Rereading, Start, has_arrived, restore_random
from keepstep._guards.exact_resume.digests import OPENING, Prefix
from keepstep._guards.exact_resume.reading import Reading
from keepstep._step.batch_objects import TakenApart, is_huge
from keepstep._step.batches import is_numpy, with_leaves

# The batches wait in memory until it is known whether they are dropped, as far as these limits allow.
_HELD_BYTES = 2**26
_HELD_BATCHES = 4096


def _copy_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if is_numpy(value):
        return value.copy()
    parts = TakenApart(value, lambda array: None if is_huge(array) else _copy_of(array))
    if not parts.holds_arrays:
        return value
    parts.release()
    return parts.put_together(lambda copy: copy)


class Comparison:
    """One rank's. The loaders are opened at the first fetch."""

    def __init__(self, saved: Bookmark, reading: Reading, start: Start, is_indexed: bool) -> None:
        """Loaders that are read by index start over whenever they are opened, so nobody can place them."""
        self.held: list[Any] = []
        self.holds_all = True
        self.has_left_out_passes = False  # whether it has stopped at the saved place within the first pass
        self.is_indexed = is_indexed
        self._saved = saved
        self._reading = reading
        self._start = start
        self._known = None if saved.prefix is None else Prefix(*saved.prefix)
        # A stream that repeats gives the same batches from the start of any pass. It may have been placed at
        # one, so no whole pass is dropped. If it has no end, the batches that follow are the same anyway.
        self._in_latest_pass = saved.done
        if self._known and self._known.period and not is_indexed:
            self._in_latest_pass %= self._known.period

    @cached_property
    def rereading(self) -> Rereading:
        return Rereading(self._saved, self._reading, self._start)

    def anew(self) -> "Comparison":
        return Comparison(self._saved, self._reading, self._start, self.is_indexed)

    def can_tell(self) -> bool:
        """Whether equal batches would show that they are the ones that were trained on."""
        if self._known is None:
            return self.is_indexed or self._saved.digest is not None
        return self._known.length >= self._saved.done

    def opens_alike(self) -> bool:
        if self._known is None:
            return True
        # At the start of a pass they are handed back, but their order is drawn as it was.
        length = min(self._in_latest_pass or self._saved.done, OPENING)
        self._fetch_until(length)
        found = self._reading.digests.prefix(length)
        if length == 1:
            return found.first == self._known.first
        return found.opening == self._known.opening

    def read_on(self) -> bool:
        """After `opens_alike`, up to the saved place. False if it has stopped before, for lack of room."""
        done = self._saved.done
        if self._known is None:
            # The bookmark knows only its last batch, so nothing has shown that a stream gives any one twice.
            return self._fetch_until(done, must_hold=not self.is_indexed)
        if not self._in_latest_pass:
            self.has_left_out_passes = True
        elif self._in_latest_pass < done:
            self._fetch_until(self._in_latest_pass)
            # If they differ, the first batch has come again by chance.
            found = self._reading.digests.prefix(self._in_latest_pass)
            self.has_left_out_passes = found.digest == self._known.latest_pass
        return self.has_left_out_passes or self._fetch_until(done)

    def has_gone_on_alike(self) -> bool:
        """After `read_on`."""
        if self._known is None:
            return has_arrived(self._saved, self._reading)
        if self.has_left_out_passes:
            return True
        return self._reading.digests.prefix(self._saved.done).digest == self._known.digest

    def is_at_start_of_pass(self) -> bool:
        """After `has_gone_on_alike`, whether the stream's first batch comes again just at the saved place."""
        saved = self._saved
        reading = self._reading
        if self.has_left_out_passes:
            return not self._in_latest_pass
        if self.is_indexed:
            return False
        if saved.is_exhausted or saved.looks_ahead:
            # What came next was known at the save, and would have given the bookmark its period.
            return False
        if reading.has_drawn:
            # The first batch would come again with other random numbers, and so would not be known.
            return False
        restore_random(saved.random, reading.device)
        following = reading.peek(self.rereading.batches)
        if self.holds_all:
            self.held += following
        return reading.comes_round_after(saved.done, following)

    def _fetch_until(self, last: int, must_hold: bool = False) -> bool:
        """With `must_hold`, it stops where it would have to let go of batches, and returns False."""
        for batch in self.rereading.fetch_until(last):
            if not self.holds_all:
                continue
            # A loader may use its memory again, and each tensor from a worker holds a file open.
            self.held.append(with_leaves(batch, _copy_of))
            is_full = self._reading.digests.size > _HELD_BYTES or len(self.held) > _HELD_BATCHES
            if is_full and must_hold:
                return self._reading.count == last
            if is_full and len(self.held) > OPENING:
                self.holds_all = False
                self.held.clear()
        return True
