"""Stand-ins for the user's iterators. What is taken from one cannot be put back, and leaves no sign."""

import io
from collections.abc import Callable, Iterator, Sized
from typing import TypeGuard, cast


def is_iterator(value: object) -> TypeGuard[Iterator[object]]:
    """A file is an iterator too, but a step mostly writes to it."""
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


class WatchedIterator:
    """Passes for an iterator, and makes a call before each item is taken."""

    def __init__(self, iterator: Iterator[object], before_next: Callable[[], None]) -> None:
        self._iterator = iterator
        self._before_next = before_next

    def __getattr__(self, name: str) -> object:
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        """A data loader's iterator has a length."""
        return len(cast(Sized, self._iterator))

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __iter__(self) -> "WatchedIterator":
        return self

    def __next__(self) -> object:
        self._before_next()
        return next(self._iterator)
