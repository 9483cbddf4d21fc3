"""A batch as it arrived, although its step may pop its keys or write to it, by any means."""

from __future__ import annotations

from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._containers.arrays import Array, is_huge, is_numpy, size_in_bytes
from keepstep._containers.batch_objects import TakenApart
from keepstep._containers.batches import mapped, tensors, with_leaves
from keepstep._errors import BatchError
from keepstep._step.state.batch.fields import Field, Storages, alias, copied, watched
from keepstep._step.state.values.places import SavedPlaces
from keepstep._tensors import version

# A tensor that batches share is copied for each only up to this size.
_SHARED_BYTES = 2**20
_IMMUTABLE = (str, bytes, int, float, type(None))

# This has the version that each large tensor had when it was last met inside an object.
_versions = WeakIdKeyDictionary()


def _is_shared(array: Array) -> bool:
    """Returns whether an earlier batch has held it just so, as a subgraph holds its graph's features."""
    if not isinstance(array, Tensor) or size_in_bytes(array) <= _SHARED_BYTES:
        return False
    is_shared: bool = _versions.get(array) == version(array)
    _versions[array] = version(array)
    return is_shared


def _as_it_is_now(leaf: object) -> object:
    if isinstance(leaf, TakenApart):
        return leaf.current()
    return leaf


class OuterState(Protocol):
    """What a step reads from the code around it. It is put back and released along with the batch."""

    @property
    def places(self) -> SavedPlaces:
        """Its saved values. The state outside the model overlaps with them, and shares their copies."""

    def verify(self) -> None:
        """Raises BatchError if it cannot be put back. What only a pass can show is raised in that pass."""

    def restore(self) -> None:
        """Puts back what the step found when it first ran."""

    def verify_redone(self) -> None:
        """Raises InvalidAttempt if the batch's passes may have read a value that was put back wrongly."""

    def release(self) -> None:
        """Ends the batch's turn, and brings back what the loop had set since."""


class BatchSnapshot:
    """A snapshot of a batch, which holds device memory only from `take` until `release`."""

    def __init__(self, batch: object, copies: bool, outer: OuterState | None = None) -> None:
        """With `copies`, the values are on the host, where no step can change them."""
        # The first run gets the user's own object. A list can hand it over without keeping a reference.
        self._unused = [batch]
        self._fields: list[Field] = []
        # For each field that lies in an object of an unknown class, this has the name of that class.
        self._owners: dict[Field, str] = {}
        self._objects: list[TakenApart[object]] = []
        self._copies = copies
        self._outer = outer
        self._is_released = False
        self._batch: object = with_leaves(batch, self._keep)

    @property
    def batch(self) -> Any:
        """The batch, only to be read. It has device memory until `release`."""
        if self._is_released:
            self._bring_back()
        if not self._objects:
            return self._batch
        return with_leaves(self._batch, _as_it_is_now)

    def take(self, must_be_exact: bool = True) -> Any:
        """Returns the batch as it arrived, for a step to use up."""
        if self._unused:
            return self._unused.pop()
        if must_be_exact:
            self._verify()
        if self._is_released:
            self._bring_back()
        else:
            self.restore()
        return self.alias(self.batch)

    def alias(self, microbatch: object) -> Any:
        """Returns new containers and tensors around the same memory, so a step may change keys and shapes."""
        return mapped(microbatch, alias)

    def restore(self) -> None:
        """In its own turn the step gets the user's very objects again, since it may leave state in them."""
        for field in self._fields:
            field.restore()
        for taken_apart in self._objects:
            taken_apart.put_together(alias)
        if self._outer:
            self._outer.restore()

    def verify_redone(self) -> None:
        if self._outer:
            self._outer.verify_redone()

    def release(self) -> None:
        """Ends the batch's turn. Its memory is then free, or as it was before a replay."""
        self._unused.clear()
        if self._is_released:
            return
        self._is_released = True
        if self._outer:
            self._outer.release()
        for taken_apart in self._objects:
            taken_apart.release()
        for field in self._fields:
            field.release()

    def _keep(self, leaf: object) -> object:
        """Returns what stands for the leaf in `_batch`."""
        if isinstance(leaf, Tensor) or is_numpy(leaf):
            if self._copies:
                self._fields.append(copied(leaf))
            else:
                self._fields.append(Field(leaf))
            return self._fields[-1].value
        if not self._copies or isinstance(leaf, _IMMUTABLE):
            return leaf
        self._objects.append(TakenApart(leaf, partial(self._keep_in_object, type(leaf).__name__)))
        return self._objects[-1]

    def _keep_in_object(self, owner: str, array: Array) -> object:
        """Returns None for an array that is not copied, which the object then keeps by reference."""
        kept = None
        if is_huge(array):
            self._fields.append(Field(array))
        elif _is_shared(array):
            self._fields.append(watched(array))
        else:
            kept = self._keep(array)
        self._owners[self._fields[-1]] = owner
        return kept

    def _bring_back(self) -> None:
        self._is_released = False
        storages: Storages = {}
        try:
            for field in self._fields:
                field.bring_back(storages)
                field.set_aside()
        except BaseException:
            self.release()
            raise
        self.restore()

    def _verify(self) -> None:
        for field in self._fields:
            if field.is_lost():
                label = self._label_of(field)
                raise BatchError(f"Cannot redo the step: {label} was changed in place. Change a copy of it.")
        if self._outer:
            self._outer.verify()

    def _label_of(self, field: Field) -> str:
        if field in self._owners:
            return f"a tensor in the batch's {self._owners[field]}"
        for path, tensor in tensors(self._batch):
            if tensor is field.value:
                return path
        return "the batch"
