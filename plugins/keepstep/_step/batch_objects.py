"""Reaches the tensors in an object of a class that keepstep does not know, such as a graph or a cache.

It reads and writes only instance dicts and built-in containers, so none of the object's own code runs.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

# A batch may refer to these, but they are no part of it.
_SHARED = (type, ModuleType, nn.Module, Optimizer, Dataset)
_SCALARS = (str, int, float, type(None))
# Past these limits a value is taken for a part of the program, and is left as it is.
_DEPTH = 8
_ITEMS = 4096

_HUGE_BYTES = 2**28


class _Link(NamedTuple):
    """Stands for a part or an array."""

    key: int
    is_weak: bool = False


class _Part(NamedTuple):
    kind: type
    contents: dict[Any, Any]


@functools.lru_cache(maxsize=256)
def _is_plain_class(kind: type) -> bool:
    """Whether an instance's dict is all there is to it."""
    if kind is SimpleNamespace:
        return True
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if issubclass(kind, _SHARED) or has_slots or hasattr(kind, "__del__"):
        return False
    try:
        # This refuses a class that has a base in C.
        return hasattr(object.__new__(kind), "__dict__")
    except Exception:
        return False


def _is_tuple(kind: type) -> bool:
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _contents(value: Any) -> dict[Any, Any] | None:
    kind: type = type(value)
    if kind is dict:
        return dict(value) if len(value) <= _ITEMS else None
    if kind is list or _is_tuple(kind):
        return dict(enumerate(value)) if len(value) <= _ITEMS else None
    if _is_plain_class(kind):
        return dict(vars(value))
    return None


def _is_array(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, Tensor):
        return not issubclass(kind, nn.Parameter)
    return (kind.__module__, kind.__name__) == ("numpy", "ndarray")


def is_huge(array: Any) -> bool:
    """Too large to be one batch's own, as the features of a whole graph are."""
    if isinstance(array, Tensor):
        return array.numel() * array.element_size() > _HUGE_BYTES
    return bool(array.nbytes > _HUGE_BYTES)


def _blank(kind: type) -> Any:
    if kind in (dict, list, SimpleNamespace):
        return kind()
    return object.__new__(kind)


def _fill(target: Any, contents: dict[Any, Any]) -> None:
    if type(target) is list:
        target[:] = contents.values()
        return
    items = target if type(target) is dict else vars(target)
    items.clear()
    items.update(contents)


class TakenApart:
    """An object as it is now. What holds no array is kept by reference, such as an image or a tokenizer."""

    def __init__(self, root: object, keep: Callable[[Any], object | None]) -> None:
        """`keep` gives what stands for a tensor or an array, or None to keep that by reference too."""
        self.kept: dict[int, object] = {}
        self._root = _Link(id(root))
        self._parts: dict[int, _Part] = {}
        self._objects: dict[int, Any] = {}
        found, holders = _explore(root)
        for key, value in found.items():
            if _is_array(value) and (stand_in := keep(value)) is not None:
                self.kept[key] = stand_in
        keys = list(self.kept)
        for key in keys:
            new = holders[key] - self._objects.keys()
            self._objects |= {holder: found[holder] for holder in new}
            keys += new
        for key, value in self._objects.items():
            contents = _contents(value) or {}
            self._parts[key] = _Part(type(value), {name: self._link(each) for name, each in contents.items()})

    def _link(self, value: object) -> object:
        if id(value) in self.kept or id(value) in self._objects:
            return _Link(id(value))
        if type(value) is weakref.ref and id(value()) in self._objects:
            return _Link(id(value()), is_weak=True)
        return value

    def current(self) -> Any:
        """The object, in whatever state it is. None after `release`."""
        return self._objects.get(self._root.key)

    def release(self) -> None:
        """From now on the object itself is left alone, and `put_together` makes another."""
        self._objects = {}

    def put_together(self, array_for: Callable[[Any], object]) -> Any:
        """Gives the object its earlier state, with `array_for` of each stand-in."""
        made = {key: array_for(stand_in) for key, stand_in in self.kept.items()}
        mutable = {key: part for key, part in self._parts.items() if not _is_tuple(part.kind)}
        for key, part in mutable.items():
            made[key] = self._objects[key] if key in self._objects else _blank(part.kind)
        for key, part in mutable.items():
            _fill(made[key], {name: self._resolved(each, made) for name, each in part.contents.items()})
        root = self._resolved(self._root, made)
        self._objects = made
        return root

    def _resolved(self, value: Any, made: dict[int, Any]) -> Any:
        """A tuple cannot be filled later, so it is made when it is first needed."""
        if type(value) is not _Link:
            return value
        if value.key not in made:
            kind, contents = self._parts[value.key]
            made[value.key] = tuple.__new__(kind, [self._resolved(each, made) for each in contents.values()])
        if value.is_weak:
            return weakref.ref(made[value.key])
        return made[value.key]


def _explore(root: object) -> tuple[dict[int, Any], dict[int, set[int]]]:
    """By id, all that the object holds, and the holders of each. Nothing if that goes past the limits."""
    found = {id(root): root}
    holders: dict[int, set[int]] = defaultdict(set)
    level = [root]
    for _ in range(_DEPTH):
        below = []
        for holder in level:
            for value in (_contents(holder) or {}).values():
                if isinstance(value, _SCALARS):
                    continue
                holders[id(value)].add(id(holder))
                if id(value) not in found:
                    found[id(value)] = value
                    below.append(value)
            if len(found) > _ITEMS:
                return {}, {}
        if not below:
            return found, holders
        level = below
    return {}, {}
