"""Saves all that the user's own code keeps outside the model, around a replay that only traces a fault.

Unlike a redo, such a replay must leave no trace at all. So this follows all that the code names, and holds it
strongly. That is slow, which does no harm after a fault.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from keepstep._containers.arrays import Array, is_array, size_in_bytes
from keepstep._errors import UnsupportedError
from keepstep._step.state.batch.fields import Field, copied
from keepstep._step.state.model.modules import is_metric
from keepstep._step.state.outside.iterators import WatchedIterator, is_iterator
from keepstep._step.state.outside.reach import MUTABLE_COLLECTIONS, Reach
from keepstep._step.state.values.collections import SavedCollection
from keepstep._step.state.values.variables import Variable, holding
from keepstep._step.state.values.watcher import Saved, SavedReference, Watcher
from keepstep._tensors import version

_ARRAY_BYTES = 2**28


def _is_queue(value: object) -> bool:
    return hasattr(type(value), "get_nowait")


def _may_be_written_to(array: Array) -> bool:
    """Torch counts the writes to a tensor. NumPy can only forbid them."""
    if isinstance(array, Tensor):
        return version(array) > 0
    return array.flags.writeable


def _withheld(iterator: Iterator[object]) -> WatchedIterator:
    """An item that a replay took would be lost, so the replay ends instead."""
    replaying = threading.current_thread()

    def refuse() -> None:
        if threading.current_thread() is replaying:
            raise UnsupportedError("The step takes from an iterator.")

    return WatchedIterator(iterator, refuse)


class ReplaySnapshot(Watcher[object]):
    """A snapshot of every variable, collection and array that the user's code can get at from a pass."""

    def __init__(self, modules: Sequence[object], others: Sequence[object]) -> None:
        """The arguments are those of `Reach`. The buffers of the `modules` are the caller's to put back."""
        # These are the caller's to put back too.
        self.metrics: list[nn.Module] = []
        self._entries: list[tuple[object, Saved, Variable]] = []
        self._arrays: list[Field] = []
        reach = Reach(modules, others)
        arrays = []
        for key, value in reach.found.items():
            cls = type(value)
            if cls is Variable:
                self._entries.append((key, SavedReference(value.get()), value))
            elif issubclass(cls, MUTABLE_COLLECTIONS):
                self._entries.append((key, SavedCollection(value, "", holds_all=True), holding("", value)))
            elif is_array(value) and not getattr(value, "requires_grad", False):
                arrays.append(value)
            elif issubclass(cls, nn.Module) and is_metric(value):
                self.metrics.append(value)
        has_all_arrays = self._copy(arrays)
        has_queue = any(map(_is_queue, reach.found.values()))
        # A replay can be undone only if this is true.
        self.is_whole = has_all_arrays and not (
            reach.has_bare_iterator or reach.has_unread_object or has_queue
        )

    def entries(self) -> Iterator[tuple[object, Saved, Variable]]:
        return iter(self._entries)

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """Surrounds the replay, and undoes all that it changes."""
        for _, saved, variable in self._entries:
            if isinstance(saved, SavedReference) and is_iterator(saved.value):
                variable.set(_withheld(saved.value))
        try:
            yield
        finally:
            self.undo_changes()
            for array in self._arrays:
                array.restore()

    def _copy(self, arrays: list[Array]) -> bool:
        """Copies the smallest first. Returns whether all that a step may write to have been copied."""
        has_all = True
        room = _ARRAY_BYTES
        for array in sorted(arrays, key=size_in_bytes):
            room -= size_in_bytes(array)
            if room >= 0:
                self._arrays.append(copied(array))
            elif _may_be_written_to(array):
                has_all = False
        return has_all
