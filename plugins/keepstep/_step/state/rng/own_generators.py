"""The random generators that a job has made for itself, wherever it keeps them."""

import gc
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from keepstep._heap import all_but_tuples


def _classes_with_state() -> tuple[type, ...]:
    """NumPy's new generators are not among them, since each keeps its state in a bit generator."""
    numpy = sys.modules.get("numpy.random")
    if numpy is None:
        return (torch.Generator, random.Random)
    return (torch.Generator, random.Random, numpy.BitGenerator, numpy.RandomState)


def is_generator(cls: type) -> bool:
    """Returns whether instances are random generators whose state can be put back."""
    if issubclass(cls, random.SystemRandom):
        return False
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and issubclass(cls, numpy.Generator):
        return True
    return issubclass(cls, _classes_with_state())


def generator_restorer(generator: Any) -> Callable[[], object]:
    """Returns a function that puts back the generator's present state."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    generator = getattr(generator, "bit_generator", generator)
    # Torch's generators and NumPy's old ones have methods. A bit generator has a property.
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state())
    return partial(setattr, generator, "state", generator.state)


def _is_unlisted_holder(value: object) -> bool:
    """The collector lists neither a generator of torch's, nor a dict that holds only such things."""
    return type(value) is tuple or (type(value) is dict and not gc.is_tracked(value))


def _all_generators() -> list[object]:
    classes = _classes_with_state()
    generators: dict[int, object] = {}
    holders = all_but_tuples()
    while holders:
        held = gc.get_referents(*holders)
        generators |= {id(each): each for each in held if issubclass(type(each), classes)}
        unlisted = {id(each): each for each in held if _is_unlisted_holder(each)}
        holders = list(unlisted.values())
    return [each for each in generators.values() if is_generator(type(each))]


@contextmanager
def own_generators_put_back() -> Iterator[None]:
    """This looks at every object of the process, so it is only for what follows a fault."""
    restorers = [generator_restorer(generator) for generator in _all_generators()]
    try:
        yield
    finally:
        for restore in restorers:
            restore()
