"""The variables that a function reaches outside its own frame."""

import dis
import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

UNSET: Any = object()  # the value of a variable that has none


@dataclass(eq=False)
class Variable:
    name: Any  # or the key in a dict
    home: Any  # a closure's cell, a module's globals or another dict, a class, or an object with slots
    is_assigned: bool = False  # whether the function gives it new values

    @property
    def key(self) -> tuple[int, Any]:
        """The same for all functions that share the variable."""
        return id(self.home), self.name

    def get(self) -> Any:
        if isinstance(self.home, dict):
            return self.home.get(self.name, UNSET)
        if isinstance(self.home, type):
            return vars(self.home).get(self.name, UNSET)
        if not isinstance(self.home, CellType):
            return getattr(self.home, self.name, UNSET)
        with suppress(ValueError):  # the cell is empty
            return self.home.cell_contents
        return UNSET

    def set(self, value: Any) -> None:
        if isinstance(self.home, dict):
            self.home[self.name] = value
            if value is UNSET:
                del self.home[self.name]
        elif isinstance(self.home, CellType):
            self.home.cell_contents = value
            if value is UNSET:
                del self.home.cell_contents
        else:
            setattr(self.home, self.name, value)
            if value is UNSET:
                delattr(self.home, self.name)


class _Names(NamedTuple):
    of_globals: list[str]
    assigned: set[str]  # outer variables
    of_attributes: frozenset[str]
    of_assigned_attributes: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> _Names:
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    found = [(i.opname, i.argval) for each in codes for i in dis.get_instructions(each)]
    texts = set()
    if any("getattr" in each.co_names for each in codes):
        texts = {constant for each in codes for constant in each.co_consts if isinstance(constant, str)}
    return _Names(
        sorted({name for operation, name in found if operation in ("LOAD_GLOBAL", "STORE_GLOBAL")}),
        {name for operation, name in found if operation in ("STORE_GLOBAL", "STORE_DEREF")},
        frozenset(texts | {name for operation, name in found if operation.endswith(("_ATTR", "_METHOD"))}),
        frozenset(name for operation, name in found if operation == "STORE_ATTR"),
    )


def attributes_named_by(function: FunctionType) -> frozenset[str]:
    return _names(function.__code__).of_attributes


def attributes_assigned_by(function: FunctionType) -> frozenset[str]:
    return _names(function.__code__).of_assigned_attributes


def holding(name: object, value: object) -> Variable:
    """A variable of its own, for a value that is in none."""
    return Variable(name, CellType(value))


def variables_of(function: FunctionType) -> Iterator[Variable]:
    """Its cells come first, in their order."""
    named, assigned, *_ = _names(function.__code__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Variable(name, cell, name in assigned)
    for name in named:
        if name in function.__globals__ or name in assigned:
            yield Variable(name, function.__globals__, name in assigned)
