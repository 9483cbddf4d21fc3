"""Saves the tensors or arrays in a variable. It holds them only weakly, so that the user can free them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from keepstep._containers.arrays import Array, NumpyArray, is_array, size_in_bytes
from keepstep._step.state.values.host_copies import HostCopy, is_dense
from keepstep._step.state.values.refusing import Unreadable, refuse
from keepstep._step.state.values.variables import Variable
from keepstep._step.state.values.watcher import MOST_ITEMS, Saved
from keepstep._tensors import version

# A tensor of up to so many elements is cheap to copy for each batch.
SMALL = 4095


def arrays_in(value: object) -> list[Array]:
    """Returns the value if it is an array, or the items of a short tuple or list of them, as an LSTM has."""
    items: Sequence[object] = [value]
    if (type(value) is tuple or type(value) is list) and len(value) <= MOST_ITEMS:
        items = value
    arrays = []
    for item in items:
        if not is_array(item) or issubclass(type(item), nn.UninitializedBuffer):
            return []
        arrays.append(item)
    return arrays


class SavedArray:
    """One tensor or array. Without a copy, this can only notice that it has been replaced or written to."""

    def __init__(self, array: Array, has_copy: bool) -> None:
        self.original: weakref.ref[Array] = weakref.ref(array)
        self.size = size_in_bytes(array)
        self.has_copy = has_copy

    def has_been_written_to(self) -> bool:
        """This reads no values, so it misses a write through `.data` or NumPy."""
        return False

    def is_as_it_was(self) -> bool:
        """Returns whether the original is alive and equals the copy."""
        raise NotImplementedError

    def restored(self, present: list[Array], label: str) -> Array:
        """Returns an array with the saved values.

        The original is written to only if it is among the `present` arrays of its variable. Otherwise the
        step has moved it elsewhere, where its new values may be wanted.
        """
        array = self.original()
        if array is None:
            return self._made_anew(label)
        if self.is_as_it_was():
            return array
        if any(each is array for each in present) and self._write_back():
            return array
        return self._made_anew(label)

    def _write_back(self) -> bool:
        """Returns False if the original has another shape by now."""
        raise NotImplementedError

    def _made_anew(self, label: str) -> Array:
        raise NotImplementedError


class _SavedTensor(SavedArray):
    def __init__(self, tensor: Tensor, copies: bool) -> None:
        super().__init__(tensor, has_copy=copies and is_dense(tensor))
        self._tensor = weakref.ref(tensor)
        self._device = tensor.device
        self._version = version(tensor)
        self._had_graph = tensor.requires_grad
        self.copy: HostCopy | None = None
        if self.has_copy:
            self.copy = HostCopy(tensor.as_subclass(Tensor))

    def has_been_written_to(self) -> bool:
        tensor = self._tensor()
        return tensor is not None and version(tensor) != self._version

    def is_as_it_was(self) -> bool:
        tensor = self._tensor()
        return tensor is not None and self.copy is not None and self.copy.equals(tensor.as_subclass(Tensor))

    def _write_back(self) -> bool:
        tensor = self._tensor()
        if tensor is None or self.copy is None or tensor.shape != self.copy.shape:
            return False
        self.copy.write_to(tensor)
        return True

    def _made_anew(self, label: str) -> Tensor:
        assert self.copy is not None
        tensor = self.copy.values.to(self._device, copy=True)
        if not self._had_graph:
            return tensor
        # A gradient would end here, and not reach the weights that it did before.
        problem = f"{label} has been replaced, and its gradient is needed"
        tensor.requires_grad_().register_hook(partial(refuse, problem))
        return tensor.clone()


class _CopiedNumpyArray(SavedArray):
    def __init__(self, array: NumpyArray) -> None:
        super().__init__(array, has_copy=True)
        self._array = weakref.ref(array)
        self._copy = array.copy()

    def is_as_it_was(self) -> bool:
        array = self._array()
        return (
            array is not None and array.shape == self._copy.shape and array.tobytes() == self._copy.tobytes()
        )

    def _write_back(self) -> bool:
        array = self._array()
        if array is None or array.shape != self._copy.shape:
            return False
        array[...] = self._copy
        return True

    def _made_anew(self, label: str) -> NumpyArray:
        return self._copy.copy()


def _save(array: Array, copies: bool, copied: Mapping[int, SavedArray] | None) -> SavedArray:
    if copies and copied and id(array) in copied:
        return copied[id(array)]
    if isinstance(array, Tensor):
        return _SavedTensor(array, copies)
    if copies:
        return _CopiedNumpyArray(array)
    return SavedArray(array, has_copy=False)


class SavedArrays(Saved):
    """The `arrays_in` one variable. It can put them back only if it `has_copies`."""

    def __init__(
        self, value: object, label: str, copies: bool, copied: Mapping[int, SavedArray] | None = None
    ) -> None:
        """`copied` has copies that have just been made, by the ids of their originals."""
        self.label = label
        self.arrays = [_save(array, copies, copied) for array in arrays_in(value)]
        self.has_copies = all(each.has_copy for each in self.arrays)
        self.is_too_large = not copies
        self._class: type = type(value)
        self._was_written_to = False

    def copy_of(self, tensor: Tensor) -> HostCopy | None:
        for each in self.arrays:
            if isinstance(each, _SavedTensor) and each.original() is tensor:
                return each.copy
        return None

    def is_in(self, value: object) -> bool:
        """Returns whether the value still consists of the very arrays that were saved."""
        return [id(array) for array in arrays_in(value)] == [id(each.original()) for each in self.arrays]

    def is_one_of(self, ids: set[int]) -> bool:
        """Returns whether the value was a single array with one of these ids."""
        return self._class not in (tuple, list) and id(self.arrays[0].original()) in ids

    def has_been_written_to(self) -> bool:
        return self._was_written_to or any(each.has_been_written_to() for each in self.arrays)

    def note_writes(self) -> None:
        """Call this before the tensors may be freed, since their versions go with them."""
        self._was_written_to = self.has_been_written_to()

    def is_touched(self, value: object) -> bool:
        return self.has_been_written_to() or not self.is_in(value)

    def is_renewed_in(self, value: object) -> bool:
        """Only the same size counts, since a microbatch rightly leaves alone a cache for another size."""
        sizes = [size_in_bytes(array) for array in arrays_in(value)]
        return sizes == [each.size for each in self.arrays] and self.is_touched(value)

    def has_changed(self, value: object) -> bool:
        if not self.has_copies:
            return self.is_touched(value)
        return not (self.is_in(value) and all(each.is_as_it_was() for each in self.arrays))

    def restore(self, variable: Variable) -> None:
        if not self.has_copies:
            return
        present = arrays_in(variable.get())
        if self.arrays or present:
            self._put(variable, [each.restored(present, self.label) for each in self.arrays])

    def forbid_reading(self, variable: Variable, after_call: ExitStack) -> None:
        """Makes a call raise BatchError if it reads what has been freed, or any value that has copies."""
        if self.has_copies:
            problem = (
                f"state that cannot be put back keeps it from making {self.label} anew, as it did at first"
            )
        else:
            problem = f"it reads and replaces {self.label}, which is too large to be copied"
        unreadable = Unreadable(problem)
        present = HeldContents(variable)

        def take_back() -> None:
            if any(each is unreadable for each in tree_leaves(variable.get())):
                present.put_back()

        after_call.callback(take_back)
        items: list[object] = []
        for each in self.arrays:
            original = each.original()
            if self.has_copies or original is None:
                items.append(unreadable)
            else:
                items.append(original)
        self._put(variable, items)

    def _put(self, variable: Variable, items: Sequence[object]) -> None:
        """A list stays the same list, since a hook may hold it too."""
        value = variable.get()
        if self._class is list and type(value) is list:
            value[:] = items
        elif self._class in (tuple, list):
            variable.set(self._class(items))
        else:
            variable.set(items[0])


class HeldContents:
    """Keeps alive what a variable holds now, while a replay puts something else there."""

    def __init__(self, variable: Variable, copies: bool = False) -> None:
        """Copies are needed if the replay may write to the arrays themselves."""
        self._variable = variable
        self._value = variable.get()
        self._items: list[object] = []
        if type(self._value) is list:
            self._items = list(self._value)
        self._saved: SavedArrays | None = None
        if copies and arrays_in(self._value):
            self._saved = SavedArrays(self._value, "", copies=True)

    def put_back(self) -> None:
        self._variable.set(self._value)
        if type(self._value) is list:
            self._value[:] = self._items
        if self._saved:
            self._saved.restore(self._variable)
