"""Watches variables that are known by the way that leads to them, such as `meter.totals["loss"]`.

A place is such a variable. It is found anew for each comparison, so a snapshot keeps alive no object that the
step replaces, and it sees the keys and attributes that have come or gone.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from keepstep._step.state.values.arrays import SavedArray, SavedArrays
from keepstep._step.state.values.variables import UNSET, Variable
from keepstep._step.state.values.watcher import Saved, SavedReference, Watcher, is_scalar

# Each snapshot copies the smallest arrays up to this size in all, and beyond that those that it is told to.
_COPIED_BYTES = 2**20
_EXTRA_BYTES = 2**24


class Index(int):
    """The index of an item in a list or a tuple, as opposed to an integer that is the key of a dict."""


class Path(tuple[Any, ...]):
    """Where a place is: the key of a variable, and then the keys and attributes that lead on from it."""

    @property
    def name(self) -> object:
        """The name of the variable, the attribute or the key itself."""
        if len(self) > 1:
            return self[-1]
        return self[0][1]

    @property
    def holder(self) -> "Path":
        """The path of the object or the dict that the place lies in. A variable stands for itself."""
        if len(self) > 1:
            return Path(self[:-1])
        return self

    @property
    def is_in_a_list(self) -> bool:
        return any(type(key) is Index for key in self)

    def is_in(self, paths: Container["Path"]) -> bool:
        """Returns whether the place is among the paths, by itself or with its whole holder."""
        return self in paths or self.holder in paths

    def __str__(self) -> str:
        return ".".join(map(_as_text, (self[0][1], *self[1:])))


def _as_text(key: object) -> str:
    """A key may be a parameter, whose text would sync the device."""
    if isinstance(key, (str, int)):
        return str(key)
    return type(key).__name__


class SavedPlaces(Watcher[Path]):
    """Some places as they were. A subclass says how to find them, and what it saves besides scalars."""

    def __init__(self, extra: Container[Path] = (), same_moment: "SavedPlaces | None" = None) -> None:
        """The arrays at the `extra` paths are copied beyond the usual limit.

        `same_moment` is a snapshot since which no code of the user's has run, so its copies are shared.
        """
        self.saved: dict[Path, Saved] = {}
        self._paths: set[Path] = set()
        # These places hold a dict or an object whose items are places in their turn.
        self._holders: set[Path] = set()
        arrays: dict[Path, object] = {}
        sizes: dict[Path, int] = {}
        for path, variable in self._find(()).items():
            self._paths.add(path)
            value = variable.get()
            if value is UNSET or is_scalar(value):
                self.saved[path] = SavedReference(value)
            elif self._dict_in(value, was_holder=False) is not None:
                self._holders.add(path)
            elif (size := self._size_of_arrays(value)) is not None:
                arrays[path] = value
                sizes[path] = size
            else:
                self._save_other(path, value)
        if arrays:
            self._save_arrays(arrays, sizes, extra, same_moment)

    def _find(self, holders: Container[Path]) -> dict[Path, Variable]:
        """Returns the places as they are now. The `holders` were looked into when the snapshot was taken."""
        raise NotImplementedError

    def _dict_in(self, value: object, was_holder: bool) -> Mapping[Any, object] | None:
        """Returns the dict that has the value's items or attributes, if the search looks into the value."""
        raise NotImplementedError

    def _size_of_arrays(self, value: object) -> int | None:
        """Returns the bytes of the `arrays_in` the value, or None if it is not to be saved as arrays."""
        raise NotImplementedError

    def _save_other(self, path: Path, value: object) -> None:
        """Any other value is left alone, unless a subclass adds something to `saved` for it."""

    def _save_arrays(
        self,
        arrays: dict[Path, object],
        sizes: dict[Path, int],
        extra: Container[Path],
        same_moment: "SavedPlaces | None",
    ) -> None:
        copied: dict[int, SavedArray] = {}
        if same_moment:
            copied = same_moment._copied_arrays()
        room = _COPIED_BYTES
        extra_room = _EXTRA_BYTES
        for path in sorted(arrays, key=sizes.__getitem__):
            room -= sizes[path]
            copies = room >= 0
            if not copies and path in extra:
                extra_room -= sizes[path]
                copies = extra_room >= 0
            self.saved[path] = SavedArrays(arrays[path], str(path), copies, copied)

    def saved_arrays(self) -> dict[Path, SavedArrays]:
        return {path: saved for path, saved in self.saved.items() if type(saved) is SavedArrays}

    def _copied_arrays(self) -> dict[int, SavedArray]:
        arrays = (each for saved in self.saved_arrays().values() for each in saved.arrays)
        return {id(each.original()): each for each in arrays if each.has_copy}

    def entries(self) -> Iterator[tuple[Path, Saved, Variable]]:
        now = self._find(self._holders)
        for path, variable in now.items():
            if path in self.saved:
                yield path, self.saved[path], variable
            elif path not in self._paths and path[:-1] in self._holders:
                # The key or the attribute is new, so putting it back means deleting it.
                yield path, SavedReference(UNSET), variable
        # These have been deleted, and can be put back if their holder is still there.
        for path in self.saved.keys() - now.keys():
            holder = now.get(Path(path[:-1]))
            if holder is None:
                continue
            items = self._dict_in(holder.get(), was_holder=True)
            if items is not None:
                yield path, self.saved[path], Variable(path[-1], items)
