"""What the user's own code keeps outside the model, such as a count in a global, saved around a replay.

It follows all that this code names, which is slow, so it is only for what comes after a fault.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from keepstep._containers.arrays import is_array, size_in_bytes
from keepstep._errors import UnsupportedError
from keepstep._step.state.batch.fields import Field, copied
from keepstep._step.state.model.modules import is_metric
from keepstep._step.state.outside.iterators import WatchedIterator, is_iterator
from keepstep._step.state.outside.reach import CONTAINERS, Reach, items_of
from keepstep._step.state.values.collections import refill
from keepstep._step.state.values.variables import Variable
from keepstep._tensors import version

_ARRAY_BYTES = 2**28


def _is_queue(value: object) -> bool:
    return hasattr(type(value), "get_nowait")


def _may_be_written_to(array: Any) -> bool:
    """Torch counts the writes to a tensor. NumPy can only forbid them."""
    if isinstance(array, Tensor):
        return version(array) > 0
    return bool(array.flags.writeable)


def _withheld(iterator: Iterator[Any]) -> WatchedIterator:
    """An item that a replay took would be lost, so the replay ends instead."""
    replaying = threading.current_thread()

    def refuse() -> None:
        if threading.current_thread() is replaying:
            raise UnsupportedError("The step takes from an iterator.")

    return WatchedIterator(iterator, refuse)


class UsersState:
    def __init__(self, keepers: Sequence[object], others: Sequence[object]) -> None:
        """The `keepers` are the model's modules and the like, whose buffers are the caller's to put back."""
        self.metrics: list[nn.Module] = []  # which are the caller's to put back too
        self._variables: list[tuple[Variable, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[Field] = []
        reach = Reach(keepers, others)
        # Whether a replay can be undone.
        has_queue = any(map(_is_queue, reach.found.values()))
        self.is_whole = not (reach.has_bare_iterator or reach.has_unread_object or has_queue)
        arrays = []
        for value in reach.found.values():
            kind = type(value)
            if kind is Variable:
                self._variables.append((value, value.get()))
            elif issubclass(kind, CONTAINERS):
                self._containers.append((value, dict(value) if issubclass(kind, dict) else list(value)))
            elif is_array(value) and not getattr(value, "requires_grad", False):
                arrays.append(value)
            elif issubclass(kind, nn.Module) and is_metric(value):
                self.metrics.append(value)
        room = _ARRAY_BYTES
        for array in sorted(arrays, key=size_in_bytes):
            room -= size_in_bytes(array)
            if room >= 0:
                self._arrays.append(copied(array))
            elif _may_be_written_to(array):
                self.is_whole = False

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """Around the replay."""
        for variable, value in self._variables:
            if is_iterator(value):
                variable.set(_withheld(value))
        try:
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        for variable, value in self._variables:
            if variable.get() is not value:
                variable.set(value)
        for container, saved in self._containers:
            if list(map(id, items_of(container))) != list(map(id, items_of(saved))):
                refill(container, saved)
        for array in self._arrays:
            array.restore()
