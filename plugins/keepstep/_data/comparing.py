"""Loads the batches that a bookmark counts as done, and tells whether they are those that were trained on."""

from typing import Any

from torch import Tensor

from keepstep._containers.arrays import is_huge, is_numpy
from keepstep._containers.batch_objects import TakenApart
from keepstep._containers.batches import with_leaves
from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import Rereading, Start, has_arrived
from keepstep._data.digests import OPENING, Prefix
from keepstep._data.reading import Reading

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


def _prefix_of(saved: Bookmark) -> Prefix | None:
    if saved.prefix is None:
        return None
    return Prefix(*saved.prefix[: len(Prefix._fields)])


class Comparison:
    """One rank's. It opens the loaders. A bookmark without digests knows only the last batch that is done."""

    def __init__(self, saved: Bookmark, reading: Reading, start: Start) -> None:
        self.held: list[Any] = []
        self.holds_all = True
        self.rereading = Rereading(saved, reading, start)
        self._saved = saved
        self._known = _prefix_of(saved)
        self._reading = reading

    def opens_alike(self) -> bool:
        if self._known is None:
            return True
        found = self._read_until(min(self._saved.done, OPENING))
        return found.opening == self._known.opening

    def goes_on_alike(self) -> bool:
        """After `opens_alike`, up to the saved place."""
        found = self._read_until(self._saved.done)
        if self._known is None:
            return has_arrived(self._saved, self._reading)
        return found.digest == self._known.digest

    def _read_until(self, last: int) -> Prefix:
        digests = self._reading.digests
        for batch in self.rereading.fetch_until(last):
            if not self.holds_all:
                continue
            # A loader may use its memory again, and each tensor from a worker holds a file open.
            self.held.append(with_leaves(batch, _copy_of))
            is_full = digests.size > _HELD_BYTES or len(self.held) > _HELD_BATCHES
            if is_full and len(self.held) > OPENING:
                self.holds_all = False
                self.held.clear()
        return digests.prefix(last)


def can_compare(saved: Bookmark) -> bool:
    """False if the digests have ended before the saved place."""
    known = _prefix_of(saved)
    return known is None or known.length >= saved.done
