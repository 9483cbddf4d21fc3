"""The contents of one list, dict, deque or set as they were."""

import weakref
from collections import deque
from collections.abc import Iterable, Sized
from typing import Any, cast

from torch import Tensor

from keepstep._containers.arrays import is_array
from keepstep._step.state.values.arrays import SMALL, Gone
from keepstep._step.state.values.held import Replaceable

_SEARCHED = 64  # items, in which large tensors are looked for


class _Large:
    """Stands for an item in all saves of its collection, so that each finds what another has kept."""

    def __init__(self, item: object, tensor: Tensor) -> None:
        self.id = id(item)
        self.tensor = weakref.ref(tensor)  # It lives at least as long as the item.
        self.copy: Replaceable | None = None
        self.item: object = None  # once a restore may have taken it out of the collection


_stand_ins = weakref.WeakValueDictionary[int, _Large]()  # by the ids of their items


def _stand_in_for(item: object, tensor: Tensor) -> _Large:
    large = _stand_ins.get(id(item))
    if large is None or large.tensor() is not tensor:
        large = _stand_ins[id(item)] = _Large(item, tensor)
    return large


def _items(collection: Any, start: int = 0) -> list[Any]:
    if isinstance(collection, dict):
        return list(collection.values())
    return collection[start:] if start else list(collection)


def large_tensor_in(item: object) -> Tensor | None:
    """The item itself, or one of its own values."""
    values: Iterable[object] = [item]
    if issubclass(type(item), tuple | list | dict) and len(cast(Sized, item)) <= _SEARCHED:
        values = _items(item)
    for each in values:
        if issubclass(type(each), Tensor) and is_array(each) and cast(Tensor, each).numel() > SMALL:
            return cast(Tensor, each)
    return None


def refill(collection: Any, contents: Any) -> None:
    """Of a dict from a dict, and of any other from a list."""
    collection.clear()
    if isinstance(collection, dict):
        # A Counter's `update` would add.
        for key, value in contents.items():
            collection[key] = value
    elif isinstance(collection, set):
        collection.update(contents)
    else:
        collection.extend(contents)


class SavedCollection:
    """Its contents as they were. It keeps alive no large tensor that the step drops, as an activation."""

    def __init__(self, name: str, collection: Any, start: int = 0) -> None:
        """Of a list, it saves the items from the index `start` on."""
        self.name = name
        self.start = start
        self._keys = list(collection) if isinstance(collection, dict) else []
        self._items = _items(collection, start)
        self._ids = list(map(id, self._items))
        self._large: dict[int, _Large] = {}  # by index, for the items that are not held
        if any(large_tensor_in(each) is not None for each in self._items[-_SEARCHED:]):
            self._let_go_of_large_items()
        # A full deque is a queue of earlier batches. The step drops its oldest, which a redo will need.
        is_queue = type(collection) is deque and len(collection) == collection.maxlen
        if is_queue and 0 in self._large:
            oldest = collection[0]
            if type(oldest) is Tensor and not oldest.requires_grad:
                self._large[0].copy = Replaceable(oldest)
        # It is None if the collection itself would keep them alive after the step has replaced it.
        self.original = None if self._large else collection

    def _let_go_of_large_items(self) -> None:
        for index, item in enumerate(self._items):
            if (tensor := large_tensor_in(item)) is not None:
                self._large[index] = _stand_in_for(item, tensor)
                self._items[index] = None

    def _contents(self, collection: Any) -> list[Any]:
        # What is there now is kept, since this save or that of a later batch may put it in again.
        for item in _items(collection, self.start):
            if (large := _stand_ins.get(id(item))) and large.tensor() is large_tensor_in(item):
                large.item = item
        contents = list(self._items)
        for index, large in self._large.items():
            contents[index] = self._item_of(large)
        return contents

    def _item_of(self, large: _Large) -> object:
        if large.item is not None:
            return large.item
        if id(tensor := large.tensor()) == large.id:
            return tensor
        if large.copy:
            return large.copy.tensor()
        return Gone(f"it reads and drops a large tensor in {self.name}")

    def _has_ids(self, ids: list[int]) -> bool:
        """A new item may have got the id of one that has been freed."""
        return ids == self._ids and all(each.tensor() is not None for each in self._large.values())

    def is_in(self, collection: Any) -> bool:
        return self._has_ids(list(map(id, _items(collection, self.start))))

    def is_like(self, other: "SavedCollection") -> bool:
        return other._has_ids(self._ids)

    def is_edited_in(self, collection: Any) -> bool:
        """Whether it has been changed in another way than by appending to a list."""
        now = _items(collection, self.start)
        if type(collection) is list:
            del now[len(self._items) :]
        return not self._has_ids(list(map(id, now)))

    def restore(self, collection: Any) -> None:
        if self.is_in(collection):
            return
        contents = self._contents(collection)
        if type(collection) is list:
            collection[self.start :] = contents
        elif isinstance(collection, dict):
            refill(collection, dict(zip(self._keys, contents, strict=True)))
        else:
            refill(collection, contents)
