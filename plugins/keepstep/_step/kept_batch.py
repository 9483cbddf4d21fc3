"""A batch as it arrived, although its step may pop its keys or write to it, by any means."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._errors import BatchError
from keepstep._step.batch_objects import TakenApart, is_huge
from keepstep._step.batches import is_numpy, mapped, tensors, with_leaves
from keepstep._step.host_copies import HostCopy
from keepstep._tensors import is_plain, version

# For each device storage that is gone, by its key, the new one that stands for it.
_Storages = dict[int, torch.UntypedStorage]

# The version that each tensor had when it was last met inside an object.
_versions = WeakIdKeyDictionary()


def _is_constant(value: Any) -> bool:
    """Whether an earlier batch has held it just so, as a subgraph holds the whole graph's features."""
    if not isinstance(value, Tensor):
        return False
    is_constant = _versions.get(value) == version(value)
    _versions[value] = version(value)
    return bool(is_constant)


def _distinct(tensor: Tensor) -> Tensor:
    """A view in which an expanded dimension has one entry, so that it can be written to."""
    sizes = [
        min(size, 1) if step == 0 else size for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.as_strided(sizes, tensor.stride())


class _Field:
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

    def bring_back(self, storages: _Storages) -> None:
        """Gives a released field memory again, which `restore` must then fill."""


class _Array(_Field):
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


class _Dense(_Field):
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

    def bring_back(self, storages: _Storages) -> None:
        storage = self._storage()
        self._is_new = storage is None
        if storage is None:
            if self._key not in storages:
                memory = torch.empty(self._bytes, dtype=torch.uint8, device=self.value.device)
                storages[self._key] = memory.untyped_storage()
            storage = storages[self._key]
        self.value.data = self._empty().set_(storage, *self._geometry)


def _alias(value: Any) -> Any:
    """Another tensor around the same memory, since a step may change the shape of the one that it gets."""
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.detach()
    return value


def _is_dense(tensor: Tensor) -> bool:
    """A subclass that only marks a tensor, as those of torchvision do, is as dense as any."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and is_plain(tensor.as_subclass(Tensor))


def _field(value: Any, copies: bool) -> _Field:
    if not copies:
        return _Field(value)
    if is_numpy(value) and hasattr(value, "flags"):
        return _Array(value)
    if not (isinstance(value, Tensor) and _is_dense(value)):
        return _Field(value)
    if value.is_cpu or value.requires_grad or value.is_inference():
        return _Dense(_alias(value))
    return _OnDevice(_alias(value))


class KeptBatch:
    """With `copies`, the values are on the host, where no step can change them."""

    def __init__(self, batch: Any, copies: bool) -> None:
        self._unused = [batch]
        self._fields: list[_Field] = []
        self._objects: list[TakenApart] = []
        self._copies = copies
        self._is_released = False
        self._batch = with_leaves(batch, self._keep)

    def _keep(self, value: Any) -> Any:
        if isinstance(value, Tensor) or is_numpy(value):
            self._fields.append(_field(value, self._copies))
            return self._fields[-1].value
        if not self._copies or isinstance(value, str | int | float | None):
            return value
        parts = TakenApart(value, self._keep_inner)
        if not parts.kept:
            return value
        self._objects.append(parts)
        return parts

    def _keep_inner(self, array: Any) -> Any:
        if is_huge(array) or _is_constant(array):
            return None
        return self._keep(array)

    @property
    def batch(self) -> Any:
        """Only to be read. It has device memory until `release`."""
        if self._is_released:
            self._bring_back()
        if not self._objects:
            return self._batch
        return with_leaves(self._batch, lambda each: each.current() if isinstance(each, TakenApart) else each)

    def _bring_back(self) -> None:
        self._is_released = False
        storages: _Storages = {}
        try:
            for each in self._fields:
                each.bring_back(storages)
                each.set_aside()
        except BaseException:
            self.release()
            raise
        self.restore()

    def alias(self, part: Any) -> Any:
        """New containers and tensors around the same memory, whose keys and shapes a step may change."""
        return mapped(part, _alias)

    def take(self) -> Any:
        """The batch, for a step to use up."""
        if self._unused:
            return self._unused.pop()
        lost = {id(each.value) for each in self._fields if each.is_lost()}
        for path, tensor in tensors(self.batch):
            if id(tensor) in lost:
                raise BatchError(f"Cannot redo the step: {path} was changed in place. Change a copy of it.")
        self.restore()
        return self.alias(self.batch)

    def restore(self) -> None:
        """In its own turn the step gets the user's very objects again, since it may leave state in them."""
        for each in self._fields:
            each.restore()
        for parts in self._objects:
            parts.put_together(_alias)

    def release(self) -> None:
        """The batch's turn is over. Its memory is as it was before a replay, or is free."""
        self._unused.clear()
        if not self._is_released:
            self._is_released = True
            for parts in self._objects:
                parts.release()
            for each in self._fields:
                each.release()
