"""Saves the contents of a list, dict, deque or set, and puts them back into the same object."""

import weakref
from collections import defaultdict, deque
from collections.abc import Sequence, Sized
from typing import cast

from torch import Tensor

from keepstep._containers.arrays import is_array
from keepstep._containers.walker import COLLECTIONS
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.held import Replaceable
from keepstep._step.state.values.refusing import Unreadable
from keepstep._step.state.values.variables import Variable
from keepstep._step.state.values.watcher import Saved, is_same

# A subclass may hold more than its items, so a healthy batch saves only these very classes.
PLAIN_COLLECTIONS = frozenset({list, dict, defaultdict, deque, set})
# So many items are saved from the end of a list that may be a data set.
END_OF_A_LIST = 64

# Large tensors are looked for among so many items.
_SEARCHED_ITEMS = 64


class _LargeItem:
    """Stands for an item that is or holds a large tensor.

    All snapshots of a collection share it, so that each finds the item once another has taken it out.
    """

    def __init__(self, item: object, tensor: Tensor) -> None:
        self.id = id(item)
        # The tensor lives at least as long as the item, which may allow no weak reference.
        self.tensor = weakref.ref(tensor)
        self.copy: Replaceable | None = None
        # This is set once a restore may have taken the item out of its collection.
        self.item: object = None

    def brought_back(self, label: str) -> object:
        if self.item is not None:
            return self.item
        tensor = self.tensor()
        if id(tensor) == self.id:
            return tensor
        if self.copy:
            return self.copy.tensor()
        return Unreadable(f"it reads and drops a large tensor in {label}")


_large_items_by_id = weakref.WeakValueDictionary[int, _LargeItem]()


def _large_item_for(item: object, tensor: Tensor) -> _LargeItem:
    large = _large_items_by_id.get(id(item))
    if large is None or large.tensor() is not tensor:
        large = _LargeItem(item, tensor)
        _large_items_by_id[id(item)] = large
    return large


def large_tensor_in(item: object) -> Tensor | None:
    """Returns the item if it is a large tensor, or else one that it holds directly."""
    values: Sequence[object] = [item]
    if issubclass(type(item), (tuple, list, dict)) and len(cast(Sized, item)) <= _SEARCHED_ITEMS:
        values = COLLECTIONS.values(item)
    for value in values:
        if is_array(value) and isinstance(value, Tensor) and value.numel() > SMALL:
            return value
    return None


def _ids(items: list[object]) -> list[int]:
    return list(map(id, items))


class SavedCollection(Saved):
    """The contents of one collection. It keeps alive no large tensor that the step drops from it."""

    def __init__(self, collection: object, label: str, start: int = 0, holds_all: bool = False) -> None:
        """Of a list, it saves the items from `start` on. With `holds_all` it holds large tensors too."""
        self.label = label
        self.start = start
        self._id = id(collection)
        self._class = type(collection)
        self._keys = self._keys_of(collection)
        self._items = self._items_of(collection)
        self._ids = _ids(self._items)
        self._large: dict[int, _LargeItem] = {}
        if not holds_all and any(
            large_tensor_in(item) is not None for item in self._items[-_SEARCHED_ITEMS:]
        ):
            self._let_go_of_large_items(collection)
        # The collection would keep its large items alive after the step has replaced it.
        self.original: object = None
        if not self._large:
            self.original = collection

    def is_original(self, value: object) -> bool:
        return id(value) == self._id and type(value) is self._class

    def has_changed(self, value: object) -> bool:
        if not self.is_original(value):
            return True
        return not self._has_items(self._items_of(value)) or not is_same(self._keys, self._keys_of(value))

    def is_like(self, other: "SavedCollection") -> bool:
        """Returns whether the collection was left alone between the two snapshots."""
        return other._has_items_with(self._ids) and is_same(self._keys, other._keys)

    def is_edited_in(self, collection: object) -> bool:
        """Returns whether it has been changed in another way than by appending to a list."""
        items = self._items_of(collection)
        if type(collection) is list:
            del items[len(self._items) :]
        return not self._has_items(items)

    def restore(self, variable: Variable) -> None:
        if self.original is not None:
            variable.set(self.original)
        collection = variable.get()
        if not self.is_original(collection) or not self.has_changed(collection):
            return
        items = self._items_to_restore(collection)
        if type(collection) is list:
            collection[self.start :] = items
        elif isinstance(collection, dict):
            COLLECTIONS.refill(collection, dict(zip(self._keys, items, strict=True)))
        else:
            COLLECTIONS.refill(collection, dict(enumerate(items)))

    def _keys_of(self, collection: object) -> tuple[object, ...]:
        if isinstance(collection, dict):
            return tuple(collection)
        return ()

    def _items_of(self, collection: object) -> list[object]:
        if type(collection) is list:
            return collection[self.start :]
        return COLLECTIONS.values(collection)

    def _has_items(self, items: list[object]) -> bool:
        return self._has_items_with(_ids(items))

    def _has_items_with(self, ids: list[int]) -> bool:
        """If a large item has been freed, a new one may have got its id."""
        return ids == self._ids and all(large.tensor() is not None for large in self._large.values())

    def _let_go_of_large_items(self, collection: object) -> None:
        for index, item in enumerate(self._items):
            tensor = large_tensor_in(item)
            if tensor is not None:
                self._large[index] = _large_item_for(item, tensor)
                self._items[index] = None
        # A full deque is a queue of earlier batches. The step drops its oldest, which a redo will need.
        if type(collection) is deque and len(collection) == collection.maxlen and 0 in self._large:
            oldest = collection[0]
            if type(oldest) is Tensor and not oldest.requires_grad:
                self._large[0].copy = Replaceable(oldest)

    def _items_to_restore(self, collection: object) -> list[object]:
        # What is there now is kept, since this snapshot or that of a later batch may put it in again.
        for item in self._items_of(collection):
            large = _large_items_by_id.get(id(item))
            if large and large.tensor() is large_tensor_in(item):
                large.item = item
        items = list(self._items)
        for index, large in self._large.items():
            items[index] = large.brought_back(self.label)
        return items
