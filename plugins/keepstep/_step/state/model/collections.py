"""The lists, dicts, deques and sets that the model and the trainer hold as attributes."""

from collections.abc import Collection, Iterator, Sequence

from keepstep._step.state.values.collections import END_OF_A_LIST, PLAIN_COLLECTIONS, SavedCollection
from keepstep._step.state.values.variables import Variable, holding
from keepstep._step.state.values.watcher import Watcher

_REGISTRIES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_external_params")
# A longer collection may be a data set, which would take too long to copy for each batch.
_MOST_ITEMS = 64


def collections_of(owners: Sequence[object]) -> dict[str, Collection[object]]:
    """Returns them by name, with the lists in the dicts. The first owner is the model, and goes unnamed."""
    found = {}
    prefixes = ["", *(f"{type(owner).__name__}." for owner in owners[1:])]
    for prefix, owner in zip(prefixes, owners, strict=True):
        for name, value in vars(owner).items():
            if type(value) in PLAIN_COLLECTIONS and not name.startswith("__") and name not in _REGISTRIES:
                found[prefix + name] = value
    for name, items in small_dicts(found).items():
        found |= {f"{name}[{key!r}]": value for key, value in items.items() if type(value) is list}
    return found


def small_dicts(collections: dict[str, Collection[object]]) -> dict[str, dict[object, object]]:
    dicts = {name: each for name, each in collections.items() if isinstance(each, dict)}
    return {name: each for name, each in dicts.items() if len(each) <= _MOST_ITEMS}


class Collections(Watcher[int]):
    """Their contents as they were, by id. It keeps the end of a long list, and no other long collection."""

    def __init__(self, owners: Sequence[object], since: "Collections | None" = None) -> None:
        """`since` may be restored before this snapshot, which therefore keeps all that it would take away."""
        self._owners = owners
        self._saved: dict[int, SavedCollection] = {}
        earlier: dict[int, SavedCollection] = {}
        if since:
            earlier = since._saved
        for name, collection in collections_of(owners).items():
            key = id(collection)
            if type(collection) is list:
                start = max(0, len(collection) - END_OF_A_LIST)
                if key in earlier:
                    start = min(start, earlier[key].start)
                self._saved[key] = SavedCollection(collection, name, start)
            elif len(collection) <= _MOST_ITEMS or key in earlier:
                self._saved[key] = SavedCollection(collection, name)

    def entries(self) -> Iterator[tuple[int, SavedCollection, Variable]]:
        """The variables are new, since only the contents go back. A replaced attribute stays replaced."""
        now = collections_of(self._owners)
        for key, saved in self._saved.items():
            collection = saved.original
            if collection is None:
                collection = now.get(saved.label)
            if saved.is_original(collection):
                yield key, saved, holding(saved.label, collection)

    def restore(self) -> None:
        self.undo_changes()

    def redo(self, earlier: "Collections") -> None:
        """Restores those that were changed between an earlier snapshot and this one."""

        def was_changed(key: int, _: object) -> bool:
            return key in earlier._saved and not self._saved[key].is_like(earlier._saved[key])

        self.undo_changes(was_changed)

    def edited(self) -> str:
        """Names one, other than a dict, that has been changed in another way than by appending to a list."""
        for _, saved, variable in self.entries():
            collection = variable.get()
            if not isinstance(collection, dict) and saved.is_edited_in(collection):
                return saved.label
        return ""
