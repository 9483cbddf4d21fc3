"""What the user's own code keeps outside the model, such as a count in a global, saved around a replay.

It follows all that this code names, which is slow, so it is only for what comes after a fault.
"""

import functools
import io
import site
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from keepstep._errors import UnsupportedError
from keepstep._step.attributes import is_metric
from keepstep._step.batch_objects import is_array, size_in_bytes
from keepstep._step.kept_fields import Field, copied
from keepstep._step.variables import Variable, attributes_named_by, variables_of
from keepstep._tensors import version

_ITEMS = 4096  # A longer container is taken for a data set. It is put back, but not looked into.
_ARRAY_BYTES = 2**28
_CONTAINERS = (dict, list, set, deque)
# How the names of the methods end that a trainer calls during a pass.
_IN_A_PASS = ("training_step", "loss", "loss_metrics", "forward", "backward", "zero_grad")
_NAMESPACES = ("types", "argparse")
# What these keep is for the adapters and the engines to put back.
_FRAMEWORKS = {
    *("torch", "deepspeed", "accelerate", "torchmetrics", "composer"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
    *("transformers", "peft", "trl", "sentence_transformers"),
}


@functools.cache
def _is_installed(module: str) -> bool:
    if module == "__main__":
        return False
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    path = getattr(sys.modules.get(module), "__file__", None)
    return not path or str(path).startswith(installed) or module.startswith("keepstep")


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _own_packages(parts: Iterable[object]) -> set[str]:
    """Those that define the job's parts, such as its model and its step, wherever they are installed."""
    definitions = (each if type(each) in (FunctionType, MethodType) else type(each) for each in parts)
    packages = {_package_of(each.__module__) for each in definitions} - _FRAMEWORKS - sys.stdlib_module_names
    return {each for each in packages if not each.startswith("keepstep")}


def _items(container: Any) -> list[object]:
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def _refill(container: Any, saved: Any) -> None:
    if list(map(id, _items(container))) == list(map(id, _items(saved))):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in saved.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _is_iterator(value: object) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


def _is_queue(value: object) -> bool:
    return hasattr(type(value), "get_nowait")


def _may_be_written_to(array: Any) -> bool:
    """Torch counts the writes to a tensor. NumPy can only forbid them."""
    if isinstance(array, Tensor):
        return version(array) > 0
    return bool(array.flags.writeable)


def _in_stateful(value: Any) -> list[object]:
    """An object that a checkpoint would keep, such as a scheduler. Of an optimizer it takes the settings."""
    if hasattr(value, "param_groups"):
        return [value.param_groups]
    attributes = getattr(value, "__dict__", {})
    return [Variable(name, attributes) for name in attributes]


class _Withheld:
    """Stands for an iterator. An item that a replay took would be lost, so the replay ends instead."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._replaying = threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> "_Withheld":
        return self

    def __next__(self) -> Any:
        if threading.current_thread() is self._replaying:
            raise UnsupportedError("The step takes from an iterator.")
        return next(self._iterator)


class _Reach:
    """Finds what some code can get at. Of an object it takes only the attributes that the code names."""

    def __init__(self, keepers: Sequence[object], others: Sequence[object]) -> None:
        self._keepers = set(map(id, keepers))
        self._own_packages = _own_packages([*keepers, *others])
        self._names = {"__call__", "__enter__", "__exit__", "__getitem__", "__setitem__", "forward"}
        self.has_bare_iterator = False  # one that is in no variable or attribute
        count = 0
        # A function that is found late may name more of an object that was found early.
        while count < len(self._names):
            count = len(self._names)
            self.found: dict[object, Any] = {}
            pending = [*keepers, *others]
            for value in pending:
                key = value.key if type(value) is Variable else id(value)
                if key not in self.found and not issubclass(type(value), str | int | float):
                    self.found[key] = value
                    further = list(self._next_to(value))
                    if type(value) is not Variable:
                        self.has_bare_iterator |= any(map(_is_iterator, further))
                    pending += further

    def _is_users(self, module: str) -> bool:
        """Any other package is not looked into, because its threads may be at work."""
        return _package_of(module) in self._own_packages or not _is_installed(module)

    def _next_to(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind is Variable:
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
        if kind is ModuleType:
            return self._named_in(value) if self._is_users(value.__name__) else ()
        if issubclass(kind, type):
            return self._in_class(value)
        if issubclass(kind, (*_CONTAINERS, tuple)):
            return _items(value) if len(value) <= _ITEMS else ()
        if issubclass(kind, nn.Module) or id(value) in self._keepers:
            return self._in_module(value)
        if self._is_users(kind.__module__) or kind.__module__ in _NAMESPACES:
            return [kind, *self._named_in(value)]
        if hasattr(kind, "load_state_dict"):
            return _in_stateful(value)
        return ()

    def _named_in(self, holder: object) -> list[Variable]:
        attributes = getattr(holder, "__dict__", {})
        return [Variable(name, attributes) for name in self._names & attributes.keys()]

    def _in_function(self, function: FunctionType) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if self._is_users(function.__globals__.get("__name__", "")):
            self._names |= attributes_named_by(function)
            yield from variables_of(function)
            yield from function.__defaults__ or ()

    def _in_class(self, kind: type) -> Iterator[object]:
        if self._is_users(kind.__module__):
            yield from (value for name, value in vars(kind).items() if name in self._names)
            yield from kind.__bases__

    def _in_module(self, module: Any) -> Iterator[object]:
        """Or in a trainer. A library may call what the user has overridden, or has given it to call."""
        kind = type(module)
        if self._is_users(kind.__module__):
            self._names.update(name for name in dir(kind) if name.endswith(_IN_A_PASS))
        yield kind
        yield from self._named_in(module)
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                yield from value.values()
            elif name.endswith("loss_func"):
                yield value
        if isinstance(module, nn.Module) and id(module) not in self._keepers:
            yield from module.children()
            yield from (Variable(name, module._buffers) for name in module._buffers)

    def class_attributes(self) -> list[tuple[type, str, object]]:
        classes = (each for each in self.found.values() if issubclass(type(each), type))
        return [
            (kind, name, vars(kind)[name])
            for kind in classes
            if self._is_users(kind.__module__)
            for name in self._names & vars(kind).keys()
        ]


class UsersState:
    def __init__(self, keepers: Sequence[object], others: Sequence[object]) -> None:
        """The `keepers` are the model's modules and the like, whose buffers are the caller's to put back."""
        self.metrics: list[nn.Module] = []  # which are the caller's to put back too
        self._variables: list[tuple[Variable, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[Field] = []
        reach = _Reach(keepers, others)
        self._class_attributes = reach.class_attributes()
        # Whether a replay can be undone.
        self.is_whole = not (reach.has_bare_iterator or any(map(_is_queue, reach.found.values())))
        arrays = []
        for value in reach.found.values():
            kind = type(value)
            if kind is Variable:
                self._variables.append((value, value.get()))
            elif issubclass(kind, _CONTAINERS):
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
            if _is_iterator(value):
                variable.set(_Withheld(value))
        try:
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        for variable, value in self._variables:
            if variable.get() is not value:
                variable.set(value)
        for kind, name, value in self._class_attributes:
            if vars(kind).get(name) is not value:
                setattr(kind, name, value)
        for container, saved in self._containers:
            _refill(container, saved)
        for array in self._arrays:
            array.restore()
