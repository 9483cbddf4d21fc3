"""The places outside the model in which the user's own code may keep state, such as a global or a helper.

A slow search finds the functions and objects that a pass can get at. Each batch then walks on from those.
"""

import functools
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any, cast
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep._containers.arrays import is_array
from keepstep._containers.kinds import DICTS
from keepstep._step.state.model.modules import OF_EVERY_MODULE, is_engines, keeps_own_state
from keepstep._step.state.outside.reach import CONTAINERS, NAMESPACES, Reach
from keepstep._step.state.values.arrays import MOST_ITEMS, is_scalar
from keepstep._step.state.values.places import Index, Path
from keepstep._step.state.values.variables import Variable, holding, variables_of

_DEPTH = 6
_MOST_KEYS = 64  # A longer dict is one value, and is not looked into.
_CODE = (FunctionType, MethodType, ModuleType, type, property, staticmethod, classmethod)
# What these keep is put back by other means.
_SAVED_ELSEWHERE = (nn.Module, Optimizer, LRScheduler)


class Places:
    def __init__(self) -> None:
        # The functions, classes, modules and objects to walk on from, by their ids. They are held weakly, so
        # that the user can free them.
        self._owners = WeakValueDictionary[int, Any]()
        self._attributes: dict[int, list[str] | None] = {}  # of each owner, those to walk on from
        self._names: set[str] = set()  # of the attributes that the user's code names
        self._classes: set[type] = set()  # of the objects that are looked into

    def add(self, reach: Reach) -> None:
        self._attributes = {key: self._attributes[key] for key in self._owners}
        self._names |= reach.names
        kinds = set(map(type, reach.found.values()))
        self._classes |= {each for each in kinds if _is_helper(each, reach)}
        shared: set[int] = set()
        for value in reach.found.values():
            kind = type(value)
            if id(value) in reach.keepers:
                self._own(value, self._unsaved_attributes(value, shared))
            elif issubclass(kind, nn.Module):
                self._own(value, self._state_of_module(value))
            elif kind is MethodType and type(value.__self__) in self._classes:
                self._own(value.__self__, None)
            elif _is_users_code(value, reach) or (kind in self._classes and callable(value)):
                self._own(value, None)
            elif id(value) in reach.set_in_libraries:
                self._own(value, reach.set_in_libraries[id(value)])

    def _state_of_module(self, module: nn.Module) -> list[str]:
        """Of one that is no part of the model, such as a loss in a global."""
        if keeps_own_state(module):
            return []
        names = self._named(module)
        if module._buffers:
            names.append("_buffers")
        return names

    def _own(self, owner: object, names: list[str] | None) -> None:
        """With None for the names, they are looked up for each batch."""
        if names is None or names:
            with suppress(TypeError):  # It cannot be held weakly, but a variable may lead to it.
                self._owners[id(owner)] = owner
                self._attributes[id(owner)] = names

    def _named(self, holder: object) -> list[str]:
        attributes = vars(holder)
        names = (self._names & attributes.keys()) - OF_EVERY_MODULE
        return [each for each in names if not (is_engines(each) or issubclass(type(attributes[each]), _CODE))]

    def _unsaved_attributes(self, keeper: object, shared: set[int]) -> list[str]:
        """Its numbers and tensors are put back with the model. What many layers hold is taken once."""
        found = []
        for name in self._named(keeper):
            value = vars(keeper)[name]
            kind = type(value)
            is_numpy = is_array(value) and not issubclass(kind, Tensor)
            may_be_state = is_numpy or kind in self._classes or issubclass(kind, CONTAINERS)
            if may_be_state and id(value) not in shared:
                shared.add(id(value))
                found.append(name)
        return found

    def find(self, others: Sequence[object], earlier: Container[Path] = ()) -> dict[Path, Variable]:
        """The places as they are now. The dicts at the `earlier` paths are looked into at any length."""
        places: dict[Path, Variable] = {}
        visited: set[int] = set()
        owners = [(owner, self._attributes[key]) for key, owner in self._owners.items()]
        helpers = [each for each, names in owners if names is None and type(each) in self._classes]
        variables = chain.from_iterable(self._variables_of(*each) for each in owners)
        self._walk(variables, places, visited, earlier)
        self._walk(self._given(others), places, visited, earlier)
        # These are only left over if no variable leads to them, as to an object that is a hook.
        for helper in helpers:
            if id(helper) not in visited:
                path = Path([(id(helper), type(helper).__name__)])
                self._walk([(path, holding("", helper))], places, visited, earlier)
        return places

    def _variables_of(self, owner: Any, names: list[str] | None) -> Iterator[tuple[Path, Variable]]:
        kind = type(owner)
        variables: Iterable[Variable] = ()
        if kind is FunctionType:
            variables = variables_of(owner)
            if owner.__defaults__:
                yield Path([(id(owner), owner.__name__)]), holding("", owner.__defaults__)
        elif kind is functools.partial:
            yield Path([(id(owner), "partial")]), holding("", (*owner.args, *owner.keywords.values()))
        elif issubclass(kind, type):
            variables = [Variable(name, owner) for name in self._named(owner)]
        elif kind is ModuleType or names:
            variables = [Variable(name, vars(owner)) for name in names or self._named(owner)]
        for variable in variables:
            yield Path([variable.key]), variable

    def _given(self, others: Sequence[object]) -> Iterator[tuple[Path, Variable]]:
        """What this batch's step names. A plain loop may make a new function for each batch."""
        for index, other in enumerate(others):
            if type(other) is FunctionType:
                yield from self._variables_of(other, None)
            elif type(other) is Variable:
                yield Path([(index, other.name)]), holding("", other.get())
            elif type(other) in self._classes:
                yield Path([(index, type(other).__name__)]), holding("", other)

    def _walk(
        self,
        roots: Iterable[tuple[Path, Variable]],
        places: dict[Path, Variable],
        visited: set[int],
        earlier: Container[Path],
    ) -> None:
        pending = deque(roots)
        while pending:
            path, place = pending.popleft()
            value = place.get()
            if path in places or issubclass(type(value), _CODE):
                continue
            places[path] = place
            if len(path) < _DEPTH and id(value) not in visited:
                visited.add(id(value))
                pending += ((Path((*path, each.name)), each) for each in self._inside(value, path in earlier))

    def _inside(self, value: Any, was_looked_into: bool) -> list[Variable]:
        kind = type(value)
        if kind in (list, tuple) and len(value) <= MOST_ITEMS:
            return [holding(Index(index), each) for index, each in enumerate(value) if not is_scalar(each)]
        items = self.dict_in(value, was_looked_into)
        if items is None:
            return []
        keys = list(items)  # Another thread may be changing the dict.
        return [Variable(key, items) for key in keys if items is value or key in self._names]

    def dict_in(self, value: Any, was_looked_into: bool = False) -> dict[Any, Any] | None:
        """The items of a short dict, or the attributes of an object of the user's. None for anything else."""
        kind = type(value)
        if kind in self._classes:
            return cast(dict[str, Any], vars(value))
        if kind in (*DICTS, Counter) and (was_looked_into or len(value) <= _MOST_KEYS):
            return cast(dict[Any, Any], value)
        return None


def _is_helper(kind: type, reach: Reach) -> bool:
    if issubclass(kind, (*_CODE, *_SAVED_ELSEWHERE, Tensor)) or not kind.__dictoffset__:
        return False
    return kind.__module__ in NAMESPACES or reach.is_users(kind.__module__)


def _is_users_code(value: Any, reach: Reach) -> bool:
    kind = type(value)
    if kind is FunctionType:
        return reach.is_users(value.__globals__.get("__name__", ""))
    if kind is ModuleType:
        return reach.is_users(value.__name__)
    if issubclass(kind, type):
        return reach.is_users(value.__module__)
    return kind is functools.partial
