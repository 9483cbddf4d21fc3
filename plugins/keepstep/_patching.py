"""Reversible changes to other people's objects."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute of one instance or Python module."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


class ModuleHook:
    """A hook that does nothing in a copy of its module.

    Users deep-copy and pickle models in the middle of a run. The copy must not drag a guard along,
    and must load where keepstep is not installed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at NOTSET takes any arguments, is never enabled and returns None.
        return functools.partial, (logging.log, logging.NOTSET, "")
