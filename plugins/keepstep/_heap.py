"""Finds objects that no trainer tells of, among all that the garbage collector tracks. It is slow."""

import gc
import operator
from collections.abc import Callable
from functools import partial
from itertools import chain, compress
from typing import Any, TypeVar

T = TypeVar("T")


def instances_of(base: type[T]) -> list[T]:
    """Unlike `isinstance`, it runs no object's own code, as that of a proxy or of a deprecated name."""
    # The bound method takes a quarter less time than `issubclass`.
    return _objects_whose_type(vars(type)["__subclasscheck__"].__get__(base))


def all_but_tuples() -> list[Any]:
    """A finished tuple can still be reached through whatever holds it."""
    return _objects_whose_type(partial(operator.is_not, tuple))


def _objects_whose_type(is_wanted: Callable[[type], bool]) -> list[Any]:
    """`is_wanted` must be built in, so that no bytecode runs.

    The collector also lists a tuple that another thread is still building, as a loader's may be. That thread
    dies with SystemError if it goes on while anything else refers to the tuple. Threads take turns only
    between bytecodes, so the list of all objects is filled, searched and emptied within one call.
    """
    everything: list[Any] = []
    filling = map(everything.extend, map(gc.get_objects, [None]))
    searching = compress(everything, map(is_wanted, map(type, everything)))
    emptying = map(list.clear, [everything])
    # The first and the last stage each give a None.
    return list(chain(filling, searching, emptying))[1:-1]
