"""Finds what the user's own code can get at from a pass, by the names that it uses. It is slow."""

import functools
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence, Sized
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from keepstep._containers.arrays import is_tensor
from keepstep._containers.kinds import slots_of
from keepstep._containers.walker import COLLECTIONS, breadth_first
from keepstep._step.state.outside.iterators import is_iterator
from keepstep._step.state.values.bytecode import attributes_assigned_by, attributes_named_by, variables_of
from keepstep._step.state.values.variables import Variable

# A label has the name of the nearest variable, after that of its holder.
_Label = tuple[object, ...]

# A longer collection is taken for a data set, and is not looked into.
LONGEST_COLLECTION = 4096
MUTABLE_COLLECTIONS = (dict, list, set, deque)
# The classes of these modules, such as SimpleNamespace, only hold what the user sets on them.
NAMESPACE_MODULES = ("types", "argparse")

# The names of the methods that a trainer calls during a pass end like this.
_IN_A_PASS = ("loss", "loss_metrics", "forward", "backward", "zero_grad")
_IN_TRAINING = ("training_step",)
_IN_EVALUATION = ("validation_step", "test_step", "predict_step", "prediction_step", "update_metric")
_CALLED_UNNAMED = ("__call__", "__enter__", "__exit__", "__getitem__", "__setitem__", "__next__", "forward")
# What these keep is for the adapters and the engines to put back.
_FRAMEWORKS = {
    *("torch", "deepspeed", "accelerate", "torchmetrics", "composer"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
    *("transformers", "peft", "trl", "sentence_transformers"),
}


@functools.cache
def is_installed(module: str) -> bool:
    """Returns whether a module belongs to Python, to an installed package or to keepstep."""
    if module == "__main__":
        return False
    # A framework may have been installed from its source, or into a folder of its own.
    if _is_frameworks(module):
        return True
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    path = getattr(sys.modules.get(module), "__file__", None)
    return not path or str(path).startswith(installed)


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _is_frameworks(module: object) -> bool:
    package = _package_of(module)
    return package in _FRAMEWORKS or package.startswith("keepstep")


def _own_packages(roots: Iterable[object]) -> set[str]:
    """Returns the packages that define the job's model and step. They are the user's even if installed."""
    packages = set()
    for root in roots:
        if type(root) in (FunctionType, MethodType):
            packages.add(_package_of(root.__module__))
        else:
            packages.add(_package_of(type(root).__module__))
    return {package for package in packages - sys.stdlib_module_names if not _is_frameworks(package)}


def keys_and_items(collection: object) -> list[object]:
    if isinstance(collection, dict):
        return [*collection.keys(), *COLLECTIONS.values(collection)]
    return COLLECTIONS.values(collection)


def items_to_follow(collection: Sized) -> list[object]:
    """A data set may hold millions of numbers, which lead nowhere."""
    if len(collection) > LONGEST_COLLECTION:
        return []
    items = keys_and_items(collection)
    if set(map(type, items)) <= {int, float, str}:
        return []
    return items


def own_weights(module: object) -> list[Tensor]:
    """None of the module's code runs."""
    return [each for each in vars(module).get("_parameters", {}).values() if each is not None]


def _attributes_of(holder: object, names: set[str], but: Container[str] = ()) -> list[Variable]:
    attributes = getattr(holder, "__dict__", {})
    return [Variable(name, attributes) for name in names & attributes.keys() if name not in but]


def _in_stateful(value: object) -> list[object]:
    """Looks into an object that a checkpoint would keep. Of an optimizer it takes only the settings."""
    if hasattr(value, "param_groups"):
        return [value.param_groups]
    attributes = getattr(value, "__dict__", {})
    return [Variable(name, attributes) for name in attributes]


class Reach:
    """All that some code can get at. Of an object it takes only the attributes that the code names."""

    def __init__(
        self,
        modules: Sequence[object],
        others: Sequence[object],
        is_training: bool = True,
        enters_frameworks: bool = True,
    ) -> None:
        """It starts from the model's `modules` and the trainer, and from what the step holds besides.

        If it `enters_frameworks`, it looks into those of their objects that a checkpoint would keep.
        """
        # This has each value by its id, and each variable by its key.
        self.found: dict[object, Any] = {}
        # The attributes of these objects are saved with the model.
        self.ids_of_modules = set(map(id, modules))
        # The user's code names these attributes, on one object or another.
        self.names = set(_CALLED_UNNAMED)
        # By the id of another package's object, this has those of its attributes that the code sets.
        self.set_in_libraries: dict[int, list[str]] = {}
        # A bare iterator is in no variable or attribute, so no stand-in can take its place.
        self.has_bare_iterator = False
        self.has_unread_object = False
        self._labels: dict[object, _Label] = {}
        self._assigned_names: set[str] = set()
        self._names_on_own_objects: set[str] = set()
        self._visited_classes: set[type] = set()
        self._own_packages = _own_packages([*modules, *others])
        self._enters_frameworks = enters_frameworks
        self._hook_endings = _IN_A_PASS + (_IN_TRAINING if is_training else _IN_EVALUATION)
        # A function that is found late may name more of an object that was found early.
        count = 0
        while count < self._count_of_names():
            count = self._count_of_names()
            self._search([*modules, *others])

    def label(self, key: object) -> str:
        """Returns the name by which a message calls something that was found."""
        return ".".join(map(str, self._labels[key]))

    def weights(self) -> list[Tensor]:
        """Returns the tensors in which a gradient can accumulate, with those of the modules."""
        found = []
        for value in self.found.values():
            if is_tensor(value):
                found.append(value)
            elif issubclass(type(value), nn.Module):
                found += own_weights(value)
        return [tensor for tensor in found if tensor.requires_grad and tensor.is_leaf]

    def is_users(self, module: str) -> bool:
        """Any other package is not looked into, because its threads may be at work."""
        return _package_of(module) in self._own_packages or not is_installed(module)

    def _count_of_names(self) -> int:
        return len(self.names) + len(self._assigned_names) + len(self._names_on_own_objects)

    def _search(self, roots: list[object]) -> None:
        self.found = {}
        self.set_in_libraries = {}
        unlabelled: list[tuple[object, _Label]] = [(root, ()) for root in roots]
        breadth_first(unlabelled, self._visit)

    def _visit(self, labelled: tuple[object, _Label]) -> list[tuple[object, _Label]]:
        value, label = labelled
        key: object = id(value)
        if type(value) is Variable:
            key = value.key
            label = (*label[-1:], value.name)
        elif type(value) is FunctionType:
            label = ()
        elif not label:
            label = (type(value).__name__,)
        if key in self.found or issubclass(type(value), (str, int, float)):
            return []
        self.found[key] = value
        self._labels[key] = label
        try:
            further = list(self._next_to(value))
        except Exception:
            # An object's own code may fail when it is looked at, and that must not end the run.
            self.has_unread_object = True
            return []
        if type(value) is not Variable:
            self.has_bare_iterator |= any(map(is_iterator, further))
        return [(each, label) for each in further]

    def _next_to(self, value: Any) -> Iterable[object]:
        """Returns the values and variables to which a value leads directly."""
        cls = type(value)
        if cls is Variable:
            return [value.get()]
        if cls is FunctionType:
            return self._in_function(value)
        if cls is MethodType:
            return [value.__func__, value.__self__]
        if cls is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if cls in (staticmethod, classmethod):
            return [value.__func__]
        if cls is property:
            return [value.fget]
        if cls is ModuleType:
            return self._in_python_module(value)
        if issubclass(cls, type):
            return self._in_class(value)
        if COLLECTIONS.kind_of(value):
            return items_to_follow(value)
        if issubclass(cls, nn.Module) or id(value) in self.ids_of_modules:
            return self._in_module(value)
        if self.is_users(cls.__module__) or cls.__module__ in NAMESPACE_MODULES:
            return [cls, *self._named_attributes(value), *self._named_slots(value)]
        return self._in_library_object(value)

    def _in_function(self, function: FunctionType) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if self.is_users(function.__globals__.get("__name__", "")):
            self.names |= attributes_named_by(function)
            self._assigned_names |= attributes_assigned_by(function)
            yield from variables_of(function)
            if function.__defaults__:
                yield from function.__defaults__

    def _in_python_module(self, module: ModuleType) -> Iterator[object]:
        if self.is_users(module.__name__):
            yield from _attributes_of(module, self.names)

    def _in_class(self, cls: type) -> Iterator[object]:
        if self.is_users(cls.__module__):
            for name in self.names & vars(cls).keys():
                yield Variable(name, cls)
            yield from cls.__bases__

    def _in_module(self, module: object) -> Iterator[object]:
        """Looks into a module or a trainer. A library may call what the user has overridden or registered."""
        cls = type(module)
        if cls not in self._visited_classes and self.is_users(cls.__module__):
            self._visited_classes.add(cls)
            self.names.update(name for name in dir(cls) if name.endswith(self._hook_endings))
        yield cls
        yield from self._named_attributes(module)
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                yield from value.values()
            elif name.endswith("loss_func"):
                yield value
        for weight in own_weights(module):
            for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks):
                if hooks:
                    yield from hooks.values()
        if isinstance(module, nn.Module) and id(module) not in self.ids_of_modules:
            yield from module.children()
            for name in module._buffers:
                yield Variable(name, module._buffers)

    def _in_library_object(self, value: object) -> Sequence[object]:
        cls = type(value)
        may_enter = self._enters_frameworks or not _is_frameworks(cls.__module__)
        if may_enter and hasattr(cls, "load_state_dict"):
            return _in_stateful(value)
        # A meter's `self.n += 1` says nothing of a progress bar's `n`.
        found = _attributes_of(value, self._assigned_names, but=self._names_on_own_objects)
        if found:
            self.set_in_libraries[id(value)] = [variable.name for variable in found]
        return found

    def _named_attributes(self, own: object) -> list[Variable]:
        found = _attributes_of(own, self.names)
        self._names_on_own_objects.update(variable.name for variable in found)
        return found

    def _named_slots(self, own: object) -> list[Variable]:
        cls: type = type(own)
        return [Variable(slot.__name__, own) for slot in slots_of(cls) or () if slot.__name__ in self.names]
