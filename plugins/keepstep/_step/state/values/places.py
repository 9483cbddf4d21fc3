"""Names a variable by the way that leads to it."""

from collections.abc import Container
from typing import Any


class Index(int):
    """Of an item in a list or a tuple."""


class Path(tuple[Any, ...]):
    """Where a place is: the key of a variable, and then the keys and attributes that lead on from it."""

    @property
    def name(self) -> object:
        """Of the variable, the attribute or the key itself."""
        return self[-1] if len(self) > 1 else self[0][1]

    @property
    def holder(self) -> "Path":
        """Of the object or the dict that it lies in. A variable stands for itself."""
        return Path(self[:-1] or self)

    @property
    def is_in_a_list(self) -> bool:
        return any(type(key) is Index for key in self)

    def is_in(self, paths: Container["Path"]) -> bool:
        """Itself, or with its whole holder."""
        return self in paths or self.holder in paths

    def __str__(self) -> str:
        # A key may be a parameter, whose text would sync the device.
        keys = (self[0][1], *self[1:])
        return ".".join(str(key) if isinstance(key, str | int) else type(key).__name__ for key in keys)
