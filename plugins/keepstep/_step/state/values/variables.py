"""One way to read and write a name in any kind of namespace."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from types import CellType
from typing import Any, TypeVar

K = TypeVar("K")

# This is the value of a variable that has none. Setting it deletes the variable.
UNSET = object()


@dataclass(eq=False)
class Variable:
    """A name and its home, which is a closure's cell, a dict such as the globals, a class or an object."""

    name: Any
    home: object
    # Whether the function that it was found in gives it new values.
    is_assigned: bool = False

    @property
    def key(self) -> tuple[int, object]:
        """The key is the same for all functions that share the variable."""
        return id(self.home), self.name

    def get(self) -> object:
        if isinstance(self.home, dict):
            return self.home.get(self.name, UNSET)
        if isinstance(self.home, type):
            return vars(self.home).get(self.name, UNSET)
        if not isinstance(self.home, CellType):
            return getattr(self.home, self.name, UNSET)
        try:
            return self.home.cell_contents
        except ValueError:
            return UNSET

    def set(self, value: object) -> None:
        # The value is set even before a deletion, so that this does not fail if there was none.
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


def holding(name: object, value: object) -> Variable:
    """Returns a new variable for a value that is in none, such as an argument."""
    return Variable(name, CellType(value))


class VariableMap(MutableMapping[K, object]):
    """Presents variables with different homes as the items of one dict. Each iteration finds them anew."""

    def __init__(self, find: Callable[[], dict[K, Variable]]) -> None:
        self._find = find
        # A variable that is no longer found stays here, so that it can be set again.
        self.variables: dict[K, Variable] = {}

    def __iter__(self) -> Iterator[K]:
        found = self._find()
        self.variables |= found
        return (key for key, variable in found.items() if variable.get() is not UNSET)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: K) -> object:
        value = self.variables[key].get()
        if value is UNSET:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: object) -> None:
        self.variables[key].set(value)

    def __delitem__(self, key: K) -> None:
        self.variables[key].set(UNSET)


def variable_in(items: MutableMapping[K, object], key: K) -> Variable:
    """Returns the variable for an item of a dict or of a `VariableMap`."""
    if isinstance(items, VariableMap):
        return items.variables[key]
    return Variable(key, items)
