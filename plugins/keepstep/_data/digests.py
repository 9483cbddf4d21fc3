"""Numbers that depend on all of an epoch's batches, by which a resumed run knows them again."""

import ctypes
import math
import pickle
import zlib
from array import array
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from keepstep._data.excerpts import Excerpt
from keepstep._distributed import LateValues
from keepstep._report import fingerprint
from keepstep._tensors import dense_values, folded, is_plain

# So many of an epoch's first batches have a digest of their own. One alone may be a header in any data.
OPENING = 2

_ROWS = 16
_VALUES = 16
_SMALL_BYTES = 2**18


def excerpt_of(batch: object) -> Excerpt:
    return Excerpt(batch, _ROWS, _VALUES)


class _Walker(pickle.Pickler):
    """Pickle reaches the contents of objects of any class. Its bytes are hashed, and never loaded."""

    def __init__(self, digest: "Digest") -> None:
        super().__init__(SimpleNamespace(write=digest.add_bytes), protocol=5)
        # With a memo, the bytes would depend on which equal objects are the same object.
        self.fast = True
        self._digest = digest

    def reducer_override(self, value: object) -> Any:
        # Only its items count. The encodings in a BatchEncoding pickle in another order each time.
        if isinstance(value, Mapping):
            return dict, (dict(value),)
        # A tokenizer, a processor or a model is no data, and would take long to pickle for each batch.
        if hasattr(type(value), "save_pretrained"):
            return str, (type(value).__name__,)
        if isinstance(value, Dataset):
            raise pickle.PicklingError("A whole data set would take too long to read for each batch.")
        if not isinstance(value, Tensor):
            return NotImplemented
        values = value
        if not is_plain(values):
            values = dense_values(value.detach()).as_subclass(Tensor)
        if is_plain(values):
            self._digest.add_tensor(values)
        return tuple, ((str(value.dtype), *values.shape),)


class Digest:
    """Of one batch. Taking it does not sync the device, and raises if the batch cannot be pickled."""

    def __init__(self, batch: object) -> None:
        self.size = 0  # of the batch, in bytes
        self._crc = 0
        self._tensors_crc = 0  # of those on the host
        self._tensors: list[LateValues] = []
        _Walker(self).dump(batch)

    def add_bytes(self, pickled: bytes | pickle.PickleBuffer) -> None:
        raw = pickle.PickleBuffer(pickled).raw()
        self.size += len(raw)
        self._crc = zlib.crc32(raw, self._crc)

    def add_tensor(self, values: Tensor) -> None:
        self.size += values.nbytes
        if not values.is_cpu:
            self._tensors.append(LateValues(folded(values)))
            return
        if values.nbytes > _SMALL_BYTES:
            values = folded(values)
        values = values.contiguous()
        # Torch has no quick way to a tensor's bytes but through NumPy, which need not be installed.
        self._tensors_crc = zlib.crc32(ctypes.string_at(values.data_ptr(), values.nbytes), self._tensors_crc)

    def read(self) -> int:
        return fingerprint(
            [self._crc, self._tensors_crc, *(zlib.crc32(array("i", each.read())) for each in self._tensors)]
        )


def are_alike(one: object, other: object) -> bool:
    """False also if they cannot be pickled."""
    try:
        return Digest(one).read() == Digest(other).read()
    except Exception:
        return False


class Prefix(NamedTuple):
    """What is known of an epoch's first batches."""

    length: int = 0
    digest: int = 0  # of them all
    opening: int = 0  # the digest of the first `OPENING` of them

    def plus(self, batch: int) -> "Prefix":
        digest = fingerprint((self.digest, batch))
        if self.length < OPENING:
            return Prefix(self.length + 1, digest, digest)
        return Prefix(self.length + 1, digest, self.opening)


class EpochDigest:
    """Covers an epoch's batches from its start, until it is closed or meets one that cannot be pickled."""

    def __init__(self, is_open: bool, lag: int) -> None:
        """The latest `lag` batches are not read until they are asked for, so a device is not waited for."""
        self.is_open = is_open
        self._lag = lag
        self._read = Prefix()
        self._unread: deque[Digest] = deque()
        self._size = 0

    @property
    def size(self) -> float:
        """Of all the batches so far, in bytes. It is infinite if it is not known."""
        return self._size if self.is_open else math.inf

    def add(self, batch: object) -> None:
        try:
            self._unread.append(Digest(batch))
        except Exception:
            # Such a batch must not fail a healthy run. It only cannot be known again.
            self.is_open = False
            return
        self._size += self._unread[-1].size
        if len(self._unread) > self._lag:
            self._read = self._read.plus(self._unread.popleft().read())

    def prefix(self, length: int) -> Prefix:
        """Of so many batches, or of fewer if it covers fewer. It cannot go back by more than the lag."""
        prefix = self._read
        for each in self._unread:
            if prefix.length < length:
                prefix = prefix.plus(each.read())
        return prefix
