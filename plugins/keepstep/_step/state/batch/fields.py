"""One tensor or array as it was when its batch arrived."""

from __future__ import annotations

import weakref
from typing import Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._containers.arrays import NumpyArray, is_huge, is_numpy
from keepstep._step.state.values.host_copies import HostCopy, is_dense
from keepstep._tensors import folded, version

T = TypeVar("T")

# For each device storage that is gone, by its address, this has the new one that stands for it.
Storages = dict[int, torch.UntypedStorage]


class _Sums(NamedTuple):
    """The sums of a tensor's bits at one of its versions."""

    version: int
    sums: HostCopy


# A tensor that batches share is summed once for each version, and not for each batch.
_sums_of_shared = WeakIdKeyDictionary()


def _without_repeats(tensor: Tensor) -> Tensor:
    """Returns a view in which an expanded dimension has one entry, so that it can be written to."""
    sizes = list(tensor.shape)
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0:
            sizes[dimension] = min(sizes[dimension], 1)
    return tensor.as_strided(sizes, tensor.stride())


def _span(tensor: Tensor) -> Tensor:
    """Returns all the memory from the first entry to the last. Flattening would copy the entries."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_subclass(Tensor).as_strided([length], [1])


class Field:
    """A tensor or an array of a batch. This base class has no copy of it, and can only notice a write."""

    def __init__(self, value: object) -> None:
        self.value = value
        self._version = -1
        if isinstance(value, Tensor):
            self._version = version(value)

    def is_lost(self) -> bool:
        """Returns whether it has been changed in a way that `restore` cannot undo."""
        return isinstance(self.value, Tensor) and version(self.value) != self._version

    def restore(self) -> None:
        """Writes the copy to the batch's own memory, so fields that overlap still do in a retry."""

    def set_aside(self) -> None:
        """Notes what the memory holds now, for `release`. A loader may have put a later batch there."""

    def release(self) -> None:
        """Puts back what was set aside, and lets go of device memory."""

    def bring_back(self, storages: Storages) -> None:
        """Gives a released field memory again, which `restore` must then fill."""


class _SharedTensor(Field):
    """Notices a write by the sums of the bits, since one through NumPy leaves the version as it is."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._tensor = tensor
        known: _Sums | None = _sums_of_shared.get(tensor)
        if known is None or known.version != self._version:
            known = _Sums(self._version, HostCopy(self._sums()))
            _sums_of_shared[tensor] = known
        self._known = known.sums

    def is_lost(self) -> bool:
        return super().is_lost() or not self._known.equals(self._sums())

    def _sums(self) -> Tensor:
        return folded(_span(self._tensor))


class _Copied(Field, Generic[T]):
    """A field with a copy. A subclass says how to read and write its memory."""

    def __init__(self, value: object) -> None:
        super().__init__(value)
        self._copy = self._read()
        self._later_values: T | None = None

    def is_lost(self) -> bool:
        return False

    def restore(self) -> None:
        self._write(self._copy)

    def set_aside(self) -> None:
        self._later_values = self._read()

    def release(self) -> None:
        if self._later_values is not None:
            self._write(self._later_values)
            self._later_values = None

    def _read(self) -> T:
        raise NotImplementedError

    def _write(self, values: T) -> None:
        raise NotImplementedError


class _CopiedArray(_Copied["NumpyArray"]):
    def __init__(self, array: NumpyArray) -> None:
        self._array = array
        super().__init__(array)

    def _read(self) -> NumpyArray:
        return self._array.copy()

    def _write(self, values: NumpyArray) -> None:
        if self._array.flags.writeable and self._array.tobytes() != values.tobytes():
            self._array[...] = values


class _CopiedTensor(_Copied[HostCopy]):
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        super().__init__(tensor)

    def _read(self) -> HostCopy:
        return HostCopy(self._memory())

    def _write(self, values: HostCopy) -> None:
        # Memory that is as it was is left alone, because it may be mapped read-only.
        memory = self._memory()
        if not (memory.is_cpu and values.equals(memory)):
            values.write_to(memory)

    def _memory(self) -> Tensor:
        return _without_repeats(self._tensor.detach().as_subclass(Tensor))


class _DeviceTensor(_CopiedTensor):
    """Its `value` is an alias of the user's tensor, and is emptied while the batch is released."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        storage = tensor.untyped_storage()
        # The user may hold the memory for longer, as that of a data set. Then it is not made a second time.
        self._storage = weakref.ref(storage)
        self._address = storage.data_ptr()
        self._bytes = storage.nbytes()
        self._offset = tensor.storage_offset()
        self._shape = tensor.shape
        self._strides = tensor.stride()
        self._has_new_memory = False

    def set_aside(self) -> None:
        if not self._has_new_memory:
            super().set_aside()

    def release(self) -> None:
        super().release()
        self._tensor.data = self._empty()

    def bring_back(self, storages: Storages) -> None:
        storage = self._storage()
        self._has_new_memory = storage is None
        if storage is None:
            if self._address not in storages:
                memory = torch.empty(self._bytes, dtype=torch.uint8, device=self._tensor.device)
                storages[self._address] = memory.untyped_storage()
            storage = storages[self._address]
        self._tensor.data = self._empty().set_(storage, self._offset, self._shape, self._strides)

    def _empty(self) -> Tensor:
        return torch.empty(0, dtype=self._tensor.dtype, device=self._tensor.device)


def alias(value: T) -> T | Tensor:
    """Returns another tensor around the same memory, since a step may change the shape of the one it gets."""
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.detach()
    return value


def copied(value: object) -> Field:
    """Returns a field with a copy on the host, if one can be made."""
    if is_numpy(value) and hasattr(value, "flags"):
        return _CopiedArray(cast("NumpyArray", value))
    if not (isinstance(value, Tensor) and is_dense(value)):
        return Field(value)
    if value.is_cpu or value.requires_grad or value.is_inference():
        return _CopiedTensor(alias(value))
    return _DeviceTensor(alias(value))


def watched(value: object) -> Field:
    """Returns a field with no copy, for a tensor that batches share. It notices a change by any means."""
    if isinstance(value, Tensor) and is_dense(value) and not is_huge(_span(value)):
        return _SharedTensor(value)
    return Field(value)
