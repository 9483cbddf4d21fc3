"""What the user's code names, but no batch saves, such as a large array, a long dict or an iterator.

It cannot be put back. A redo is right all the same if the step only overwrites it, as it does a table of each
sample's last loss. A second redo then leaves it as the first one has.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Container, Iterator
from contextlib import ExitStack

from torch import Tensor, nn

from keepstep._containers.arrays import Array, is_array, is_huge
from keepstep._containers.kinds import DICTS
from keepstep._containers.walker import OBJECTS
from keepstep._distributed import is_out_of_memory
from keepstep._step.state.outside.iterators import WatchedIterator, is_iterator
from keepstep._step.state.outside.reach import (
    LONGEST_COLLECTION,
    MUTABLE_COLLECTIONS,
    Reach,
    items_to_follow,
    keys_and_items,
    own_weights,
)
from keepstep._step.state.values.collections import END_OF_A_LIST, large_tensor_in
from keepstep._step.state.values.host_copies import is_dense
from keepstep._step.state.values.places import Path
from keepstep._step.state.values.refusing import refuse
from keepstep._step.state.values.variables import Variable
from keepstep._step.state.values.watcher import is_scalar
from keepstep._tensors import local, ordered_checksum

# Two records are compared to this depth.
_DEPTH = 4


def _checksum_of(array: Array | None) -> int | None:
    """Returns None for an array that is gone, cannot be read, or cannot be written to."""
    if isinstance(array, Tensor):
        values = local(array).detach()
        if not (is_dense(values) and values.numel()):
            return None
        return int(ordered_checksum(values.as_subclass(Tensor)))
    if array is None or array.dtype.hasobject or not array.flags.writeable:
        return None
    return zlib.crc32(array.ravel("K").view("u1").data)


def _has_same_contents(first: object, second: object, depth: int = _DEPTH) -> bool:
    """Identity would not do, since each run may make a record anew."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if is_scalar(first):
        # Two NaNs have the same text.
        return repr(first) == repr(second)
    if is_array(first) and is_array(second):
        return _checksum_of(first) == _checksum_of(second)
    ours = OBJECTS.children(first, LONGEST_COLLECTION)
    theirs = OBJECTS.children(second, LONGEST_COLLECTION)
    if not depth or ours is None or theirs is None or ours.keys() != theirs.keys():
        return False
    return all(_has_same_contents(ours[key], theirs[key], depth - 1) for key in ours)


class _Unsaved:
    """One thing that is compared from run to run. A subclass sets its fields before calling `__init__`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.has_ever_changed = False
        self._contents = self._read_if_possible()

    def value(self) -> object:
        """Returns what a split's check compares between two cuts of the batch."""
        return self._read()

    def has_changed(self) -> bool:
        """Compares the contents with those at the last call."""
        before = self._contents
        after = self._read_if_possible()
        self._contents = after
        if before is None or after is None:
            return False
        if len(before) == len(after) and all(map(_has_same_contents, before, after)):
            return False
        self.has_ever_changed = True
        return True

    def _read(self) -> list[object] | None:
        """Returns None for what cannot be read."""
        raise NotImplementedError

    def _read_if_possible(self) -> list[object] | None:
        """An object's own code may fail when it is read, as a lazy layer's weight does."""
        try:
            return self._read()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None


def _as_contents(checksum: int | None) -> list[object] | None:
    if checksum is None:
        return None
    return [checksum]


class _UnsavedArray(_Unsaved):
    def __init__(self, label: str, array: Array) -> None:
        self._array: weakref.ref[Array] = weakref.ref(array)
        self._is_huge = is_huge(array)
        super().__init__(label)

    def value(self) -> object:
        if not self._is_huge:
            return self._array()
        # The host has no room for copies, so two cuts must leave the same bits.
        checksum = _checksum_of(self._array())
        if checksum is None:
            return []
        return [float(checksum)]

    def _read(self) -> list[object] | None:
        return _as_contents(_checksum_of(self._array()))


class _UnsavedVariable(_Unsaved):
    def __init__(self, label: str, variable: Variable) -> None:
        self._variable = variable
        super().__init__(label)

    def _read(self) -> list[object] | None:
        value = self._variable.get()
        # An array counts by its checksum, since holding it would keep it alive once it has been replaced.
        if is_array(value) and getattr(value, "grad_fn", None) is None:
            return _as_contents(_checksum_of(value))
        if is_scalar(value):
            return [value]
        return [None]


class _UnsavedCollection(_Unsaved):
    def __init__(self, label: str, collection: object) -> None:
        self._collection = collection
        super().__init__(label)

    def _read(self) -> list[object]:
        return keys_and_items(self._collection)


class _UnsavedStartOfList(_Unsaved):
    """The items of a long list, other than those at its end, which each batch saves."""

    def __init__(self, label: str, items: list[object]) -> None:
        self._items = items
        self._length = len(items) - END_OF_A_LIST
        super().__init__(label)

    def _read(self) -> list[object]:
        return self._items[: self._length]


class _UnsavedIterator(_Unsaved):
    def __init__(self, label: str, iterator: Iterator[object]) -> None:
        taken: list[object] = []
        self._taken = taken
        self.stand_in = WatchedIterator(iterator, lambda: taken.append(None))
        super().__init__(label)

    def _read(self) -> list[object]:
        return list(self._taken)


def _is_librarys_iterator(value: object, reach: Reach) -> bool:
    """An iterator that the user has written needs no watching, since its attributes are put back."""
    return is_iterator(value) and not reach.is_users(type(value).__module__)


def _refuse_hidden_iterators(reach: Reach) -> None:
    """A stand-in can only be put into a variable or an attribute."""
    for key, value in reach.found.items():
        if type(value) not in (*DICTS, list, tuple):
            continue
        if any(_is_librarys_iterator(item, reach) for item in items_to_follow(value)):
            refuse(f"it may take from an iterator in {reach.label(key)}, which cannot be watched")


class UnsavedState:
    """Notices changes to all such state. It is slow and syncs the device, so it only follows a failure."""

    def __init__(self, reach: Reach, saved: Container[object], arrays_only: bool) -> None:
        """`saved` has the ids of the values that are put back, and the keys of such variables."""
        self._watched: list[_Unsaved] = []
        self._stand_ins: dict[int, WatchedIterator] = {}
        self._undo = ExitStack()
        if not arrays_only:
            _refuse_hidden_iterators(reach)
        for key, value in reach.found.items():
            label = reach.label(key)
            cls = type(value)
            if issubclass(cls, nn.Module) and key not in reach.ids_of_modules:
                for weight in own_weights(value):
                    self._watch_array(f"a weight of {label}", weight, saved)
            elif is_array(value) or issubclass(cls, nn.Parameter):
                self._watch_array(label, value, saved)
            elif arrays_only:
                continue
            elif cls is Variable:
                self._watch_variable(label, value, reach, saved)
            elif issubclass(cls, MUTABLE_COLLECTIONS) and key not in saved:
                self._watch_collection(label, value)

    def changed(self) -> list[str]:
        """Names what has changed since the last call."""
        return [each.label for each in self._watched if each.has_changed()]

    def forget_changes(self) -> None:
        self.changed()
        for each in self._watched:
            each.has_ever_changed = False

    def overwritten(self) -> dict[Path, object]:
        """Returns the values of all that has changed since `forget_changes`."""
        self.changed()
        return {
            Path([(id(each), each.label)]): each.value() for each in self._watched if each.has_ever_changed
        }

    def close(self) -> None:
        """Gives the user's variables their own iterators again."""
        self._undo.close()

    def _watch_array(self, label: str, array: Array, saved: Container[object]) -> None:
        if id(array) not in saved and getattr(array, "grad_fn", None) is None:
            self._watched.append(_UnsavedArray(label, array))

    def _watch_collection(self, label: str, collection: object) -> None:
        if type(collection) is list and len(collection) > LONGEST_COLLECTION:
            self._watched.append(_UnsavedStartOfList(label, collection))
        # A model's output must not be kept alive.
        elif large_tensor_in(collection) is None:
            self._watched.append(_UnsavedCollection(label, collection))

    def _watch_variable(self, label: str, variable: Variable, reach: Reach, saved: Container[object]) -> None:
        value = variable.get()
        if is_iterator(value) and _is_librarys_iterator(value, reach):
            self._watch_iterator(label, variable, value)
        elif variable.key not in saved and id(variable.home) not in saved:
            self._watched.append(_UnsavedVariable(label, variable))

    def _watch_iterator(self, label: str, variable: Variable, iterator: Iterator[object]) -> None:
        if id(iterator) not in self._stand_ins:
            watched = _UnsavedIterator(f"the iterator {label}", iterator)
            self._watched.append(watched)
            self._stand_ins[id(iterator)] = watched.stand_in
        stand_in = self._stand_ins[id(iterator)]

        def put_back() -> None:
            if variable.get() is stand_in:
                variable.set(iterator)

        variable.set(stand_in)
        self._undo.callback(put_back)
