"""Numbers that depend on all of a batch, by which a resumed run knows the batch again."""

import pickle
import zlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace

import torch
from torch import Tensor

from keepstep._distributed import LateValues
from keepstep._report import fingerprint
from keepstep._step.excerpts import Excerpt
from keepstep._tensors import as_integers, dense_values, is_plain

_ROWS = 16
_VALUES = 16
_CHUNK = 2**20  # elements. The sums widen their input, in a copy.


def excerpt_of(batch: object) -> Excerpt:
    """Cheap enough for every batch."""
    return Excerpt(batch, _ROWS, _VALUES)


def _sums_of(values: Tensor) -> Tensor:
    """Each chunk's plain sum, and two that weight a value by its place, so that labels seldom collide."""
    sums = []
    for chunk in as_integers(values).split(_CHUNK):
        running = chunk.cumsum(0, dtype=torch.int64)
        sums += [running[-1].clone(), running.sum(), running.cumsum_(0).sum()]
    return torch.stack(sums)


class _Walker(pickle.Pickler):
    """Pickle reaches the contents of objects of any class. Its bytes are hashed, and never loaded."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        super().__init__(SimpleNamespace(write=write), protocol=4)
        # With a memo, the bytes would depend on which equal objects are the same object.
        self.fast = True
        self.sums: list[LateValues] = []

    def persistent_id(self, value: object) -> object:
        # Only its items count. The encodings in a BatchEncoding pickle in another order each time.
        if isinstance(value, Mapping) and type(value) is not dict:
            return dict(value)
        if not isinstance(value, Tensor):
            return None
        values = dense_values(value.detach()).as_subclass(Tensor)
        if is_plain(values) and values.numel():
            self.sums.append(LateValues(_sums_of(values)))
        return str(value.dtype), tuple(values.shape)


class Digest:
    """Taking it does not sync the device."""

    def __init__(self, batch: object) -> None:
        self._crc = 0
        self._sums: list[LateValues] | None = None
        walker = _Walker(self._add)
        try:
            walker.dump(batch)
        except Exception:
            # Such a batch must not fail a healthy run. It only cannot be known again.
            return
        self._sums = walker.sums

    def _add(self, pickled: bytes) -> None:
        self._crc = zlib.crc32(pickled, self._crc)

    def read(self) -> list[int] | None:
        """One number for all but the tensors, and one for each of them. None if it cannot be pickled."""
        if self._sums is None:
            return None
        return [self._crc, *(fingerprint(each.read()) for each in self._sums)]
