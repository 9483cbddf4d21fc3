"""The values outside the model as they were at one moment."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Sequence, Sized
from typing import cast

from torch import nn

from keepstep._containers.arrays import size_in_bytes
from keepstep._step.state.model.modules import is_metric
from keepstep._step.state.outside.reach import LONGEST_COLLECTION
from keepstep._step.state.outside.search import Places
from keepstep._step.state.rng.own_generators import is_generator
from keepstep._step.state.values.arrays import SavedArrays, arrays_in
from keepstep._step.state.values.collections import END_OF_A_LIST, PLAIN_COLLECTIONS, SavedCollection
from keepstep._step.state.values.places import Path, SavedPlaces
from keepstep._step.state.values.variables import Variable
from keepstep._step.state.values.watcher import SavedGenerator

_COLLECTIONS = PLAIN_COLLECTIONS | {Counter, OrderedDict}


def _metrics_in(module: nn.Module) -> list[nn.Module]:
    """Returns a metric itself, or those of a MetricCollection."""
    if isinstance(module, nn.ModuleDict):
        return [child for child in module.children() if is_metric(child)]
    if is_metric(module):
        return [module]
    return []


class OutsideSnapshot(SavedPlaces):
    """Saves collections and random generators too, besides scalars and arrays."""

    def __init__(
        self,
        places: Places,
        of_step: Callable[[], Sequence[object]],
        extra: Container[Path],
        same_moment: SavedPlaces | None = None,
    ) -> None:
        """`of_step` gives what the running batch's step holds besides the model."""
        # These are only listed here, and are saved with the model's.
        self.metrics: list[nn.Module] = []
        self._places = places
        self._of_step = of_step
        super().__init__(extra, same_moment)

    def contents(self) -> set[object]:
        """Returns the keys of the variables, and the ids of the values that it has just saved whole."""
        found: set[object] = set()
        for path, variable in self._find(()).items():
            found.add(variable.key)
            value = variable.get()
            saved = self.saved.get(path)
            if isinstance(saved, SavedArrays) and saved.has_copies:
                found.update(map(id, arrays_in(value)))
            elif isinstance(saved, SavedCollection) and len(cast(Sized, value)) <= LONGEST_COLLECTION:
                found.add(id(value))
            elif path in self._holders:
                found.add(id(self._places.dict_in(value)))
        return found

    def _find(self, holders: Container[Path]) -> dict[Path, Variable]:
        return self._places.find(self._of_step(), holders)

    def _dict_in(self, value: object, was_holder: bool) -> dict[object, object] | None:
        return self._places.dict_in(value, was_holder)

    def _size_of_arrays(self, value: object) -> int | None:
        # A list is saved as a collection, and each of its arrays has a place of its own.
        if type(value) is list:
            return None
        arrays = arrays_in(value)
        # An activation does not outlive its step, and a weight is not changed by it.
        if not arrays or any(getattr(array, "requires_grad", False) for array in arrays):
            return None
        return sum(map(size_in_bytes, arrays))

    def _save_other(self, path: Path, value: object) -> None:
        cls = type(value)
        if cls in _COLLECTIONS:
            length = len(cast(Sized, value))
            if length <= LONGEST_COLLECTION:
                self.saved[path] = SavedCollection(value, str(path))
            elif cls is list:
                self.saved[path] = SavedCollection(value, str(path), start=length - END_OF_A_LIST)
        elif issubclass(cls, nn.Module):
            self.metrics += _metrics_in(cast(nn.Module, value))
        elif is_generator(cls):
            self.saved[path] = SavedGenerator(value)
