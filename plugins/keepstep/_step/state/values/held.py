"""Saves a tensor that is an attribute of a module. Unlike the user's others, it may be held strongly.

The exception is a large one that the step replaces, such as its latest logits. Holding that would keep device
memory alive, so its values wait on the host instead.
"""

import weakref

from torch import Tensor

from keepstep._containers.walker import Walker
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.variables import Variable
from keepstep._step.state.values.watcher import Saved, is_same
from keepstep._tensors import are_equal, is_plain, overwrite, version

_TUPLES = Walker.of(tuple, with_subclasses=False)


class Replaceable:
    """Stands for a tensor. If that has been freed or written to when it is needed, a copy brings it back."""

    def __init__(self, tensor: Tensor) -> None:
        self.version = version(tensor)
        self.original = weakref.ref(tensor)
        self._device = tensor.device
        self._copy = HostCopy(tensor)

    def tensor(self) -> Tensor:
        tensor = self.original()
        if tensor is None:
            tensor = self._copy.values.to(self._device, copy=True)
            self.original = weakref.ref(tensor)
        elif version(tensor) != self.version:
            self._copy.write_to(tensor)
        self.version = version(tensor)
        return tensor


class ReplacedTensors:
    """Follows each attribute from one snapshot to the next, so that a tensor that stays is never copied."""

    def __init__(self) -> None:
        self._latest: dict[object, Replaceable | weakref.ref[Tensor]] = {}

    def to_hold(self, key: object, value: object) -> object:
        """Returns the value, with a `Replaceable` for each large tensor that is known to be replaced."""
        if type(value) is tuple:
            return tuple(self.to_hold((key, index), item) for index, item in enumerate(value))
        if not (isinstance(value, Tensor) and is_plain(value) and value.numel() > SMALL):
            return value
        # An engine frees the memory of a tensor that it has gathered, and leaves its shape.
        if value.requires_grad or not value.untyped_storage().nbytes():
            return value
        return self._follow(key, value)

    def _follow(self, key: object, tensor: Tensor) -> Tensor | Replaceable:
        latest = self._latest.get(key)
        if isinstance(latest, Replaceable):
            if latest.original() is tensor and latest.version == version(tensor):
                return latest
            latest = latest.original
        if latest is None or latest() is tensor:
            # It has not been seen to be replaced, or it is written to in place.
            self._latest[key] = weakref.ref(tensor)
            return tensor
        replaceable = Replaceable(tensor)
        self._latest[key] = replaceable
        return replaceable


def _original_if_alive(leaf: object) -> object:
    if isinstance(leaf, Replaceable) and leaf.original() is not None:
        return leaf.original()
    return leaf


def _brought_back(leaf: object) -> object:
    if isinstance(leaf, Replaceable):
        return leaf.tensor()
    return leaf


class HeldValue(Saved):
    """A number, a tensor, a `Replaceable`, or a tuple of them."""

    def __init__(self, value: object, copies: bool = False) -> None:
        """If it `copies`, a small tensor is cloned on its device. A write to any other is only noticed."""
        self._value = value
        self._copy: Tensor | None = None
        self._version: int | None = None
        if not isinstance(value, Tensor):
            return
        if copies and is_plain(value) and value.numel() <= SMALL:
            self._copy = value.detach().clone()
        else:
            self._version = version(value)

    def earlier_value(self) -> object:
        """The result is only to be read, since it may be the copy itself."""
        if self._copy is not None:
            return self._copy
        return _TUPLES.with_leaves(self._value, _brought_back)

    def is_written_without_copy(self) -> bool:
        if self._version is None or not isinstance(self._value, Tensor):
            return False
        return version(self._value) != self._version

    def write_in_place(self, present: object, value: object) -> bool:
        """Writes to the copied tensor if it is still `present` and the value fits. Returns whether it did."""
        tensor = self._value
        if self._copy is None or present is not tensor:
            return False
        if not (isinstance(tensor, Tensor) and isinstance(value, Tensor) and value.shape == tensor.shape):
            return False
        overwrite(tensor, value)
        return True

    def has_changed(self, value: object) -> bool:
        if not is_same(self._originals(), value):
            return True
        return self._copy is not None and isinstance(value, Tensor) and not are_equal(value, self._copy)

    def is_like(self, other: "HeldValue") -> bool:
        """Returns whether the variable was left alone between the two snapshots."""
        if self._copy is not None and other._copy is not None and not are_equal(self._copy, other._copy):
            return False
        return is_same(self._originals(), other._originals())

    def restore(self, variable: Variable) -> None:
        value = _TUPLES.with_leaves(self._value, _brought_back)
        variable.set(value)
        if self._copy is not None and value.shape == self._copy.shape:
            overwrite(value, self._copy)

    def _originals(self) -> object:
        return _TUPLES.with_leaves(self._value, _original_if_alive)
