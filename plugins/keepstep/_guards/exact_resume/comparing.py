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

    def __init__(self, saved: Bookmark, reading: Reading, start: Start) -> None:
        self.held: list[Any] = []
        self.holds_all = True
        self.is_cut_short = False  # whether it has stopped before the saved place, for lack of room
        self._saved = saved
        self._reading = reading
        self._start = start

    @cached_property
    def rereading(self) -> Rereading:
        return Rereading(self._saved, self._reading, self._start)

    def can_tell(self, is_indexed: bool) -> bool:
        """Whether equal batches would show that nobody has placed the loaders."""
        done = self._saved.done
        if self._saved.prefix is None:
            return is_indexed or self._saved.digest is not None
        known = Prefix(*self._saved.prefix)
        if known.length < done:
            return False
        # Data that repeats gives the same batches from the saved place as from its start.
        return is_indexed or not known.period or done % known.period != 0

    def opens_alike(self) -> bool:
        if self._saved.prefix is None:
            return True
        length = min(self._saved.done, OPENING)
        self._fetch_until(length)
        return self._reading.digests.prefix(length).opening == Prefix(*self._saved.prefix).opening

    def read_on(self, is_indexed: bool) -> None:
        """After `opens_alike`, up to the saved place."""
        # If the bookmark knows only its last batch, nothing has shown that a stream gives any one twice.
        must_hold = self._saved.prefix is None and not is_indexed
        self._fetch_until(self._saved.done, must_hold)

    def has_gone_on_alike(self) -> bool:
        """After `read_on`."""
        done = self._saved.done
        if self._saved.prefix is None:
            return has_arrived(self._saved, self._reading)
        return self._reading.digests.prefix(done).digest == Prefix(*self._saved.prefix).digest

    def may_be_placed(self) -> bool:
        """A loader that was placed at a second, equal pass has given the saved batches too."""
        saved = self._saved
        reading = self._reading
        if saved.is_exhausted or saved.looks_ahead:
            # What came next was known at the save, and `can_tell` has judged it if the bookmark has digests.
            return False
        if reading.has_drawn:
            # The first batch would come again with other random numbers, and so would not be known.
            return False
        restore_random(saved.random, reading.device)
        following = reading.peek(self.rereading.batches)
        if self.holds_all:
            self.held += following
        return reading.comes_round_after(saved.done, following)

    def _fetch_until(self, last: int, must_hold: bool = False) -> None:
        """With `must_hold`, it stops where it would have to let go of batches."""
        for batch in self.rereading.fetch_until(last):
            if not self.holds_all:
                continue
            # A loader may use its memory again, and each tensor from a worker holds a file open.
            self.held.append(with_leaves(batch, _copy_of))
            is_full = self._reading.digests.size > _HELD_BYTES or len(self.held) > _HELD_BATCHES
            if is_full and must_hold:
                self.is_cut_short = self._reading.count < last
                return
            if is_full and len(self.held) > OPENING:
                self.holds_all = False
                self.held.clear()
