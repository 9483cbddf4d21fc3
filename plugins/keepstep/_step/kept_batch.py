"""A batch as it arrived, although its step may pop its keys or write to it, by any means."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._errors import BatchError
from keepstep._step.batch_objects import HUGE_BYTES, LastingObject, TakenApart, size_in_bytes
from keepstep._step.batches import is_numpy, mapped, tensors, with_leaves
from keepstep._step.kept_fields import Field, Passing, Storages, alias, copied, watched
from keepstep._tensors import version

# What outlasts a batch, such as a table or a data set, is copied for each batch only up to this many bytes.
_LASTING_BYTES = 2**20
# A small copy takes as long as one of this many bytes.
_LEAST_BYTES = 2**16
# An outer variable with more parts is taken for a data set. It would take too long to read for each batch.
_VARIABLE_PARTS = 512

# The version that each tensor or array had when it was last met inside an object or a variable.
_versions = WeakIdKeyDictionary()
# The tensors that a step has put into an outer variable, until the next batch meets them there.
_left_by_steps = WeakIdKeyDictionary()


def _meet(array: Any) -> tuple[bool, bool]:
    """Whether an earlier batch has held it, and whether it is a tensor that still has the same version."""
    earlier = _versions.get(array)
    if not isinstance(array, Tensor):
        _versions[array] = -1
        return earlier is not None, False
    _versions[array] = version(array)
    return earlier is not None, earlier == version(array)


def _note_what_is_left(variable: LastingObject) -> None:
    for array in variable.arrays_now():
        if isinstance(array, Tensor) and array not in _versions:
            _left_by_steps[array] = True


class KeptBatch:
    """With `copies`, the values are on the host, where no step can change them."""

    def __init__(self, batch: Any, copies: bool) -> None:
        self._unused = [batch]
        self._fields: list[Field] = []
        self._by_id: dict[int, Field] = {}  # of the user's arrays, which live at least until the first pass
        self._places: dict[Field, str] = {}  # of those that lie in objects and variables, for an error
        self._bases: set[int] = set()  # the ids of the tensors of which the batch holds views
        self._objects: list[TakenApart] = []
        self._without_memory: list[Field] = []
        self._copies = copies
        self._is_released = False
        self._lasting_room = _LASTING_BYTES
        self._variables_room = HUGE_BYTES
        self._batch = with_leaves(batch, self._keep)

    def _add(self, array: Any, field: Field, place: str = "") -> Any:
        self._fields.append(field)
        self._by_id[id(array)] = field
        if place:
            self._places[field] = place
        return field.stand_in

    def _keep(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value._base is not None:
            self._bases.add(id(value._base))
        if isinstance(value, Tensor) or is_numpy(value):
            return self._add(value, copied(value) if self._copies else Field(value))
        if not self._copies or isinstance(value, str | bytes | int | float | None):
            return value
        self._objects.append(TakenApart(value, partial(self._keep_inner, type(value).__name__)))
        return self._objects[-1]

    def _has_lasting_room(self, array: Any) -> bool:
        size = max(size_in_bytes(array), _LEAST_BYTES)
        if size > self._lasting_room:
            return False
        self._lasting_room -= size
        return True

    def _keep_inner(self, holder: str, array: Any) -> Any:
        if id(array) in self._by_id:
            return self._by_id[id(array)].stand_in
        place = f"a tensor in the batch's {holder}"
        _, is_unchanged = _meet(array)
        if size_in_bytes(array) > HUGE_BYTES:
            self._add(array, Field(array), place)
            return None
        if is_unchanged and size_in_bytes(array) > _LASTING_BYTES:
            self._add(array, watched(array), place)
            return None
        return self._add(array, copied(array), place)

    def keep_variable(self, name: str, box: list[Any]) -> LastingObject:
        """Keeps a value that the step reads from the code around it. Call it before the first pass."""
        variable = LastingObject(box, partial(self._keep_outer, name), _VARIABLE_PARTS)
        self._objects.append(variable)
        return variable

    def _keep_outer(self, name: str, array: Any) -> Any:
        if id(array) in self._by_id:
            return self._by_id[id(array)].stand_in
        place = f"the outer variable {name}"
        is_lasting, _ = _meet(array)
        has_graph = getattr(array, "requires_grad", False)
        if _left_by_steps.pop(array, False) and (has_graph or not self._has_lasting_room(array)):
            return self._add(array, Passing(array, place), place)
        if has_graph:
            return None
        size = size_in_bytes(array)
        if size > self._variables_room or (is_lasting and not self._has_lasting_room(array)):
            # A data set has one version with the batch that is cut from it, which is put back.
            if id(array) not in self._bases:
                self._add(array, Field(array), place)
            return None
        self._variables_room -= size
        field = copied(array)
        # The step may replace it, and then its memory must be free.
        field.release()
        self._without_memory.append(field)
        return self._add(array, field, place)

    @property
    def batch(self) -> Any:
        """Only to be read. It has device memory until `release`."""
        if self._is_released:
            self._bring_back()
        if not self._objects:
            return self._batch
        return with_leaves(self._batch, lambda each: each.current() if isinstance(each, TakenApart) else each)

    def _bring_back(self) -> None:
        self._is_released = False
        self._without_memory = []
        storages: Storages = {}
        try:
            for each in self._fields:
                each.bring_back(storages)
                each.set_aside()
        except BaseException:
            self.release()
            raise
        self.restore()

    def alias(self, part: Any) -> Any:
        """New containers and tensors around the same memory, whose keys and shapes a step may change."""
        return mapped(part, alias)

    def lost(self) -> str:
        """Names a tensor with no copy that has been changed in place, if there is one. Syncs the device."""
        field = next((each for each in self._fields if each.is_lost()), None)
        if field is None:
            return ""
        if field in self._places:
            return self._places[field]
        return next((path for path, each in tensors(self._batch) if each is field.value), "the batch")

    def take(self) -> Any:
        """The batch, for a step to use up."""
        if self._unused:
            return self._unused.pop()
        if lost := self.lost():
            raise BatchError(f"Cannot redo the step: {lost} was changed in place. Change a copy of it.")
        batch = self.batch
        self.restore()
        return self.alias(batch)

    def restore(self) -> None:
        """In its own turn the step gets the user's very objects again, since it may leave state in them."""
        storages: Storages = {}
        for each in self._without_memory:
            each.bring_back(storages)
        self._without_memory = []
        for each in self._fields:
            each.restore()
        for parts in self._objects:
            parts.put_together(alias)

    def release(self) -> None:
        """The batch's turn is over. Its memory is as it was before a replay, or is free."""
        self._unused.clear()
        if not self._is_released:
            self._is_released = True
            # In reverse, since two variables that lead to one holder have set it aside in turn.
            for parts in reversed(self._objects):
                if isinstance(parts, LastingObject) and parts.is_original:
                    _note_what_is_left(parts)
                parts.release()
            for each in self._fields:
                each.release()
