"""A batch as it arrived, although its step may pop its keys or write to it, by any means."""

from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._containers.arrays import is_huge, is_numpy, size_in_bytes
from keepstep._containers.batch_objects import TakenApart
from keepstep._containers.batches import mapped, tensors, with_leaves
from keepstep._errors import BatchError
from keepstep._step.state.batch.fields import Field, Storages, alias, copied, watched
from keepstep._tensors import version

# A tensor that batches share is copied for each only up to this size.
_SHARED_BYTES = 2**20

# The version that each large tensor had when it was last met inside an object.
_versions = WeakIdKeyDictionary()


def _is_shared(array: Any) -> bool:
    """Whether an earlier batch has held it just so, as a subgraph holds the whole graph's features."""
    if not isinstance(array, Tensor) or size_in_bytes(array) <= _SHARED_BYTES:
        return False
    is_shared = _versions.get(array) == version(array)
    _versions[array] = version(array)
    return bool(is_shared)


class OuterState(Protocol):
    """What a step reads from the code around it. It is put back and released along with the batch."""

    def verify(self) -> None:
        """Raises BatchError if it cannot be put back. What only a pass can show is raised in that pass."""

    def restore(self) -> None: ...

    def verify_redone(self) -> None:
        """After the batch's passes. Raises Redo if they may have read a value that was put back wrongly."""

    def release(self) -> None: ...


class KeptBatch:
    """With `copies`, the values are on the host, where no step can change them."""

    def __init__(self, batch: Any, copies: bool, outer: OuterState | None = None) -> None:
        self._unused = [batch]
        self._fields: list[Field] = []
        self._holders: dict[Field, str] = {}  # the class of the object in which a field lies, if it does
        self._objects: list[TakenApart[object]] = []
        self._copies = copies
        self._outer = outer
        self._is_released = False
        self._batch = with_leaves(batch, self._keep)

    def _keep(self, value: Any) -> Any:
        if isinstance(value, Tensor) or is_numpy(value):
            self._fields.append(copied(value) if self._copies else Field(value))
            return self._fields[-1].value
        if not self._copies or isinstance(value, str | bytes | int | float | None):
            return value
        self._objects.append(TakenApart(value, partial(self._keep_inner, type(value).__name__)))
        return self._objects[-1]

    def _keep_inner(self, holder: str, array: Any) -> Any:
        stand_in = None
        if is_huge(array):
            self._fields.append(Field(array))
        elif _is_shared(array):
            self._fields.append(watched(array))
        else:
            stand_in = self._keep(array)
        self._holders[self._fields[-1]] = holder
        return stand_in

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
        storages: Storages = {}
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
        return mapped(part, alias)

    def _place_of(self, field: Field) -> str:
        if field in self._holders:
            return f"a tensor in the batch's {self._holders[field]}"
        return next((path for path, each in tensors(self._batch) if each is field.value), "the batch")

    def _verify(self) -> None:
        for field in self._fields:
            if field.is_lost():
                place = self._place_of(field)
                raise BatchError(f"Cannot redo the step: {place} was changed in place. Change a copy of it.")
        if self._outer:
            self._outer.verify()

    def verify_redone(self) -> None:
        if self._outer:
            self._outer.verify_redone()

    def take(self, must_be_exact: bool = True) -> Any:
        """The batch, for a step to use up."""
        if self._unused:
            return self._unused.pop()
        if must_be_exact:
            self._verify()
        if self._is_released:
            self._bring_back()
        else:
            self.restore()
        return self.alias(self.batch)

    def restore(self) -> None:
        """In its own turn the step gets the user's very objects again, since it may leave state in them."""
        for each in self._fields:
            each.restore()
        for parts in self._objects:
            parts.put_together(alias)
        if self._outer:
            self._outer.restore()

    def release(self) -> None:
        """The batch's turn is over. Its memory is as it was before a replay, or is free."""
        self._unused.clear()
        if not self._is_released:
            self._is_released = True
            if self._outer:
                self._outer.release()
            for parts in self._objects:
                parts.release()
            for each in self._fields:
                each.release()
