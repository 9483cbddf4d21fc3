"""The values outside the model as they were at one moment."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterator
from typing import Any

from torch import nn

from keepstep._containers.arrays import size_in_bytes
from keepstep._step.state.model.collections import COLLECTIONS
from keepstep._step.state.model.modules import is_metric
from keepstep._step.state.outside.reach import LONGEST_COLLECTION
from keepstep._step.state.outside.search import Places
from keepstep._step.state.rng.own_generators import generator_restorer, is_generator
from keepstep._step.state.values.arrays import COPIED_BYTES, SavedValue, arrays_in, is_scalar
from keepstep._step.state.values.collections import SavedCollection
from keepstep._step.state.values.places import Path
from keepstep._step.state.values.variables import UNSET, Variable

_COLLECTIONS = COLLECTIONS | {Counter, OrderedDict}
END_OF_A_LIST = 64  # the items that are saved of a list that may be a data set
_LARGE_BYTES = 2**24  # for each batch


class Saved:
    """What one place held."""

    def has_changed(self, value: Any) -> bool:
        """It may sync the device."""
        raise NotImplementedError

    def is_touched(self, value: Any) -> bool:
        """Like `has_changed`, with no sync. It misses a write through `.data` or NumPy."""
        return self.has_changed(value)

    def restore(self, place: Variable) -> None:
        raise NotImplementedError


class SavedScalar(Saved):
    def __init__(self, value: object) -> None:
        self._value = value

    def has_changed(self, value: Any) -> bool:
        if value is self._value:
            return False
        return not (type(value) is type(self._value) and is_scalar(value) and value == self._value)

    def restore(self, place: Variable) -> None:
        place.set(self._value)


class SavedArrays(Saved):
    def __init__(self, value: Any, copies: bool, label: str) -> None:
        self.value = SavedValue(value, copies, label)

    def has_changed(self, value: Any) -> bool:
        if self.value.has_copies:
            return self.value.has_changed(value)
        return self.is_touched(value)

    def is_touched(self, value: Any) -> bool:
        return self.value.is_touched_in(value)

    def restore(self, place: Variable) -> None:
        if self.value.has_copies:
            self.value.restore(place)


class SavedItems(Saved):
    def __init__(self, collection: Any, label: str) -> None:
        start = 0
        if len(collection) > LONGEST_COLLECTION:
            start = len(collection) - END_OF_A_LIST
        self._items = SavedCollection(label, collection, start)
        self._kind = type(collection)
        self._id = id(collection)

    def _is_original(self, value: object) -> bool:
        return id(value) == self._id and type(value) is self._kind

    def has_changed(self, value: Any) -> bool:
        return not self._is_original(value) or not self._items.is_in(value)

    def restore(self, place: Variable) -> None:
        if self._items.original is not None:
            place.set(self._items.original)
        if self._is_original(place.get()):
            self._items.restore(place.get())


class SavedGenerator(Saved):
    """Its state cannot be compared cheaply, and putting it back does no harm."""

    def __init__(self, generator: object) -> None:
        self._restore = generator_restorer(generator)

    def has_changed(self, value: Any) -> bool:
        return True

    def is_touched(self, value: Any) -> bool:
        return False

    def restore(self, place: Variable) -> None:
        self._restore()


def _arrays_to_save(value: Any) -> list[Any]:
    """An activation does not outlive its step, and a weight is not changed by it."""
    if type(value) is list:
        return []
    arrays = arrays_in(value)
    if any(getattr(each, "requires_grad", False) for each in arrays):
        return []
    return arrays


def _metrics_in(module: nn.Module) -> list[nn.Module]:
    """A metric itself, or those of a MetricCollection."""
    if isinstance(module, nn.ModuleDict):
        return list(filter(is_metric, module.children()))
    return [module] if is_metric(module) else []


class SavedPlaces:
    """It refers to places by their paths, so that it keeps no object alive that the step replaces."""

    def __init__(
        self, places: Places, find: Callable[..., dict[Path, Variable]], large: Container[Path]
    ) -> None:
        """It copies the smallest arrays up to a limit, and beyond that those at the `large` paths."""
        self._places = places
        self._find = find
        self._saved: dict[Path, Saved] = {}
        self._holders: set[Path] = set()
        self._paths: set[Path] = set()
        self.metrics: list[nn.Module] = []  # which are saved with the model's
        arrays: list[tuple[int, Path, Any]] = []
        for path, place in find().items():
            self._paths.add(path)
            value = place.get()
            kind = type(value)
            if value is UNSET or is_scalar(value):
                self._saved[path] = SavedScalar(value)
            elif places.dict_in(value) is not None:
                self._holders.add(path)
            elif kind in _COLLECTIONS and (kind is list or len(value) <= LONGEST_COLLECTION):
                self._saved[path] = SavedItems(value, str(path))
            elif issubclass(kind, nn.Module):
                self.metrics += _metrics_in(value)
            elif is_generator(kind):
                self._saved[path] = SavedGenerator(value)
            elif found := _arrays_to_save(value):
                arrays.append((sum(map(size_in_bytes, found)), path, value))
        room = COPIED_BYTES
        room_for_large = _LARGE_BYTES
        for size, path, value in sorted(arrays, key=lambda each: each[0]):
            room -= size
            copies = room >= 0
            if not copies and path in large:
                room_for_large -= size
                copies = room_for_large >= 0
            self._saved[path] = SavedArrays(value, copies, str(path))

    def __iter__(self) -> Iterator[tuple[Path, Saved, Variable]]:
        """Each place as it is now, with what it held. A key or an attribute may have come or gone since."""
        now = self._find(self._holders)
        for path, place in now.items():
            if path in self._saved:
                yield path, self._saved[path], place
            elif path not in self._paths and path[:-1] in self._holders:
                yield path, SavedScalar(UNSET), place
        for path in self._saved.keys() - now.keys():
            holder = now.get(Path(path[:-1]))
            if holder and (items := self._places.dict_in(holder.get(), True)) is not None:
                yield path, self._saved[path], Variable(path[-1], items)

    def contents(self) -> set[object]:
        """The keys of the variables, and the ids of the values that it has just saved whole."""
        found: set[object] = set()
        for path, place in self._find().items():
            found.add(place.key)
            value = place.get()
            saved = self._saved.get(path)
            if isinstance(saved, SavedArrays) and saved.value.has_copies:
                found.update(map(id, arrays_in(value)))
            elif isinstance(saved, SavedItems) and len(value) <= LONGEST_COLLECTION:
                found.add(id(value))
            elif path in self._holders:
                found.add(id(self._places.dict_in(value)))
        return found

    def changed(self, may_sync: bool = True) -> dict[Path, Saved]:
        if may_sync:
            return {path: saved for path, saved, place in self if saved.has_changed(place.get())}
        return {path: saved for path, saved, place in self if saved.is_touched(place.get())}

    def restore(self, is_wanted: Callable[[Path, Any], bool]) -> dict[Path, Saved]:
        """Of the places whose path and value are wanted. Returns those that had changed."""
        changed = {}
        for path, saved, place in self:
            value = place.get()
            if is_wanted(path, value) and saved.has_changed(value):
                saved.restore(place)
                changed[path] = saved
        return changed
