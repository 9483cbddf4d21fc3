"""What the user's own code keeps outside the model, such as a count in a global, saved around a replay.

It reads all that this code can reach, so it is only for what follows a fault.
"""

import functools
import io
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from threading import Thread
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from keepstep._step.attributes import is_engines
from keepstep._step.batch_objects import HUGE_BYTES, is_array, size_in_bytes
from keepstep._step.holders import contents_of, fill, is_tuple, is_unchanged
from keepstep._step.kept_fields import Field, copied
from keepstep._step.side_effects import REGISTRIES
from keepstep._step.variables import Variable, variables_of

# A longer container is taken for a data set. It is put back, but its items are not looked into.
_ITEMS = 4096
_PARTS = 2**18
_CONTAINERS = ("builtins", "collections", "types", "argparse")


@functools.cache
def _is_users(module: str) -> bool:
    """Whether it lies outside the folders of installed packages, whose threads may be at work."""
    if module == "__main__":
        return True
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    path = getattr(sys.modules.get(module), "__file__", None)
    return bool(path) and not str(path).startswith(installed) and not module.startswith("keepstep")


class UsersState:
    def __init__(self, keepers: Iterable[object], others: Iterable[object]) -> None:
        """The attributes of the `keepers` are looked into, but are the caller's to put back."""
        self.has_iterator = False  # which a replay may take from, and which cannot be put back
        self._variables: list[tuple[Variable, Any]] = []
        self._holders: list[tuple[Any, dict[Any, Any]]] = []
        self._sets: list[tuple[set[Any], set[Any]]] = []
        self._class_attributes: list[tuple[type, str, Any]] = []
        self._arrays: list[Field] = []
        self._room = HUGE_BYTES
        pending = list(others)
        for keeper in keepers:
            pending += self._in_keeper(keeper)
        seen: dict[int, object] = {}
        for value in pending:
            if id(value) not in seen and len(seen) < _PARTS and not isinstance(value, str | int | float):
                seen[id(value)] = value
                pending += self._save(value)

    def _in_keeper(self, keeper: object) -> Iterator[object]:
        """Of a library's object it reads only what can be called. The rest is that library's own state."""
        is_users = _is_users(type(keeper).__module__)
        for name, value in vars(keeper).items():
            if name.startswith("_") and name.endswith("_hooks") and isinstance(value, dict):
                yield from value.values()
            elif (is_users or callable(value)) and not (is_engines(name) or name in REGISTRIES):
                yield value
        yield type(keeper)

    def _save(self, value: Any) -> Iterable[object]:
        """Returns what the value leads to."""
        kind = type(value)
        if kind is Variable:
            self._variables.append((value, value.get()))
            return [value.get()]
        if kind is FunctionType:
            return self._in_function(value)
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if issubclass(kind, type):
            return self._in_class(value)
        if issubclass(kind, nn.Module):
            return [*self._in_keeper(value), *value.children()]
        if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self.has_iterator = True
        elif is_array(value):
            self._save_array(value)
        elif kind is set:
            self._sets.append((value, set(value)))
        elif kind.__module__ in _CONTAINERS:
            return self._in_holder(value)
        elif _is_users(kind.__module__) and not issubclass(kind, Dataset | Thread):
            return [kind, getattr(value, "__dict__", None), *self._in_holder(value)]
        return ()

    def _in_function(self, function: FunctionType) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if _is_users(function.__globals__.get("__name__", "")):
            yield from variables_of(function)
            yield from function.__defaults__ or ()

    def _in_class(self, kind: type) -> Iterator[object]:
        if _is_users(kind.__module__):
            self._class_attributes += [(kind, name, each) for name, each in vars(kind).items()]
            yield from (each for name, each in vars(kind).items() if name != "__init__")
            yield from kind.__bases__

    def _in_holder(self, holder: Any) -> Iterable[object]:
        contents = contents_of(holder, sys.maxsize)
        if contents is None:
            return ()
        if not is_tuple(type(holder)):
            self._holders.append((holder, contents))
        if len(contents) > _ITEMS:
            return ()
        return contents.values()

    def _save_array(self, array: Any) -> None:
        if size_in_bytes(array) <= self._room and not getattr(array, "requires_grad", False):
            self._room -= size_in_bytes(array)
            self._arrays.append(copied(array))

    def restore(self) -> None:
        for variable, value in self._variables:
            if variable.get() is not value:
                variable.set(value)
        for kind, name, value in self._class_attributes:
            if vars(kind).get(name) is not value:
                setattr(kind, name, value)
        for holder, contents in self._holders:
            if not is_unchanged(holder, contents):
                fill(holder, contents)
        for items, saved in self._sets:
            items ^= items ^ saved
        for array in self._arrays:
            array.restore()
