"""One tensor or array as it was when its batch arrived."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._containers.arrays import is_huge, is_numpy
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import folded, is_plain, version

# For each device storage that is gone, by its key, the new one that stands for it.
Storages = dict[int, torch.UntypedStorage]

# For each tensor that batches share, a version of it, and the sums of its bits at that version.
_sums = WeakIdKeyDictionary()


def _distinct(tensor: Tensor) -> Tensor:
    """A view in which an expanded dimension has one entry, so that it can be written to."""
    sizes = [
        min(size, 1) if step == 0 else size for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.as_strided(sizes, tensor.stride())


def _span(tensor: Tensor) -> Tensor:
    """All the memory from its first entry to its last. Torch would copy the entries to line them up."""
    length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_subclass(Tensor).as_strided([length], [1])


class Field:
    """A tensor or an array of a batch. This base class has no copy of it, and can only notice a write."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._version = version(value) if isinstance(value, Tensor) else -1

    def is_lost(self) -> bool:
        return isinstance(self.value, Tensor) and version(self.value) != self._version

    def restore(self) -> None:
        """Writes the copy to the batch's own memory, so fields that overlap still do in a retry."""

    def set_aside(self) -> None:
        """Notes what the memory holds now, for `release`. A loader may have put a later batch there."""

    def release(self) -> None:
        """Lets go of device memory."""

    def bring_back(self, storages: Storages) -> None:
        """Gives a released field memory again, which `restore` must then fill."""


class _Summed(Field):
    """A loader may fill it anew through NumPy, which leaves the version as it is."""

    def __init__(self, value: Tensor) -> None:
        super().__init__(value)
        known = _sums.get(value)
        if known is None or known[0] != self._version:
            known = _sums[value] = self._version, HostCopy(self._sum())
        self._known: HostCopy = known[1]

    def _sum(self) -> Tensor:
        return folded(_span(self.value))

    def is_lost(self) -> bool:
        return super().is_lost() or not self._known.equals(self._sum())


class _Array(Field):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._copy = value.copy()
        self._aside: Any = None

    def restore(self) -> None:
        self._write(self._copy)

    def set_aside(self) -> None:
        self._aside = self.value.copy()

    def release(self) -> None:
        if self._aside is not None:
            self._write(self._aside)
            self._aside = None

    def _write(self, values: Any) -> None:
        if self.value.flags.writeable and self.value.tobytes() != values.tobytes():
            self.value[...] = values


class _Dense(Field):
    def __init__(self, value: Tensor) -> None:
        super().__init__(value)
        self._copy = HostCopy(self._bare())
        self._aside: HostCopy | None = None
        self._is_new = False  # whether its memory has been made for a replay

    def _bare(self) -> Tensor:
        return _distinct(self.value.detach().as_subclass(Tensor))

    def is_lost(self) -> bool:
        return False

    def restore(self) -> None:
        self._write(self._copy)

    def set_aside(self) -> None:
        if not self._is_new:
            self._aside = HostCopy(self._bare())

    def _write(self, copy: HostCopy) -> None:
        # Memory that is as it was is left alone, because it may be mapped read-only.
        bare = self._bare()
        if not (bare.is_cpu and copy.equals(bare)):
            copy.write_to(bare)

    def release(self) -> None:
        if self._aside is not None:
            self._write(self._aside)
            self._aside = None


class _OnDevice(_Dense):
    """Its `value` is an alias, which is emptied while the batch is released."""

    def __init__(self, value: Tensor) -> None:
        super().__init__(value)
        storage = value.untyped_storage()
        # The user may hold the memory for longer, as that of a data set. Then it is not made a second time.
        self._storage = weakref.ref(storage)
        self._key = storage.data_ptr()
        self._bytes = storage.nbytes()
        self._geometry = value.storage_offset(), value.shape, value.stride()

    def _empty(self) -> Tensor:
        return torch.empty(0, dtype=self.value.dtype, device=self.value.device)

    def release(self) -> None:
        super().release()
        self.value.data = self._empty()

    def bring_back(self, storages: Storages) -> None:
        storage = self._storage()
        self._is_new = storage is None
        if storage is None:
            if self._key not in storages:
                memory = torch.empty(self._bytes, dtype=torch.uint8, device=self.value.device)
                storages[self._key] = memory.untyped_storage()
            storage = storages[self._key]
        self.value.data = self._empty().set_(storage, *self._geometry)


def alias(value: Any) -> Any:
    """Another tensor around the same memory, since a step may change the shape of the one that it gets."""
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.detach()
    return value


def is_dense(tensor: Tensor) -> bool:
    """A subclass that only marks a tensor, as those of torchvision do, is as dense as any."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or not is_plain(tensor.as_subclass(Tensor)):
        return False
    # An engine frees the memory of a tensor that it has gathered, and leaves its shape.
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())


def copied(value: Any) -> Field:
    """With a copy on the host, if one can be made."""
    if is_numpy(value) and hasattr(value, "flags"):
        return _Array(value)
    if not (isinstance(value, Tensor) and is_dense(value)):
        return Field(value)
    if value.is_cpu or value.requires_grad or value.is_inference():
        return _Dense(alias(value))
    return _OnDevice(alias(value))


def watched(value: Any) -> Field:
    """With no copy, for a tensor that batches share. A change is noticed by whatever means it is made."""
    if isinstance(value, Tensor) and is_dense(value) and not is_huge(_span(value)):
        return _Summed(value)
    return Field(value)
