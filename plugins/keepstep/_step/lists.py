"""The lists, dicts, deques and sets that the model and the trainer hold as attributes."""

import copy
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

COLLECTIONS = frozenset({list, dict, defaultdict, deque, set})
_REGISTRIES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_external_params")
_KEPT_ITEMS = 64  # A longer collection may be a data set, which would take too long to copy for each batch.


def collections_of(keepers: Sequence[object]) -> dict[str, Any]:
    """With the lists in their dicts. The model is the first, and goes unnamed."""
    found = {}
    for place, keeper in enumerate(keepers):
        for name, value in vars(keeper).items():
            if type(value) in COLLECTIONS and not name.startswith("__") and name not in _REGISTRIES:
                found[f"{type(keeper).__name__}.{name}" if place else name] = value
    for name, items in small_dicts(found).items():
        found |= {f"{name}[{key!r}]": value for key, value in items.items() if type(value) is list}
    return found


def small_dicts(collections: dict[str, Any]) -> dict[str, dict[Any, Any]]:
    found = collections.items()
    return {name: each for name, each in found if isinstance(each, dict) and len(each) <= _KEPT_ITEMS}


def _ids(collection: Any) -> list[int]:
    return list(map(id, collection.values() if isinstance(collection, dict) else collection))


class _Saved(NamedTuple):
    name: str
    collection: Any
    contents: Any
    start: int = 0  # of a list, the first index that is saved

    def now(self) -> Any:
        return self.collection[self.start :] if self.start else self.collection

    def restore(self) -> None:
        if _ids(self.now()) == _ids(self.contents):
            return
        if type(self.collection) is list:
            self.collection[self.start :] = self.contents
            return
        self.collection.clear()
        if type(self.collection) is deque:
            self.collection.extend(self.contents)
        else:
            self.collection.update(self.contents)


class Collections:
    """Their contents as they were. Of a long list it keeps the end, and of another long one nothing."""

    def __init__(self, keepers: Sequence[object], since: "Collections | None" = None) -> None:
        """`since` may be restored before this one, so this keeps all that it would take away."""
        earlier = since._saved if since else {}
        self._saved: dict[int, _Saved] = {}
        for name, each in collections_of(keepers).items():
            if type(each) is list:
                start = max(0, len(each) - _KEPT_ITEMS)
                if id(each) in earlier:
                    start = min(start, earlier[id(each)].start)
                self._saved[id(each)] = _Saved(name, each, each[start:], start)
            elif len(each) <= _KEPT_ITEMS or id(each) in earlier:
                self._saved[id(each)] = _Saved(name, each, copy.copy(each))

    def restore(self) -> None:
        for each in self._saved.values():
            each.restore()

    def redo(self, earlier: "Collections") -> None:
        """Restores those that were changed between an earlier state and this one."""
        for key, each in self._saved.items():
            if key in earlier._saved and _ids(earlier._saved[key].contents) != _ids(each.contents):
                each.restore()

    def edited(self) -> str:
        """Names one, other than a dict, that has been changed in another way than by appending to a list."""
        for each in self._saved.values():
            now = _ids(each.now())
            if type(each.collection) is list:
                del now[len(each.contents) :]
            if not isinstance(each.collection, dict) and now != _ids(each.contents):
                return each.name
        return ""
