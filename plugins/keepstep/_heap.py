"""Finds objects that no trainer tells of, among all that the garbage collector tracks. It is slow."""

import gc
import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, repeat
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor, UntypedStorage

T = TypeVar("T")

_AT_ONCE = 8192


def instances_of(base: type[T]) -> list[T]:
    """Unlike `isinstance`, it runs no object's own code, as that of a proxy or of a deprecated name."""
    # The bound method takes a quarter less time than `issubclass`.
    return _objects_whose_type(partial(map, vars(type)["__subclasscheck__"].__get__(base)))


def held_tensors() -> list[Tensor]:
    """Those to which a Python object refers, once for each reference.

    A tensor or a storage that only C++ holds may be destroyed at any time, and is not safe to keep.
    """
    # Functions make nearly half of all references, and their variables are objects of their own.
    skipped = repeat((Tensor, UntypedStorage, tuple, FunctionType))
    holders = _objects_whose_type(lambda types: map(operator.not_, map(issubclass, types, skipped)))
    found = []
    while holders:
        # It takes a few at a time, as the host's memory may be what has run out.
        referents = gc.get_referents(*holders[-_AT_ONCE:])
        del holders[-_AT_ONCE:]
        types = list(map(type, referents))
        wanted = {each for each in set(types) if issubclass(each, Tensor | tuple)}
        for each in compress(referents, map(wanted.__contains__, types)):
            if issubclass(type(each), Tensor):
                found.append(each)
            elif gc.is_tracked(each):
                holders.append(each)
    return found


def all_but_tuples() -> list[Any]:
    """A finished tuple can still be reached through whatever holds it."""
    return _objects_whose_type(partial(map, operator.is_not, repeat(tuple)))


def _objects_whose_type(are_wanted: Callable[[Iterator[type]], Iterator[bool]]) -> list[Any]:
    """The iterator that `are_wanted` returns must be built in, so that no bytecode runs.

    The collector also lists a tuple that another thread is still building, as a loader's may be. That thread
    dies with SystemError if it goes on while anything else refers to the tuple. Threads take turns only
    between bytecodes, so the list of all objects is filled, searched and emptied within one call.
    """
    everything: list[Any] = []
    filling = map(everything.extend, map(gc.get_objects, [None]))
    searching = compress(everything, are_wanted(map(type, everything)))
    emptying = map(list.clear, [everything])
    # The first and the last stage each give a None.
    return list(chain(filling, searching, emptying))[1:-1]
