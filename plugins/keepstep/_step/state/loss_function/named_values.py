"""What a loss function names outside its batch and the model, such as `self.center` or `self.epoch`.

A batch is redone either in its own turn, right after it has failed, or later, when its window is replayed.
For a later replay, the values that the loop has set since are held aside, and `release` brings them back.
"""

import functools
from collections.abc import Container, Iterable
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple, cast

from torch import Tensor

from keepstep._containers.arrays import size_in_bytes
from keepstep._containers.kinds import DICTS, is_plain_object
from keepstep._containers.walker import breadth_first
from keepstep._distributed import InvalidAttempt
from keepstep._step.state.values.arrays import HeldContents, SavedArrays, arrays_in
from keepstep._step.state.values.bytecode import attributes_named_by
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.places import Path, SavedPlaces
from keepstep._step.state.values.refusing import refuse
from keepstep._step.state.values.variables import UNSET, Variable
from keepstep._step.state.values.watcher import MOST_ITEMS, Saved, SavedReference, is_scalar

_DEPTH = 4


@functools.lru_cache(maxsize=256)
def _with_methods(cls: type, names: frozenset[str]) -> frozenset[str]:
    """Adds the names that the named methods of the class use in their turn."""
    found = set(names)

    def visit(name: str) -> frozenset[str]:
        method = getattr(cls, name, None)
        method = getattr(method, "fget", method)
        method = getattr(method, "__wrapped__", method)
        if type(method) is not FunctionType:
            return frozenset()
        new = attributes_named_by(method) - found
        found.update(new)
        return new

    breadth_first([*names, "__call__", "__getattr__", "__getitem__"], visit)
    return frozenset(found)


def _dict_in(value: object) -> dict[Any, object] | None:
    """Returns a short dict itself, or the attributes of a plain object."""
    if type(value) in DICTS:
        items = cast(dict[object, object], value)
        if len(items) <= MOST_ITEMS:
            return items
    elif is_plain_object(value):
        return vars(value)
    return None


class _Place(NamedTuple):
    path: Path
    variable: Variable
    # The code that leads to the place names these attributes.
    names: frozenset[str]


def _places_in(place: _Place) -> list[_Place]:
    """Returns the items of a dict, or those attributes of an object that the code names."""
    value = place.variable.get()
    items = _dict_in(value)
    if items is None or len(place.path) > _DEPTH:
        return []
    keys = list(items)
    names = place.names
    if items is not value:
        cls: type = type(value)
        names = _with_methods(cls, names)
        keys = [key for key in keys if key in names]
    return [_Place(Path((*place.path, key)), Variable(key, items), names) for key in keys]


class _NamedPlaces(SavedPlaces):
    """The scalars and arrays that some variables lead to."""

    def __init__(self, roots: list[Variable], names: frozenset[str]) -> None:
        self.roots = roots
        self._names = names
        super().__init__()

    def _find(self, holders: Container[Path]) -> dict[Path, Variable]:
        found = {}

        def visit(place: _Place) -> list[_Place]:
            found[place.path] = place.variable
            return _places_in(place)

        breadth_first([_Place(Path([root.key]), root, self._names) for root in self.roots], visit)
        return found

    def _dict_in(self, value: object, was_holder: bool) -> dict[object, object] | None:
        return _dict_in(value)

    def _size_of_arrays(self, value: object) -> int | None:
        size = sum(map(size_in_bytes, arrays_in(value)))
        # An empty list is saved too, since a hook may fill it.
        if size or (type(value) is list and not value):
            return size
        return None


class _Entry(NamedTuple):
    saved: Saved
    variable: Variable


def _value_at(entries: dict[Path, _Entry], path: Path) -> object:
    if path not in entries:
        return None
    return entries[path].variable.get()


class _Caches:
    """Notices a cache that has been put back without its key, so that a redo does not make it again."""

    def __init__(self) -> None:
        # The step must not read these, since a redo has left them out of date.
        self.stale: set[Path] = set()
        self._has_run = False
        # The step's first run has renewed these, and no later one has yet. Each has what `restore` put there.
        self._due: dict[Path, SavedArrays | None] = {}

    @property
    def any_is_due(self) -> bool:
        return bool(self._due)

    def note_run(self, arrays: dict[Path, SavedArrays], entries: dict[Path, _Entry]) -> None:
        if not self._has_run:
            self._has_run = True
            for path, saved in arrays.items():
                if saved.has_copies and saved.is_renewed_in(_value_at(entries, path)):
                    self._due[path] = None
        for path, restored in list(self._due.items()):
            if path not in entries or (restored and restored.is_touched(_value_at(entries, path))):
                del self._due[path]

    def note_restore(self, entries: dict[Path, _Entry]) -> None:
        for path in self._due:
            self._due[path] = SavedArrays(_value_at(entries, path), str(path), copies=False)

    def note_release(self) -> None:
        self._due = dict.fromkeys(self._due)

    def take_due_for_stale(self) -> None:
        self.stale.update(self._due)
        self._due = {}


class NamedValues:
    """A snapshot that is taken before a batch first runs. It is that batch's `OuterState`."""

    def __init__(self, variables: Iterable[Variable], names: frozenset[str], cut_from: set[int]) -> None:
        """`cut_from` has the ids of the tensors of which the batch holds views."""
        self._places = _NamedPlaces(list(variables), names)
        self._arrays = self._places.saved_arrays()
        self._caches = _Caches()
        self._held: dict[Path, HeldContents] = {}
        # The step itself has replaced these. They are known when its turn is over.
        self._replaced: set[Path] = set()
        self._is_own_turn = True
        self._is_verified = False
        self._has_run_since_restore = True
        for path, saved in self._uncopied().items():
            # Such a tensor shares the batch's version, so a write to the batch would be taken for one to it.
            if saved.is_too_large and saved.is_one_of(cut_from):
                self._drop(path)

    @property
    def places(self) -> SavedPlaces:
        return self._places

    def copy_of(self, tensor: Tensor) -> HostCopy | None:
        """Returns the values that the tensor had before the first pass, if they were copied."""
        for saved in self._arrays.values():
            copy = saved.copy_of(tensor)
            if copy:
                return copy
        return None

    def forget(self, variable: Variable) -> None:
        """The value is kept by other means from now on. Only a write with no copy still stops a replay."""
        self._places.roots.remove(variable)
        for path, saved in list(self._arrays.items()):
            saved.note_writes()
            if path[0] == variable.key and (saved.has_copies or not saved.has_been_written_to()):
                self._drop(path)

    def verify(self) -> None:
        """Raises BatchError if a value that has no copy is lost."""
        entries = self._entries()
        for path, saved in self._uncopied().items():
            if saved.has_been_written_to():
                refuse(f"{saved.label} was changed in place, and is too large to be copied")
            if not (self._is_own_turn or path in self._replaced or saved.is_in(_value_at(entries, path))):
                refuse(f"{saved.label} was replaced between two batches, and is too large to be copied")
        self._is_verified = True

    def restore(self) -> None:
        entries = self._entries()
        self._caches.note_run(self._arrays, entries)
        wanted = self._paths_to_restore(entries)
        if not self._is_own_turn:
            self._hold_present_values(entries, wanted)
        for path, (saved, variable) in entries.items():
            if path in wanted:
                saved.restore(variable)
        self._caches.note_restore(entries)
        self._has_run_since_restore = False

    def forbid_reading_what_is_gone(self, after_call: ExitStack) -> None:
        """A step may overwrite its last logits, but must not take a later recurrent state for its own."""
        stale = self._caches.stale
        forbidden = stale & self._arrays.keys()
        if self._is_verified and not self._has_run_since_restore:
            forbidden |= self._uncopied().keys()
        self._has_run_since_restore = True
        if not forbidden:
            return
        entries = self._entries()
        for path in forbidden & entries.keys():
            variable = entries[path].variable
            if path in stale or not self._arrays[path].is_in(variable.get()):
                self._arrays[path].forbid_reading(variable, after_call)

    def verify_redone(self) -> None:
        """A cache that has gone back without its key is not made again, and so is stale.

        That does no harm to a value that the step only writes, so one more attempt shows whether it is read.
        """
        if not (self._has_run_since_restore and self._caches.any_is_due):
            return
        self._caches.note_run(self._arrays, self._entries())
        if self._caches.any_is_due:
            self._caches.take_due_for_stale()
            raise InvalidAttempt

    def release(self) -> None:
        if self._is_own_turn:
            self._note_what_the_step_has_done()
        for held in reversed(self._held.values()):
            held.put_back()
        self._held = {}
        self._caches.note_release()
        self._is_own_turn = False
        self._is_verified = False

    def _entries(self) -> dict[Path, _Entry]:
        entries = {}
        for path, saved, variable in self._places.entries():
            # A scalar that has been taken out of its holder stays out, as a flag that has been used up.
            if path in self._arrays or len(path) == 1 or variable.get() is not UNSET:
                entries[path] = _Entry(saved, variable)
        return entries

    def _uncopied(self) -> dict[Path, SavedArrays]:
        return {path: saved for path, saved in self._arrays.items() if not saved.has_copies}

    def _drop(self, path: Path) -> None:
        del self._arrays[path]
        del self._places.saved[path]

    def _paths_to_restore(self, entries: dict[Path, _Entry]) -> set[Path]:
        """A flag or a count that the step sets is its own note, and keeps its newest value.

        But any of them may say what a tensor holds, such as a table's length, so all go back with a tensor.
        """
        changed = {path for path, entry in entries.items() if _has_state_changed(entry)}
        scalars = set()
        for path, (saved, variable) in entries.items():
            if not isinstance(saved, SavedReference):
                continue
            if saved.value is UNSET:
                is_wanted = bool(changed) and is_scalar(variable.get())
            else:
                is_wanted = bool(changed) or self._is_setting(path, saved.value, variable)
            if is_wanted:
                scalars.add(path)
        return changed | scalars

    def _is_setting(self, path: Path, value: object, variable: Variable) -> bool:
        """Returns whether the value is a number that the loop may have changed since the batch's turn."""
        if self._is_own_turn or path in self._replaced:
            return False
        # A flag mostly notes that something has been done once, perhaps by a later step.
        return type(value) is not bool and not variable.is_assigned

    def _hold_present_values(self, entries: dict[Path, _Entry], wanted: set[Path]) -> None:
        for path, entry in entries.items():
            if path in self._held:
                continue
            if path in self._arrays:
                self._held[path] = HeldContents(entry.variable, copies=self._arrays[path].has_copies)
            elif path in wanted:
                self._held[path] = HeldContents(entry.variable)

    def _note_what_the_step_has_done(self) -> None:
        entries = self._entries()
        self._caches.note_run(self._arrays, entries)
        for path, saved in self._places.saved.items():
            if isinstance(saved, SavedReference):
                if _value_at(entries, path) is not saved.value:
                    self._replaced.add(path)
            elif isinstance(saved, SavedArrays) and not saved.has_copies:
                saved.note_writes()
                if not saved.is_in(_value_at(entries, path)):
                    self._replaced.add(path)


def _has_state_changed(entry: _Entry) -> bool:
    """Returns whether arrays have changed, or whether state has come where there was a scalar or nothing."""
    saved = entry.saved
    value = entry.variable.get()
    if isinstance(saved, SavedArrays):
        if saved.has_copies:
            return saved.has_changed(value)
        return not saved.is_in(value)
    if arrays_in(value):
        return True
    was_scalar = isinstance(saved, SavedReference) and saved.value is not UNSET
    return was_scalar and _dict_in(value) is not None
