"""Finds objects that no trainer tells of, among all that the garbage collector tracks.

A search takes about a tenth of a second for each million objects, so it is not for every batch.
"""

import gc
import operator
from collections.abc import Callable, Iterator
from itertools import chain, compress, repeat
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor, UntypedStorage

T = TypeVar("T")

# The references of so many objects are read at a time, since the host's memory may be what has run out.
_AT_ONCE = 8192
# Functions make nearly half of all references, and their variables are objects of their own.
_NO_HOLDERS = (Tensor, UntypedStorage, tuple, FunctionType)


def instances_of(base: type[T]) -> list[T]:
    """Unlike `isinstance`, this runs no object's own code, such as that of a proxy or a deprecated name."""
    # This is quicker than `issubclass`, and passes over a metaclass that is written in Python.
    is_subclass = vars(type)["__subclasscheck__"].__get__(base)

    def are_wanted(classes: Iterator[type]) -> Iterator[bool]:
        return map(is_subclass, classes)

    return _objects_whose_class(are_wanted)


def instances_of_any(*bases: type) -> list[object]:
    """Finds the instances of several classes in one search. None of the bases may have a metaclass."""

    def are_wanted(classes: Iterator[type]) -> Iterator[bool]:
        return map(issubclass, classes, repeat(bases))

    return _objects_whose_class(are_wanted)


def all_but_tuples() -> list[object]:
    """A finished tuple can still be reached through whatever holds it."""

    def are_wanted(classes: Iterator[type]) -> Iterator[bool]:
        return map(operator.is_not, classes, repeat(tuple))

    return _objects_whose_class(are_wanted)


def held_tensors() -> list[Tensor]:
    """Returns the tensors to which a Python object refers, once for each reference.

    A tensor or a storage that only C++ holds may be destroyed at any time, and is not safe to keep.
    """

    def are_holders(classes: Iterator[type]) -> Iterator[bool]:
        are_skipped = map(issubclass, classes, repeat(_NO_HOLDERS))
        return map(operator.not_, are_skipped)

    holders = _objects_whose_class(are_holders)
    found = []
    while holders:
        referents = gc.get_referents(*holders[-_AT_ONCE:])
        del holders[-_AT_ONCE:]
        # There are millions of referents, so the few that matter are picked out by a loop in C.
        classes = list(map(type, referents))
        wanted = {cls for cls in set(classes) if issubclass(cls, Tensor | tuple)}
        for referent in compress(referents, map(wanted.__contains__, classes)):
            if issubclass(type(referent), Tensor):
                found.append(referent)
            elif gc.is_tracked(referent):
                holders.append(referent)
    return found


def _objects_whose_class(are_wanted: Callable[[Iterator[type]], Iterator[bool]]) -> list[Any]:
    """The iterator that `are_wanted` returns must be built in, so that no bytecode runs.

    The collector also lists a tuple that another thread is still building, as a loader's may be. That thread
    dies with SystemError if it goes on while anything else refers to the tuple. Threads take turns only
    between bytecodes, so the list of all objects is filled, searched and emptied within one call. That is why
    the three stages are lazy iterators, and not statements.
    """
    everything: list[object] = []
    filling = map(everything.extend, map(gc.get_objects, [None]))
    searching = compress(everything, are_wanted(map(type, everything)))
    emptying = map(list.clear, [everything])
    # The first and the last stage each give a None.
    return list(chain(filling, searching, emptying))[1:-1]
