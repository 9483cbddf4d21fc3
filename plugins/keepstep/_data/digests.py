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

from keepstep._distributed import LateValues
from keepstep._report import fingerprint
from keepstep._tensors import dense_values, folded, is_plain

# So many of an epoch's first batches have a digest of their own. One alone may be a header in any data.
FIRST_BATCHES = 2

# A larger tensor is folded into a few numbers first, which is quicker than a checksum of all its bytes.
_SMALL_BYTES = 2**18


class _HashingPickler(pickle.Pickler):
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
    """The digest of one batch. Taking it syncs no device, and raises if the batch cannot be pickled."""

    def __init__(self, batch: object) -> None:
        self.size = 0  # The bytes of the batch.
        self._crc = 0
        self._tensors_crc = 0  # It covers the tensors on the host.
        self._device_tensors: list[LateValues] = []
        _HashingPickler(self).dump(batch)

    def add_bytes(self, pickled: bytes | pickle.PickleBuffer) -> None:
        raw = pickle.PickleBuffer(pickled).raw()
        self.size += len(raw)
        self._crc = zlib.crc32(raw, self._crc)

    def add_tensor(self, values: Tensor) -> None:
        self.size += values.nbytes
        if not values.is_cpu:
            self._device_tensors.append(LateValues(folded(values)))
            return
        if values.nbytes > _SMALL_BYTES:
            values = folded(values)
        values = values.contiguous()
        # Torch has no quick way to a tensor's bytes but through NumPy, which need not be installed.
        self._tensors_crc = zlib.crc32(ctypes.string_at(values.data_ptr(), values.nbytes), self._tensors_crc)

    def read(self) -> int:
        device_crcs = [zlib.crc32(array("i", each.read())) for each in self._device_tensors]
        return fingerprint([self._crc, self._tensors_crc, *device_crcs])


def are_alike(one: object, other: object) -> bool:
    """Whether the two have the same contents. It is False also if they cannot be pickled."""
    try:
        return Digest(one).read() == Digest(other).read()
    except Exception:
        return False


class Prefix(NamedTuple):
    """What is known of an epoch's first batches."""

    length: int = 0
    digest: int = 0  # It covers all of them.
    first_digest: int = 0  # It covers only the first `FIRST_BATCHES`.

    def plus(self, batch: int) -> "Prefix":
        digest = fingerprint((self.digest, batch))
        if self.length < FIRST_BATCHES:
            return Prefix(self.length + 1, digest, digest)
        return Prefix(self.length + 1, digest, self.first_digest)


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
        """The bytes of all the batches so far. It is infinite if it is not known."""
        if not self.is_open:
            return math.inf
        return self._size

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
        """Covers so many batches, or fewer if the digests have ended. It can go back by the lag at most."""
        prefix = self._read
        for each in self._unread:
            if prefix.length < length:
                prefix = prefix.plus(each.read())
        return prefix
