"""The tensors or arrays of one variable as they were, held only weakly."""

import weakref
from contextlib import ExitStack
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from keepstep._containers.arrays import is_array, size_in_bytes
from keepstep._errors import BatchError
from keepstep._step.state.batch.fields import is_dense
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.variables import Variable
from keepstep._tensors import version

MOST_ITEMS = 32  # A longer container is a data set or a log.
SMALL = 4095  # elements of a tensor that is cheap to copy
COPIED_BYTES = 2**20  # for each batch

_SCALARS = (int, float, str, Enum, Number, torch.Size, torch.dtype, torch.device, type(None))


def refuse(problem: str, *_: object) -> NoReturn:
    raise BatchError(
        f"Cannot redo the step: {problem}. Pass what the step needs in the batch, or keep it in the model."
    )


def is_scalar(value: object) -> bool:
    """Or a key that is made of them, such as a shape."""
    if type(value) is tuple and len(value) <= MOST_ITEMS:
        return all(map(is_scalar, value))
    return issubclass(type(value), _SCALARS)


def arrays_in(value: Any) -> list[Any]:
    """Of a value that is an array, or a short tuple or list of them, as an LSTM's state is."""
    items = [value]
    if type(value) in (tuple, list) and len(value) <= MOST_ITEMS:
        items = list(value)
    if all(is_array(each) and not issubclass(type(each), nn.UninitializedBuffer) for each in items):
        return items
    return []


class Gone:
    """Stands where a tensor was that cannot be put back. A step may replace or drop it, but not read it.

    It is no tensor itself, so that saving the state around it does not count as reading it.
    """

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def _refuse(self, *_: object) -> NoReturn:
        refuse(self._problem)

    __getattr__ = __getitem__ = __iter__ = __len__ = __neg__ = __pow__ = __matmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = tree_leaves((args, kwargs))
        next(each for each in leaves if type(each) is Gone)._refuse()


class _SavedArray:
    """Without a copy, it can only notice a change."""

    def __init__(self, array: Any, copies: bool) -> None:
        self.original = weakref.ref(array)
        self.size = size_in_bytes(array)
        self.copy: Any = None
        if isinstance(array, Tensor):
            self._device = array.device
            self._version = version(array)
            self._had_graph = array.requires_grad
            if copies and is_dense(array):
                self.copy = HostCopy(array.as_subclass(Tensor))
        elif copies:
            self.copy = array.copy()

    def has_been_written_to(self) -> bool:
        array = self.original()
        return isinstance(array, Tensor) and version(array) != self._version

    def is_as_it_was(self) -> bool:
        array = self.original()
        if array is None:
            return False
        if isinstance(array, Tensor):
            return bool(self.copy.equals(array.as_subclass(Tensor)))
        return bool(array.shape == self.copy.shape and array.tobytes() == self.copy.tobytes())

    def _made_anew(self, label: str) -> Any:
        if not isinstance(self.copy, HostCopy):
            return self.copy.copy()
        tensor = self.copy.values.to(self._device, copy=True)
        if not self._had_graph:
            return tensor
        # A gradient would end here, and not reach the weights that it did before.
        problem = f"{label} has been replaced, and its gradient is needed"
        tensor.requires_grad_().register_hook(partial(refuse, problem))
        return tensor.clone()

    def restored(self, present: list[Any], label: str) -> Any:
        """It writes to the original only if that is still among the `present` arrays of its variable."""
        array = self.original()
        if self.is_as_it_was():
            return array
        if array is None or array.shape != self.copy.shape or all(each is not array for each in present):
            return self._made_anew(label)
        if isinstance(array, Tensor):
            self.copy.write_to(array)
        else:
            array[...] = self.copy
        return array


class SavedValue:
    def __init__(self, value: Any, copies: bool, label: str) -> None:
        self.label = label
        self._arrays = [_SavedArray(each, copies) for each in arrays_in(value)]
        self._kind: type = type(value)
        self.has_copies = all(each.copy is not None for each in self._arrays)
        self._was_written_to = False

    def copy_of(self, tensor: Tensor) -> HostCopy | None:
        return next((each.copy for each in self._arrays if each.original() is tensor), None)

    def is_in(self, value: Any) -> bool:
        return list(map(id, arrays_in(value))) == [id(each.original()) for each in self._arrays]

    def has_been_written_to(self) -> bool:
        return self._was_written_to or any(each.has_been_written_to() for each in self._arrays)

    def note_writes(self) -> None:
        """Before the tensors may be freed."""
        self._was_written_to = self.has_been_written_to()

    def is_touched_in(self, value: Any) -> bool:
        """Whether it has been written to or replaced. It reads no values, and so does not sync."""
        return self.has_been_written_to() or not self.is_in(value)

    def is_renewed_in(self, value: Any) -> bool:
        """Only at the same size. A cache for another size is rightly left as it is by a part."""
        sizes = list(map(size_in_bytes, arrays_in(value)))
        return sizes == [each.size for each in self._arrays] and self.is_touched_in(value)

    def has_changed(self, value: Any) -> bool:
        if not self.is_in(value):
            return True
        return self.has_copies and not all(each.is_as_it_was() for each in self._arrays)

    def _put(self, place: Variable, arrays: list[Any]) -> None:
        """A list stays the same list, since a hook may hold it too."""
        value = place.get()
        if self._kind is list and type(value) is list:
            value[:] = arrays
        elif self._kind in (tuple, list):
            place.set(self._kind(arrays))
        else:
            place.set(arrays[0])

    def restore(self, place: Variable) -> None:
        present = arrays_in(place.get())
        if self._arrays or present:
            self._put(place, [each.restored(present, self.label) for each in self._arrays])

    def forbid_reading(self, place: Variable, after_call: ExitStack) -> None:
        """Raises BatchError if the call reads what has been freed, or any of a value that has copies."""
        problem = f"it reads and replaces {self.label}, which is too large to be copied"
        if self.has_copies:
            problem = (
                f"state that cannot be put back keeps it from making {self.label} anew, as it did at first"
            )
        stand_in = Gone(problem)
        found = Aside(place)

        def take_back() -> None:
            if any(each is stand_in for each in tree_leaves(place.get())):
                found.put_back()

        after_call.callback(take_back)
        left = [None if self.has_copies else each.original() for each in self._arrays]
        self._put(place, [stand_in if each is None else each for each in left])


class Aside:
    """What a variable holds now, while a replay puts something else there."""

    def __init__(self, place: Variable, copies: bool = False) -> None:
        self._place = place
        self._value = place.get()
        self._items = list(self._value) if type(self._value) is list else None
        self._saved = SavedValue(self._value, True, "") if copies and arrays_in(self._value) else None

    def put_back(self) -> None:
        self._place.set(self._value)
        if self._items is not None:
            self._value[:] = self._items
        if self._saved and self._saved.has_copies:
            self._saved.restore(self._place)
