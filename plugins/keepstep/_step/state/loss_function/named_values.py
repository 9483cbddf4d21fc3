"""What a loss function names outside its batch and the model, such as `self.center` or `self.epoch`.

Values are known by their paths. Tensors are held only weakly, so that the user can free them.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any, cast

from torch import Tensor

from keepstep._containers.arrays import size_in_bytes
from keepstep._containers.kinds import DICTS, is_plain_object
from keepstep._distributed import Redo
from keepstep._step.state.values.arrays import (
    COPIED_BYTES,
    MOST_ITEMS,
    Aside,
    SavedValue,
    arrays_in,
    is_scalar,
    refuse,
)
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.variables import UNSET, Variable, attributes_named_by

_DEPTH = 4

# A variable, and the keys and the attributes' names that lead on from it.
_Path = tuple[Any, ...]


@functools.lru_cache(maxsize=256)
def _with_methods(kind: type, names: frozenset[str]) -> frozenset[str]:
    """With the names that the named methods of the class use in their turn."""
    found = set(names)
    pending = [*names, "__call__", "__getattr__", "__getitem__"]
    for name in pending:
        method = getattr(kind, name, None)
        method = getattr(method, "fget", method)
        method = getattr(method, "__wrapped__", method)
        if type(method) is FunctionType:
            pending += attributes_named_by(method) - found
            found.update(pending)
    return frozenset(found)


def _dict_in(value: object) -> dict[Any, Any] | None:
    if type(value) in DICTS:
        items = cast(dict[Any, Any], value)
        return items if len(items) <= MOST_ITEMS else None
    if is_plain_object(value):
        return vars(value)
    return None


def _may_be_state(value: object) -> bool:
    return bool(arrays_in(value)) or _dict_in(value) is not None


def _places(path: _Path, place: Variable, names: frozenset[str]) -> Iterator[tuple[_Path, Variable]]:
    """The place itself, and those in its value: a dict's items, and an object's named attributes."""
    yield path, place
    value = place.get()
    items = _dict_in(value)
    if items is None or len(path) > _DEPTH:
        return
    keys = list(items)
    if items is not value:
        kind: type = type(value)
        names = _with_methods(kind, names)
        keys = [key for key in keys if key in names]
    for key in keys:
        yield from _places((*path, key), Variable(key, items), names)


def _values_in(places: dict[_Path, Variable]) -> dict[_Path, Any]:
    return {path: place.get() for path, place in places.items()}


def _label(path: _Path) -> str:
    """A key may be a parameter, whose text would sync the device."""
    keys = (str(key) if isinstance(key, str | int) else type(key).__name__ for key in path[1:])
    return ".".join([path[0].name, *keys])


class NamedValues:
    def __init__(self, variables: Iterable[Variable], names: frozenset[str], cut_from: set[int]) -> None:
        """`cut_from` has the ids of the tensors of which the batch holds views, and so shares the version."""
        self._variables = list(variables)
        self._names = names
        self._is_own_turn = True
        self._saved: dict[_Path, SavedValue] = {}
        self._aside: dict[_Path, Aside] = {}
        self._replaced: set[_Path] = set()  # by the step itself. They are known when its turn is over.
        self._has_run = False
        self._due: dict[_Path, SavedValue | None] = {}  # with what `restore` has put there, until `release`
        self._stale: set[_Path] = set()  # those that a retry has not renewed
        self._is_verified = False
        self._is_at_start = False  # whether no pass has run since `restore`
        values = _values_in(self._places())
        self._paths = {path for path, value in values.items() if value is not UNSET}
        self._holders = {path for path, value in values.items() if _dict_in(value) is not None}
        self._scalars = {path: value for path, value in values.items() if is_scalar(value)}
        sizes = {path: sum(map(size_in_bytes, arrays_in(value))) for path, value in values.items()}
        room = COPIED_BYTES
        # An empty list is saved too, as a hook may fill it.
        kept = [path for path, value in values.items() if sizes[path] or (type(value) is list and not value)]
        for path in sorted(kept, key=sizes.__getitem__):
            room -= sizes[path]
            if room >= 0 or id(values[path]) not in cut_from:
                self._saved[path] = SavedValue(values[path], room >= 0, _label(path))

    def _places(self) -> dict[_Path, Variable]:
        """As they are now, with the saved ones that have since been deleted from their holders."""
        places: dict[_Path, Variable] = {}
        for variable in self._variables:
            places.update(_places((variable,), variable, self._names))
        for path in self._saved.keys() - places.keys():
            if path[:-1] in places and (items := _dict_in(places[path[:-1]].get())) is not None:
                places[path] = Variable(path[-1], items)
        return places

    def _uncopied(self) -> dict[_Path, SavedValue]:
        return {path: saved for path, saved in self._saved.items() if not saved.has_copies}

    def copy_of(self, tensor: Tensor) -> HostCopy | None:
        """From before the first pass."""
        return next(filter(None, (saved.copy_of(tensor) for saved in self._saved.values())), None)

    def forget(self, variable: Variable) -> None:
        """Its value is kept by other means from now on. Only a write with no copy still stops a replay."""
        self._variables.remove(variable)
        for path, saved in list(self._saved.items()):
            saved.note_writes()
            if path[0] is variable and (saved.has_copies or not saved.has_been_written_to()):
                del self._saved[path]

    def verify(self) -> None:
        places = self._places()
        for path, saved in self._uncopied().items():
            if saved.has_been_written_to():
                refuse(f"{saved.label} was changed in place, and is too large to be copied")
            is_there = path in places and saved.is_in(places[path].get())
            if not (self._is_own_turn or path in self._replaced or is_there):
                refuse(f"{saved.label} was replaced between two batches, and is too large to be copied")
        self._is_verified = True

    def restore(self) -> None:
        places = self._places()
        values = _values_in(places)
        self._note_renewals(values)
        moved = {path for path, value in values.items() if self._has_state_moved(path, value)}
        # A flag or a count that the step sets is its own note, and keeps its newest value. But any of them
        # may say what a tensor holds, such as a table's length, so all go back if a tensor does.
        has_moved = bool(moved)
        for path, value in values.items():
            is_known = path in self._scalars or (self._is_new(path) and is_scalar(value))
            if is_known and (has_moved or self._is_setting(path)):
                moved.add(path)
        if not self._is_own_turn:
            self._set_aside(places, moved)
        for path, place in places.items():
            if path in moved and path not in self._saved:
                place.set(self._scalars.get(path, UNSET))
            elif path in moved and self._saved[path].has_copies:
                self._saved[path].restore(place)
        self._due = {path: SavedValue(places[path].get(), False, _label(path)) for path in self._due}
        self._is_at_start = True

    def _note_renewals(self, values: dict[_Path, Any]) -> None:
        """What the step's first run has renewed is due, until a later pass has renewed it too."""
        if not self._has_run:
            self._has_run = True
            copied = (path for path, saved in self._saved.items() if saved.has_copies)
            self._due = {path: None for path in copied if self._saved[path].is_renewed_in(values.get(path))}
        for path, restored in list(self._due.items()):
            if path not in values or (restored and restored.is_touched_in(values[path])):
                del self._due[path]

    def verify_redone(self) -> None:
        """A cache that has gone back without its key is not made again, and so is stale.

        That does no harm to a value that the step only writes, so one more attempt shows whether it is read.
        """
        if self._is_at_start or not self._due:
            return
        self._note_renewals(_values_in(self._places()))
        if self._due:
            self._stale.update(self._due)
            self._due = {}
            raise Redo

    def _has_state_moved(self, path: _Path, value: object) -> bool:
        if path in self._saved:
            return self._saved[path].has_changed(value)
        if path in self._scalars:
            return _may_be_state(value)
        return self._is_new(path) and bool(arrays_in(value))

    def _set_aside(self, places: dict[_Path, Variable], moved: set[_Path]) -> None:
        """Before the replay of an earlier batch. `release` brings it back."""
        for path, place in places.items():
            if path not in self._aside and (path in moved or path in self._saved):
                self._aside[path] = Aside(place, copies=path in self._saved and self._saved[path].has_copies)

    def _is_setting(self, path: _Path) -> bool:
        """Whether it is a number that the loop may have changed since the batch's turn."""
        if self._is_own_turn or path not in self._scalars or path in self._replaced:
            return False
        # A flag mostly notes that something has been done once, perhaps by a later step.
        return type(self._scalars[path]) is not bool and not (len(path) == 1 and path[0].is_assigned)

    def _is_new(self, path: _Path) -> bool:
        """Whether its holder was there without it."""
        holder = path[:-1]
        return path not in self._paths and (not holder or holder in self._holders)

    def forbid_reading_what_is_gone(self, after_call: ExitStack) -> None:
        """A step may overwrite its last logits, but must not take a later recurrent state for its own."""
        forbidden = self._stale & self._saved.keys()
        if self._is_verified and self._is_at_start:
            forbidden |= self._uncopied().keys()
        self._is_at_start = False
        if not forbidden:
            return
        places = self._places()
        for path in forbidden & places.keys():
            if path in self._stale or not self._saved[path].is_in(places[path].get()):
                self._saved[path].forbid_reading(places[path], after_call)

    def _note_what_the_step_has_done(self) -> None:
        values = _values_in(self._places())
        self._note_renewals(values)
        for path, saved in self._uncopied().items():
            saved.note_writes()
            if not saved.is_in(values.get(path)):
                self._replaced.add(path)
        self._replaced.update(path for path, each in self._scalars.items() if values.get(path) is not each)

    def release(self) -> None:
        if self._is_own_turn:
            self._note_what_the_step_has_done()
        for aside in reversed(self._aside.values()):
            aside.put_back()
        self._aside = {}
        self._due = dict.fromkeys(self._due)
        self._is_own_turn = False
        self._is_verified = False
