"""What the user's code names, but no batch saves, such as a large array, a long dict or an iterator.

It cannot be put back. A redo is right all the same if the step only overwrites it, as it does a table of each
sample's last loss. A second redo then leaves it as the first one has.
"""

import weakref
import zlib
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from keepstep._containers.arrays import is_array, is_huge
from keepstep._containers.kinds import DICTS
from keepstep._containers.walker import OBJECTS
from keepstep._distributed import is_out_of_memory
from keepstep._step.state.batch.fields import is_dense
from keepstep._step.state.outside.iterators import WatchedIterator, is_iterator
from keepstep._step.state.outside.reach import (
    CONTAINERS,
    LONGEST_COLLECTION,
    Reach,
    further_items,
    items_of,
    own_weights,
)
from keepstep._step.state.outside.snapshot import END_OF_A_LIST
from keepstep._step.state.values.arrays import is_scalar, refuse
from keepstep._step.state.values.collections import large_tensor_in
from keepstep._step.state.values.places import Path
from keepstep._step.state.values.variables import Variable
from keepstep._tensors import local, ordered_checksum

_DEPTH = 4  # to which two records are compared


def _checksum_of(reference: Callable[[], Any]) -> list[object] | None:
    array = reference()
    if isinstance(array, Tensor):
        values = local(array).detach()
        if not (is_dense(values) and values.numel()):
            return None
        return [int(ordered_checksum(values.as_subclass(Tensor)))]
    if array is None or array.dtype.hasobject or not array.flags.writeable:
        return None
    return [zlib.crc32(array.ravel("K").view("u1"))]


def _checksum_as_a_result(reference: Callable[[], Any]) -> list[float]:
    """For an array of which the host has no room for copies. Two cuts must then leave the same bits."""
    return [float(cast(int, each)) for each in _checksum_of(reference) or ()]


def _contents_of(variable: Variable) -> list[object] | None:
    """An array counts by its checksum, since holding it would keep it alive once it has been replaced."""
    value = variable.get()
    if is_array(value) and getattr(value, "grad_fn", None) is None:
        return _checksum_of(lambda: value)
    return [value] if is_scalar(value) else [None]


def _is_same(a: Any, b: Any, depth: int = _DEPTH) -> bool:
    """Each run may make a record anew, with the same contents."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if is_scalar(a):
        return repr(a) == repr(b)
    if is_array(a):
        return _checksum_of(lambda: a) == _checksum_of(lambda: b)
    first = OBJECTS.children(a, LONGEST_COLLECTION)
    second = OBJECTS.children(b, LONGEST_COLLECTION)
    if not depth or first is None or second is None or first.keys() != second.keys():
        return False
    return all(_is_same(first[key], second[key], depth - 1) for key in first)


def _is_librarys_iterator(value: object, reach: Reach) -> bool:
    """The attributes of an iterator that the user has written are put back."""
    return is_iterator(value) and not reach.is_users(type(value).__module__)


def _refuse_hidden_iterators(reach: Reach) -> None:
    """A stand-in can only be put into a variable or an attribute."""
    for key, value in reach.found.items():
        is_plain_collection = type(value) in (*DICTS, list, tuple)
        if is_plain_collection and any(_is_librarys_iterator(each, reach) for each in further_items(value)):
            refuse(f"it may take from an iterator in {reach.label(key)}, which cannot be watched")


class _Watched:
    def __init__(
        self, label: str, read: Callable[[], list[object] | None], value: Callable[[], object] | None = None
    ) -> None:
        """`read` gives None for what cannot be read. `value` is needed if it gives only a checksum."""
        self.label = label
        self.value = value or read
        self.has_ever_changed = False
        self._read = read
        self._contents = self._read_contents()

    def _read_contents(self) -> list[object] | None:
        """An object's own code may fail when it is read, as a lazy layer's weight does."""
        try:
            return self._read()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None

    def has_changed(self) -> bool:
        """Since the last call."""
        before = self._contents
        after = self._contents = self._read_contents()
        if before is None or after is None:
            return False
        is_same = len(before) == len(after) and all(map(_is_same, before, after))
        self.has_ever_changed |= not is_same
        return not is_same


class UnsavedState:
    """It is slow and syncs the device, so it is only for what follows a failure."""

    def __init__(self, reach: Reach, saved: Container[object], arrays_only: bool) -> None:
        """`saved` has the ids of the values that are put back, and the keys of such variables."""
        self._watched: list[_Watched] = []
        self._undo = ExitStack()
        self._stand_ins: dict[int, WatchedIterator] = {}
        if not arrays_only:
            _refuse_hidden_iterators(reach)
        for key, value in reach.found.items():
            label = reach.label(key)
            kind = type(value)
            if issubclass(kind, nn.Module) and key not in reach.keepers:
                for weight in own_weights(value):
                    self._watch_array(f"a weight of {label}", weight, saved)
            elif is_array(value) or issubclass(kind, nn.Parameter):
                self._watch_array(label, value, saved)
            elif arrays_only:
                continue
            elif kind is Variable:
                self._watch_variable(label, value, reach, saved)
            elif issubclass(kind, CONTAINERS) and key not in saved:
                self._watch_container(label, value)

    def _watch_array(self, label: str, array: Any, saved: Container[object]) -> None:
        if id(array) not in saved and getattr(array, "grad_fn", None) is None:
            reference = weakref.ref(array)
            value = partial(_checksum_as_a_result, reference) if is_huge(array) else reference
            self._watched.append(_Watched(label, partial(_checksum_of, reference), value))

    def _watch_container(self, label: str, container: Any) -> None:
        if type(container) is list and len(container) > LONGEST_COLLECTION:
            unsaved = slice(len(container) - END_OF_A_LIST)
            self._watched.append(_Watched(label, lambda: container[unsaved]))
        # A model's output must not be kept alive.
        elif large_tensor_in(container) is None:
            self._watched.append(_Watched(label, partial(items_of, container)))

    def _watch_variable(self, label: str, variable: Variable, reach: Reach, saved: Container[object]) -> None:
        if _is_librarys_iterator(variable.get(), reach):
            self._watch_iterator(label, variable)
        elif variable.key not in saved and id(variable.home) not in saved:
            self._watched.append(_Watched(label, partial(_contents_of, variable)))

    def _watch_iterator(self, label: str, variable: Variable) -> None:
        iterator = variable.get()
        if id(iterator) not in self._stand_ins:
            taken: list[object] = []
            self._stand_ins[id(iterator)] = WatchedIterator(iterator, partial(taken.append, None))
            self._watched.append(_Watched(f"the iterator {label}", taken.copy))
        stand_in = self._stand_ins[id(iterator)]

        def put_back() -> None:
            if variable.get() is stand_in:
                variable.set(iterator)

        variable.set(stand_in)
        self._undo.callback(put_back)

    def changed(self) -> list[str]:
        """Names what has changed since the last call."""
        return [each.label for each in self._watched if each.has_changed()]

    def forget_changes(self) -> None:
        self.changed()
        for each in self._watched:
            each.has_ever_changed = False

    def overwritten(self) -> dict[Path, object]:
        """The values of all that has changed since `forget_changes`."""
        self.changed()
        found = (each for each in self._watched if each.has_ever_changed)
        return {Path([(id(each), each.label)]): each.value() for each in found}

    def close(self) -> None:
        self._undo.close()
