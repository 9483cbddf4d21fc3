"""Loads the batches that a bookmark counts as done, and tells whether they are those that were trained on."""

from torch import Tensor

from keepstep._containers.arrays import Array, is_huge, is_numpy
from keepstep._containers.batch_objects import TakenApart
from keepstep._containers.batches import with_leaves
from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import Refetcher, has_arrived
from keepstep._data.digests import FIRST_BATCHES, Prefix
from keepstep._data.recorder import Recorder

# The batches wait in memory until it is known whether they are dropped, as far as these limits allow.
_HELD_BYTES = 2**26
_HELD_BATCHES = 4096


def _copy_of(value: object) -> object:
    """A copy of a leaf of a batch that shares no array with it."""
    if isinstance(value, Tensor):
        return value.clone()
    if is_numpy(value) and hasattr(value, "copy"):
        return value.copy()
    parts = TakenApart(value, _copy_unless_huge)
    if not parts.holds_arrays:
        return value
    parts.release()
    return parts.put_together(lambda copy: copy)


def _copy_unless_huge(array: Array) -> object:
    if is_huge(array):
        return None
    return _copy_of(array)


def _prefix_of(saved: Bookmark) -> Prefix | None:
    if saved.prefix is None:
        return None
    return Prefix(*saved.prefix[: len(Prefix._fields)])


def can_compare(saved: Bookmark) -> bool:
    """False if the digests have ended before the saved place."""
    prefix = _prefix_of(saved)
    return prefix is None or prefix.length >= saved.done


class Comparison:
    """Opens this rank's loaders and reads them. A bookmark without digests knows only its last batch."""

    def __init__(self, saved: Bookmark, recorder: Recorder) -> None:
        self.held: list[object] = []
        self.holds_all = True
        self.refetcher = Refetcher(saved, recorder, recorder.source.open_loaders)
        self._saved = saved
        self._saved_prefix = _prefix_of(saved)
        self._recorder = recorder

    def opens_alike(self) -> bool:
        """Compares the first batches, so that other data is noticed without a long wait."""
        if self._saved_prefix is None:
            return True
        found = self._read_until(min(self._saved.done, FIRST_BATCHES))
        return found.first_digest == self._saved_prefix.first_digest

    def goes_on_alike(self) -> bool:
        """Compares the batches from where `opens_alike` has stopped up to the saved place."""
        found = self._read_until(self._saved.done)
        if self._saved_prefix is None:
            return has_arrived(self._saved, self._recorder)
        return found.digest == self._saved_prefix.digest

    def _read_until(self, last: int) -> Prefix:
        digests = self._recorder.digests
        for batch in self.refetcher.fetch_until(last):
            if not self.holds_all:
                continue
            # A loader may use its memory again, and each tensor from a worker holds a file open.
            self.held.append(with_leaves(batch, _copy_of))
            is_full = digests.size > _HELD_BYTES or len(self.held) > _HELD_BATCHES
            if is_full and len(self.held) > FIRST_BATCHES:
                self.holds_all = False
                self.held.clear()
        return digests.prefix(last)
