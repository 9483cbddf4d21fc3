"""The lists, dicts, deques and sets that the model and the trainer hold as attributes."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from keepstep._step.state.values.collections import SavedCollection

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


class Collections:
    """Their contents as they were. Of a long list it keeps the end, and of another long one nothing."""

    def __init__(self, keepers: Sequence[object], since: "Collections | None" = None) -> None:
        """`since` may be restored before this one, so this keeps all that it would take away."""
        self._keepers = keepers
        earlier = since._saved if since else {}
        self._saved: dict[int, SavedCollection] = {}
        for name, each in collections_of(keepers).items():
            if type(each) is list:
                start = max(0, len(each) - _KEPT_ITEMS)
                if id(each) in earlier:
                    start = min(start, earlier[id(each)].start)
                self._saved[id(each)] = SavedCollection(name, each, start)
            elif len(each) <= _KEPT_ITEMS or id(each) in earlier:
                self._saved[id(each)] = SavedCollection(name, each)

    def _present(self) -> Iterator[tuple[int, SavedCollection, Any]]:
        """Those that are still there, each with its id and what was saved of it."""
        now = collections_of(self._keepers)
        for key, saved in self._saved.items():
            collection = now.get(saved.name) if saved.original is None else saved.original
            if id(collection) == key:
                yield key, saved, collection

    def restore(self) -> None:
        for _, saved, collection in self._present():
            saved.restore(collection)

    def redo(self, earlier: "Collections") -> None:
        """Restores those that were changed between an earlier state and this one."""
        for key, saved, collection in self._present():
            if key in earlier._saved and not saved.is_like(earlier._saved[key]):
                saved.restore(collection)

    def edited(self) -> str:
        """Names one, other than a dict, that has been changed in another way than by appending to a list."""
        for _, saved, collection in self._present():
            if not isinstance(collection, dict) and saved.is_edited_in(collection):
                return saved.name
        return ""
