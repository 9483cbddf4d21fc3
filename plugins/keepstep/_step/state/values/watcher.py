"""Compares variables with what they held earlier, and puts that back."""

from collections.abc import Callable, Iterator
from enum import Enum
from numbers import Number
from typing import Generic, TypeVar

import torch

from keepstep._step.state.rng.own_generators import generator_restorer
from keepstep._step.state.values.variables import Variable

K = TypeVar("K")

# A longer container is taken for a data set or a log, and not for one value.
MOST_ITEMS = 32

_SCALARS = (int, float, str, Enum, Number, torch.Size, torch.dtype, torch.device, type(None))


def is_scalar(value: object) -> bool:
    """Returns whether the value is immutable and cheap to compare, as a number, a flag or a shape is."""
    if type(value) is tuple and len(value) <= MOST_ITEMS:
        return all(map(is_scalar, value))
    return issubclass(type(value), _SCALARS)


def is_same(earlier: object, later: object) -> bool:
    """Compares scalars by value, tuples by their items, and all else by identity. It never syncs a device."""
    if earlier is later:
        return True
    if type(earlier) is not type(later):
        return False
    if type(earlier) is tuple and type(later) is tuple:
        return len(earlier) == len(later) and all(map(is_same, earlier, later))
    return is_scalar(later) and bool(earlier == later)


class Saved:
    """What one variable held."""

    def has_changed(self, value: object) -> bool:
        """Returns whether the variable, which now holds `value`, needs `restore`. It may sync the device."""
        raise NotImplementedError

    def is_touched(self, value: object) -> bool:
        """This is like `has_changed` with no sync, so it misses a write through `.data` or NumPy."""
        return self.has_changed(value)

    def restore(self, variable: Variable) -> None:
        raise NotImplementedError


class SavedReference(Saved):
    """The value itself, with nothing of what it contains. It is `UNSET` for a variable that had none."""

    def __init__(self, value: object) -> None:
        self.value = value

    def has_changed(self, value: object) -> bool:
        return not is_same(self.value, value)

    def restore(self, variable: Variable) -> None:
        variable.set(self.value)


class SavedGenerator(Saved):
    """A random generator's state. It cannot be compared cheaply, and putting it back does no harm."""

    def __init__(self, generator: object) -> None:
        self._restore = generator_restorer(generator)

    def has_changed(self, value: object) -> bool:
        return True

    def is_touched(self, value: object) -> bool:
        return False

    def restore(self, variable: Variable) -> None:
        self._restore()


class Watcher(Generic[K]):
    """Some variables as they were at one moment. A subclass saves them, and knows each by a key."""

    def entries(self) -> Iterator[tuple[K, Saved, Variable]]:
        """Yields each key with what was saved for it, and with the variable that it stands for now."""
        raise NotImplementedError

    def changes(self, may_sync: bool = True) -> Iterator[tuple[K, Saved, Variable]]:
        """Yields the entries of the variables that have changed."""
        for key, saved, variable in self.entries():
            if may_sync:
                has_changed = saved.has_changed(variable.get())
            else:
                has_changed = saved.is_touched(variable.get())
            if has_changed:
                yield key, saved, variable

    def undo_changes(self, is_wanted: Callable[[K, object], bool] | None = None) -> list[Saved]:
        """Restores each changed variable whose key and present value are wanted. Returns what it put back."""
        restored = []
        for key, saved, variable in self.entries():
            value = variable.get()
            if is_wanted and not is_wanted(key, value):
                continue
            if saved.has_changed(value):
                saved.restore(variable)
                restored.append(saved)
        return restored
