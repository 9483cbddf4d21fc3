"""Reaches the tensors in an object of a class that keepstep does not know, such as a graph or a cache."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from keepstep._containers.arrays import Array, is_array
from keepstep._containers.kinds import Children, is_tuple, maker_of
from keepstep._containers.walker import OBJECTS, breadth_first

Kept = TypeVar("Kept")

_SCALARS = (str, int, float, type(None))
# Past these limits an object is taken for a part of the program, and is left as it is.
_DEPTH = 8
_MOST_OBJECTS = 4096


class _Link(NamedTuple):
    """Stands for a container or an array, by its id."""

    key: int
    is_weak: bool = False


class _Recipe(NamedTuple):
    """Says how to make one container again."""

    cls: type
    make_empty: Callable[[], object]
    children: Children


class _Contents:
    """What an object holds at any depth, by id. It is empty for an object that goes past the limits."""

    def __init__(self, root: object) -> None:
        self.arrays: dict[int, Array] = {}
        self.containers: dict[int, object] = {}
        self.children: dict[int, Children] = {}
        self._depths = {id(root): 0}
        self._is_too_large = False
        breadth_first([root], self._visit)
        if self._is_too_large:
            self.arrays.clear()
            self.containers.clear()
            self.children.clear()

    def _visit(self, value: object) -> list[object]:
        depth = self._depths[id(value)]
        if depth >= _DEPTH or len(self._depths) > _MOST_OBJECTS:
            self._is_too_large = True
            return []
        if is_array(value):
            self.arrays[id(value)] = value
            return []
        children = OBJECTS.children(value, limit=_MOST_OBJECTS)
        if children is None:
            return []
        self.containers[id(value)] = value
        self.children[id(value)] = children
        unseen = []
        for child in children.values():
            if not isinstance(child, _SCALARS) and id(child) not in self._depths:
                self._depths[id(child)] = depth + 1
                unseen.append(child)
        return unseen


class TakenApart(Generic[Kept]):
    """A snapshot of an object's structure, from which it can be refilled or made again.

    What holds no array is kept by reference and left alone, such as an image or a tokenizer.
    """

    def __init__(self, root: object, keep: Callable[[Array], Kept | None]) -> None:
        """`keep` gives what stands for a tensor or an array, or None to keep that by reference too."""
        contents = _Contents(root)
        self._is_released = False
        self._kept: dict[int, Kept] = {}
        for key, array in contents.arrays.items():
            kept = keep(array)
            if kept is not None:
                self._kept[key] = kept
        self._objects = contents.containers
        self._parents: dict[int, list[int]] = defaultdict(list)
        self._recipes: dict[int, _Recipe] = {}
        for key, container in contents.containers.items():
            children = {name: self._link(child, key) for name, child in contents.children[key].items()}
            self._recipes[key] = _Recipe(type(container), maker_of(container), children)
        self._root = self._link(root, None)
        # These containers are left alone, unless the step puts an array into them.
        self._without_arrays = contents.children
        self._include(self._kept)

    @property
    def holds_arrays(self) -> bool:
        return type(self._root) is _Link and self._root.key not in self._without_arrays

    def current(self) -> object:
        """Returns the object in whatever state it is. After `release`, `put_together` must come first."""
        if type(self._root) is _Link:
            return self._objects[self._root.key]
        return self._root

    def release(self) -> None:
        """Lets go of the object. From now on it is left alone, and `put_together` makes another."""
        self._notice_new_arrays()
        self._is_released = True
        self._objects = {key: self._objects[key] for key in self._without_arrays}

    def put_together(self, array_for: Callable[[Kept], object]) -> object:
        """Returns the object in its earlier state, with `array_for(kept)` in the place of each array."""
        self._notice_new_arrays()
        made = {key: array_for(kept) for key, kept in self._kept.items()}
        for key in self._without_arrays:
            made[key] = self._objects[key]
        # All containers must exist before any is filled, since they may refer to each other in a circle.
        mutable = [
            key for key, recipe in self._recipes.items() if key not in made and not is_tuple(recipe.cls)
        ]
        for key in mutable:
            if key in self._objects:
                made[key] = self._objects[key]
            else:
                made[key] = self._recipes[key].make_empty()
        for key in mutable:
            children = self._recipes[key].children
            OBJECTS.refill(made[key], {name: self._resolved(child, made) for name, child in children.items()})
        root = self._resolved(self._root, made)
        self._objects = made
        return root

    def _link(self, value: object, parent: int | None) -> object:
        if id(value) in self._kept or id(value) in self._objects:
            if parent is not None:
                self._parents[id(value)].append(parent)
            return _Link(id(value))
        if type(value) is weakref.ref and id(value()) in self._objects:
            return _Link(id(value()), is_weak=True)
        return value

    def _include(self, keys: Iterable[int]) -> None:
        """From now on these are put back, and so is all that holds them."""
        pending = list(keys)
        while pending:
            key = pending.pop()
            self._without_arrays.pop(key, None)
            pending += self._parents.pop(key, ())

    def _notice_new_arrays(self) -> None:
        """A cache or a recurrent state may be empty until the first pass fills it."""
        if self._is_released:
            return
        filled = []
        for key, children in self._without_arrays.items():
            container = self._objects[key]
            if not OBJECTS.has_children(container, children) and _Contents(container).arrays:
                filled.append(key)
        self._include(filled)

    def _resolved(self, value: object, made: dict[int, object]) -> object:
        """A tuple cannot be filled later, so it is made when it is first needed."""
        if type(value) is not _Link:
            return value
        if value.key not in made:
            recipe = self._recipes[value.key]
            items = [self._resolved(child, made) for child in recipe.children.values()]
            made[value.key] = tuple.__new__(recipe.cls, items)
        if value.is_weak:
            return weakref.ref(made[value.key])
        return made[value.key]
