"""Finds the places outside the model in which the user's code may keep state, such as a global or a helper.

The slow search of `Reach` runs only now and then, and gives the functions and objects that a pass can get at.
Each batch then walks on from those, which is quick.
"""

import functools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, cast
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep._containers.arrays import is_array
from keepstep._containers.kinds import DICTS
from keepstep._containers.walker import breadth_first
from keepstep._step.state.model.modules import OF_EVERY_MODULE, is_engine_attribute, keeps_own_state
from keepstep._step.state.outside.reach import MUTABLE_COLLECTIONS, NAMESPACE_MODULES, Reach
from keepstep._step.state.values.bytecode import variables_of
from keepstep._step.state.values.places import Index, Path
from keepstep._step.state.values.variables import Variable, holding
from keepstep._step.state.values.watcher import MOST_ITEMS, is_scalar

_Place = tuple[Path, Variable]

_DEPTH = 6
# A longer dict is saved as one value, and is not looked into.
_MOST_KEYS = 64
_DICTS = (*DICTS, Counter)
_CODE = (FunctionType, MethodType, ModuleType, type, property, staticmethod, classmethod)
# What these keep is put back by other means.
_SAVED_ELSEWHERE = (nn.Module, Optimizer, LRScheduler)


class Places:
    """Knows where the walk starts, and which objects and attributes it follows."""

    def __init__(self) -> None:
        # The walk starts from these functions, classes, modules and objects, by their ids. They are held
        # weakly, so that the user can free them.
        self._roots = WeakValueDictionary[int, object]()
        # For each root, this has the attributes to follow. With None, they are looked up for each batch.
        self._attributes: dict[int, list[str] | None] = {}
        # The user's code names these attributes.
        self._names: set[str] = set()
        # A helper is an object of the user's that is no module, such as a meter. The walk looks into those.
        self._helper_classes: set[type] = set()

    def add(self, reach: Reach) -> None:
        """Takes the roots from a slow search, in addition to those that are still alive."""
        self._attributes = {key: self._attributes[key] for key in self._roots}
        self._names |= reach.names
        classes = set(map(type, reach.found.values()))
        self._helper_classes |= {cls for cls in classes if _is_helper(cls, reach)}
        taken: set[int] = set()
        for value in reach.found.values():
            cls = type(value)
            if id(value) in reach.ids_of_modules:
                self._add_root(value, self._not_saved_with_the_model(value, taken))
            elif issubclass(cls, nn.Module):
                self._add_root(value, self._state_of_other_module(value))
            elif cls is MethodType and type(value.__self__) in self._helper_classes:
                self._add_root(value.__self__, None)
            elif _is_users_code(value, reach) or (cls in self._helper_classes and callable(value)):
                self._add_root(value, None)
            elif id(value) in reach.set_in_libraries:
                self._add_root(value, reach.set_in_libraries[id(value)])

    def find(self, of_step: Sequence[object], holders: Container[Path] = ()) -> dict[Path, Variable]:
        """Returns the places as they are now. The dicts at the `holders` are looked into at any length."""
        places: dict[Path, Variable] = {}
        visited: set[int] = set()

        def visit(place: _Place) -> Iterable[_Place]:
            path, variable = place
            value = variable.get()
            if path in places or issubclass(type(value), _CODE):
                return ()
            places[path] = variable
            if len(path) >= _DEPTH or id(value) in visited:
                return ()
            visited.add(id(value))
            return [(Path((*path, each.name)), each) for each in self._inside(value, path in holders)]

        roots = [(root, self._attributes[key]) for key, root in self._roots.items()]
        breadth_first((place for root, names in roots for place in self._places_of(root, names)), visit)
        breadth_first(self._places_of_step(of_step), visit)
        # A helper is left over if no variable leads to it, as none does to an object that is a hook.
        for root, names in roots:
            if names is None and type(root) in self._helper_classes and id(root) not in visited:
                breadth_first([_made_up_place(id(root), type(root).__name__, root)], visit)
        return places

    def dict_in(self, value: object, was_holder: bool = False) -> dict[Any, object] | None:
        """Returns a short dict itself, or the attributes of a helper. Anything else is not looked into."""
        cls = type(value)
        if cls in self._helper_classes:
            return vars(value)
        if cls in _DICTS:
            items = cast(dict[object, object], value)
            if was_holder or len(items) <= _MOST_KEYS:
                return items
        return None

    def _add_root(self, root: object, names: list[str] | None) -> None:
        if names == []:
            return
        # Some objects cannot be held weakly, but a variable may still lead to them.
        with suppress(TypeError):
            self._roots[id(root)] = root
            self._attributes[id(root)] = names

    def _named(self, holder: object) -> list[str]:
        """Returns those of the holder's attributes that the user's code names, and that may be state."""
        attributes = vars(holder)
        names = (self._names & attributes.keys()) - OF_EVERY_MODULE
        return [
            name
            for name in names
            if not (is_engine_attribute(name) or issubclass(type(attributes[name]), _CODE))
        ]

    def _not_saved_with_the_model(self, module: object, taken: set[int]) -> list[str]:
        """The model's snapshot has the numbers and tensors. What many layers share is `taken` only once."""
        found = []
        for name in self._named(module):
            value = vars(module)[name]
            cls = type(value)
            is_numpy = is_array(value) and not issubclass(cls, Tensor)
            may_be_state = is_numpy or cls in self._helper_classes or issubclass(cls, MUTABLE_COLLECTIONS)
            if may_be_state and id(value) not in taken:
                taken.add(id(value))
                found.append(name)
        return found

    def _state_of_other_module(self, module: nn.Module) -> list[str]:
        """This is for a module that is no part of the model, such as a loss in a global."""
        if keeps_own_state(module):
            return []
        names = self._named(module)
        if module._buffers:
            names.append("_buffers")
        return names

    def _places_of(self, root: object, names: list[str] | None) -> Iterator[_Place]:
        variables: Iterable[Variable] = ()
        if type(root) is FunctionType:
            variables = variables_of(root)
            if root.__defaults__:
                yield _made_up_place(id(root), root.__name__, root.__defaults__)
        elif type(root) is functools.partial:
            yield _made_up_place(id(root), "partial", (*root.args, *root.keywords.values()))
        elif issubclass(type(root), type):
            variables = [Variable(name, root) for name in self._named(root)]
        elif names:
            variables = [Variable(name, vars(root)) for name in names]
        elif type(root) is ModuleType:
            variables = [Variable(name, vars(root)) for name in self._named(root)]
        for variable in variables:
            yield Path([variable.key]), variable

    def _places_of_step(self, of_step: Sequence[object]) -> Iterator[_Place]:
        """These cannot be roots, since a plain loop may make a new function for each batch."""
        for index, value in enumerate(of_step):
            if type(value) is FunctionType:
                yield from self._places_of(value, None)
            elif type(value) is Variable:
                yield _made_up_place(index, value.name, value.get())
            elif type(value) in self._helper_classes:
                yield _made_up_place(index, type(value).__name__, value)

    def _inside(self, value: object, was_holder: bool) -> list[Variable]:
        if (type(value) is list or type(value) is tuple) and len(value) <= MOST_ITEMS:
            return [holding(Index(index), item) for index, item in enumerate(value) if not is_scalar(item)]
        items = self.dict_in(value, was_holder)
        if items is None:
            return []
        # The keys are read at once, since another thread may be changing the dict.
        keys = list(items)
        return [Variable(key, items) for key in keys if items is value or key in self._names]


def _made_up_place(number: int, name: object, value: object) -> _Place:
    """Returns a place for a value that is in no variable. The number keeps its path apart from others."""
    return Path([(number, name)]), holding("", value)


def _is_helper(cls: type, reach: Reach) -> bool:
    if issubclass(cls, (*_CODE, *_SAVED_ELSEWHERE, Tensor)) or not cls.__dictoffset__:
        return False
    return cls.__module__ in NAMESPACE_MODULES or reach.is_users(cls.__module__)


def _is_users_code(value: object, reach: Reach) -> bool:
    if type(value) is FunctionType:
        return reach.is_users(value.__globals__.get("__name__", ""))
    if type(value) is ModuleType:
        return reach.is_users(value.__name__)
    if issubclass(type(value), type):
        return reach.is_users(value.__module__)
    return type(value) is functools.partial
