"""Finds what the user's own code can get at from a pass, by the names that it uses. It is slow."""

import functools
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import repeat
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from keepstep._containers.kinds import slots_of
from keepstep._step.state.outside.iterators import is_iterator
from keepstep._step.state.values.variables import (
    Variable,
    attributes_assigned_by,
    attributes_named_by,
    variables_of,
)

_Label = tuple[object, ...]  # the name of the nearest variable, after that of its holder

LONGEST_COLLECTION = 4096  # A longer one is taken for a data set, and is not looked into.
CONTAINERS = (dict, list, set, deque)
# How the names of the methods end that a trainer calls during a pass.
_IN_A_PASS = ("loss", "loss_metrics", "forward", "backward", "zero_grad")
_IN_TRAINING = ("training_step",)
_IN_EVALUATION = ("validation_step", "test_step", "predict_step", "prediction_step", "update_metric")
_CALLED_UNNAMED = ("__call__", "__enter__", "__exit__", "__getitem__", "__setitem__", "__next__", "forward")
NAMESPACES = ("types", "argparse")
# What these keep is for the adapters and the engines to put back.
_FRAMEWORKS = {
    *("torch", "deepspeed", "accelerate", "torchmetrics", "composer"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
    *("transformers", "peft", "trl", "sentence_transformers"),
}


@functools.cache
def is_installed(module: str) -> bool:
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
    packages = {_package_of(each.__module__) for each in definitions} - sys.stdlib_module_names
    return {each for each in packages if not _is_frameworks(each)}


def items_of(container: Any) -> list[object]:
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return list(container)


def further_items(container: Any) -> list[object]:
    """A data set may hold millions of numbers, which lead nowhere."""
    if len(container) > LONGEST_COLLECTION:
        return []
    items = items_of(container)
    if set(map(type, items)) <= {int, float, str}:
        return []
    return items


def _is_frameworks(module: object) -> bool:
    package = _package_of(module)
    return package in _FRAMEWORKS or package.startswith("keepstep")


def _attributes_of(holder: object, names: set[str], but: Container[str] = ()) -> list[Variable]:
    attributes = getattr(holder, "__dict__", {})
    return [Variable(name, attributes) for name in names & attributes.keys() if name not in but]


def own_weights(module: object) -> list[Any]:
    """None of the module's code runs."""
    return [each for each in vars(module).get("_parameters", {}).values() if each is not None]


def _in_stateful(value: Any) -> list[object]:
    """An object that a checkpoint would keep, such as a scheduler. Of an optimizer it takes the settings."""
    if hasattr(value, "param_groups"):
        return [value.param_groups]
    attributes = getattr(value, "__dict__", {})
    return [Variable(name, attributes) for name in attributes]


class Reach:
    """Finds what some code can get at. Of an object it takes only the attributes that the code names."""

    def __init__(
        self,
        keepers: Sequence[object],
        others: Sequence[object],
        is_training: bool = True,
        enters_frameworks: bool = True,
    ) -> None:
        """If it `enters_frameworks`, it looks into those of their objects that a checkpoint would keep."""
        self.keepers = set(map(id, keepers))
        self._endings = _IN_A_PASS + (_IN_TRAINING if is_training else _IN_EVALUATION)
        self._enters_frameworks = enters_frameworks
        self._classes: set[type] = set()  # those whose methods have been added to the names
        self._own_packages = _own_packages([*keepers, *others])
        self.names = set(_CALLED_UNNAMED)
        self._assigned: set[str] = set()  # the attributes that the code sets
        self._own_attributes: set[str] = set()  # those of the names that the user's own objects have
        self.has_bare_iterator = False  # one that is in no variable or attribute
        self.has_unread_object = False
        self.found: dict[object, Any] = {}  # by the id of a value, or the key of a variable
        # By the id of another package's object, those of its attributes that the code sets.
        self.set_in_libraries: dict[int, list[str]] = {}
        self._labels: dict[object, _Label] = {}
        count = 0
        # A function that is found late may name more of an object that was found early.
        while count < self._count_of_names():
            count = self._count_of_names()
            self._search([*keepers, *others])

    def _count_of_names(self) -> int:
        return len(self.names) + len(self._assigned) + len(self._own_attributes)

    def _search(self, roots: list[object]) -> None:
        self.found = {}
        self.set_in_libraries = {}
        pending: list[tuple[Any, _Label]] = [(each, ()) for each in roots]
        for value, label in pending:
            key: object = id(value)
            if type(value) is Variable:
                key = value.key
                label = (*label[-1:], value.name)
            elif type(value) is FunctionType:
                label = ()
            elif not label:
                label = (type(value).__name__,)
            if key in self.found or issubclass(type(value), str | int | float):
                continue
            self.found[key] = value
            self._labels[key] = label
            further = self._read(value)
            if type(value) is not Variable:
                self.has_bare_iterator |= any(map(is_iterator, further))
            pending += zip(further, repeat(label))

    def label(self, key: object) -> str:
        """Of something that it has found."""
        return ".".join(map(str, self._labels[key]))

    def _read(self, value: object) -> list[object]:
        """An object's own code may fail when it is looked at, and that must not end the run."""
        try:
            return list(self._next_to(value))
        except Exception:
            self.has_unread_object = True
            return []

    def weights(self) -> list[Tensor]:
        """The tensors that it has found in which a gradient can accumulate, with those of the modules."""
        found: list[Tensor] = []
        for value in self.found.values():
            if issubclass(type(value), Tensor):
                found.append(value)
            elif issubclass(type(value), nn.Module):
                found += own_weights(value)
        return [each for each in found if each.requires_grad and each.is_leaf]

    def is_users(self, module: str) -> bool:
        """Any other package is not looked into, because its threads may be at work."""
        return _package_of(module) in self._own_packages or not is_installed(module)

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
            return _attributes_of(value, self.names) if self.is_users(value.__name__) else ()
        if issubclass(kind, type):
            return self._in_class(value)
        if issubclass(kind, (*CONTAINERS, tuple)):
            return further_items(value)
        if issubclass(kind, nn.Module) or id(value) in self.keepers:
            return self._in_module(value)
        if self.is_users(kind.__module__) or kind.__module__ in NAMESPACES:
            return [kind, *self._named_in(value), *self._named_slots(value)]
        if hasattr(kind, "load_state_dict") and (
            self._enters_frameworks or not _is_frameworks(kind.__module__)
        ):
            return _in_stateful(value)
        # A meter's `self.n += 1` says nothing of a progress bar's `n`.
        found = _attributes_of(value, self._assigned, self._own_attributes)
        if found:
            self.set_in_libraries[id(value)] = [each.name for each in found]
        return found

    def _named_slots(self, own: object) -> list[Variable]:
        kind: type = type(own)
        return [Variable(each.__name__, own) for each in slots_of(kind) or () if each.__name__ in self.names]

    def _named_in(self, own: object) -> list[Variable]:
        found = _attributes_of(own, self.names)
        self._own_attributes.update(each.name for each in found)
        return found

    def _in_function(self, function: FunctionType) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if self.is_users(function.__globals__.get("__name__", "")):
            self.names |= attributes_named_by(function)
            self._assigned |= attributes_assigned_by(function)
            yield from variables_of(function)
            yield from function.__defaults__ or ()

    def _in_class(self, kind: type) -> Iterator[object]:
        if self.is_users(kind.__module__):
            yield from (Variable(name, kind) for name in self.names & vars(kind).keys())
            yield from kind.__bases__

    def _in_module(self, module: Any) -> Iterator[object]:
        """Or in a trainer. A library may call what the user has overridden, or has given it to call."""
        kind = type(module)
        if kind not in self._classes and self.is_users(kind.__module__):
            self._classes.add(kind)
            self.names.update(name for name in dir(kind) if name.endswith(self._endings))
        yield kind
        yield from self._named_in(module)
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                yield from value.values()
            elif name.endswith("loss_func"):
                yield value
        for weight in own_weights(module):
            for hooks in filter(None, (weight._backward_hooks, weight._post_accumulate_grad_hooks)):
                yield from hooks.values()
        if isinstance(module, nn.Module) and id(module) not in self.keepers:
            yield from module.children()
            yield from (Variable(name, module._buffers) for name in module._buffers)
