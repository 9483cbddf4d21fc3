"""Reaches the tensors in an object of a class that keepstep does not know, such as a graph or a cache."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from keepstep._containers.holders import contents_of, fill, is_tuple, is_unchanged, maker_of

_SCALARS = (str, int, float, type(None))
# Past these limits a value is taken for a part of the program, and is left as it is.
_DEPTH = 8
_PARTS = 4096

_HUGE_BYTES = 2**28


class _Link(NamedTuple):
    """Stands for a holder or an array."""

    key: int
    is_weak: bool = False


class _Part(NamedTuple):
    kind: type
    make: Callable[[], Any]
    contents: dict[Any, Any]


class _Found(NamedTuple):
    """What an object holds at any depth. All keys are ids."""

    arrays: dict[int, Any]
    holders: dict[int, Any]
    contents: dict[int, dict[Any, Any]]


def is_array(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, Tensor):
        return not issubclass(kind, nn.Parameter)
    return (kind.__module__, kind.__name__) == ("numpy", "ndarray")


def size_in_bytes(array: Any) -> int:
    if isinstance(array, Tensor):
        return array.numel() * array.element_size()
    return int(array.nbytes)


def is_huge(array: Any) -> bool:
    """Too large to be one batch's own, as the features of a whole graph are."""
    return size_in_bytes(array) > _HUGE_BYTES


class TakenApart:
    """An object as it is now. What holds no array is kept by reference, such as an image or a tokenizer."""

    def __init__(self, root: object, keep: Callable[[Any], object | None]) -> None:
        """`keep` gives what stands for a tensor or an array, or None to keep that by reference too."""
        self._is_original = True  # until `release`
        self._kept: dict[int, object] = {}
        found = _explore(root)
        for key, array in found.arrays.items():
            if (stand_in := keep(array)) is not None:
                self._kept[key] = stand_in
        self._objects = found.holders
        self._held_by: dict[int, list[int]] = defaultdict(list)
        self._parts: dict[int, _Part] = {}
        for key, holder in found.holders.items():
            contents = {name: self._link(each, key) for name, each in found.contents[key].items()}
            self._parts[key] = _Part(type(holder), maker_of(holder), contents)
        self._root = self._link(root, None)
        # The contents of the holders that are left alone, unless the step puts an array into them.
        self._idle = found.contents
        self._take_charge_of(self._kept)

    def _link(self, value: object, holder: int | None) -> object:
        if id(value) in self._kept or id(value) in self._objects:
            if holder is not None:
                self._held_by[id(value)].append(holder)
            return _Link(id(value))
        if type(value) is weakref.ref and id(value()) in self._objects:
            return _Link(id(value()), is_weak=True)
        return value

    def _take_charge_of(self, keys: Iterable[int]) -> None:
        """From now on these are put back, and so is all that holds them."""
        pending = list(keys)
        while pending:
            key = pending.pop()
            self._idle.pop(key, None)
            pending += self._held_by.pop(key, ())

    def _notice_new_arrays(self) -> None:
        """A cache or a recurrent state may be empty until the first pass fills it."""
        if self._is_original:
            changed = [
                key for key, items in self._idle.items() if not is_unchanged(self._objects[key], items)
            ]
            self._take_charge_of(key for key in changed if _explore(self._objects[key]).arrays)

    @property
    def holds_arrays(self) -> bool:
        return type(self._root) is _Link and self._root.key not in self._idle

    def current(self) -> Any:
        """The object, in whatever state it is. After `release`, `put_together` must come first."""
        if type(self._root) is _Link:
            return self._objects[self._root.key]
        return self._root

    def release(self) -> None:
        """From now on the object itself is left alone, and `put_together` makes another."""
        self._notice_new_arrays()
        self._is_original = False
        self._objects = {key: self._objects[key] for key in self._idle}

    def put_together(self, array_for: Callable[[Any], object]) -> Any:
        """Gives the object its earlier state, with `array_for` of each stand-in."""
        self._notice_new_arrays()
        made = {key: array_for(stand_in) for key, stand_in in self._kept.items()}
        made |= {key: self._objects[key] for key in self._idle}
        mutable = {key: part for key, part in self._parts.items() if not (key in made or is_tuple(part.kind))}
        for key, part in mutable.items():
            made[key] = self._objects[key] if key in self._objects else part.make()
        for key, part in mutable.items():
            fill(made[key], {name: self._resolved(each, made) for name, each in part.contents.items()})
        root = self._resolved(self._root, made)
        self._objects = made
        return root

    def _resolved(self, value: Any, made: dict[int, Any]) -> Any:
        """A tuple cannot be filled later, so it is made when it is first needed."""
        if type(value) is not _Link:
            return value
        if value.key not in made:
            kind, _, contents = self._parts[value.key]
            made[value.key] = tuple.__new__(kind, [self._resolved(each, made) for each in contents.values()])
        if value.is_weak:
            return weakref.ref(made[value.key])
        return made[value.key]


def _explore(root: object) -> _Found:
    """It finds nothing in an object that goes past the limits."""
    found = _Found({}, {}, {})
    level = {id(root): root}
    seen = {id(root)}
    for _ in range(_DEPTH):
        below = {}
        for key, value in level.items():
            if is_array(value):
                found.arrays[key] = value
            elif (contents := contents_of(value, _PARTS)) is not None:
                found.holders[key] = value
                found.contents[key] = contents
                for each in contents.values():
                    if not isinstance(each, _SCALARS) and id(each) not in seen:
                        seen.add(id(each))
                        below[id(each)] = each
            if len(seen) > _PARTS:
                return _Found({}, {}, {})
        if not below:
            return found
        level = below
    return _Found({}, {}, {})
