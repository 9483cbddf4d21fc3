"""Stand-ins for the user's iterators. What is taken from one cannot be put back, and leaves no sign."""

import io
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast


def is_iterator(value: object) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


class WatchedIterator:
    def __init__(self, iterator: Iterator[Any], before_next: Callable[[], None]) -> None:
        self._iterator = iterator
        self._before_next = before_next

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        """That of a data loader has one."""
        return len(cast(Sized, self._iterator))

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __iter__(self) -> "WatchedIterator":
        return self

    def __next__(self) -> Any:
        self._before_next()
        return next(self._iterator)
