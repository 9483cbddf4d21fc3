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


def _kinds() -> tuple[type, ...]:
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.BitGenerator, numpy.RandomState)
    return kinds


def is_generator(kind: type) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (*_kinds(), numpy.Generator) if numpy else _kinds()
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def generator_restorer(generator: Any) -> Callable[[], object]:
    """Torch's generators and NumPy's old ones have `get_state`. NumPy's new ones have a bit generator."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    generator = getattr(generator, "bit_generator", generator)
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state())
    return partial(setattr, generator, "state", generator.state)


def _is_unlisted_holder(value: object) -> bool:
    """The collector lists neither a generator of torch's, nor a dict that holds only such things."""
    return type(value) is tuple or (type(value) is dict and not gc.is_tracked(value))


@contextmanager
def own_generators_put_back() -> Iterator[None]:
    """It looks at every object of the process, so it is only for what follows a fault."""
    kinds = _kinds()
    generators: dict[int, Any] = {}
    holders = all_but_tuples()
    while holders:
        held = gc.get_referents(*holders)
        generators |= {id(each): each for each in held if issubclass(type(each), kinds)}
        holders = list({id(each): each for each in held if _is_unlisted_holder(each)}.values())
    del held
    restorers = [generator_restorer(each) for each in generators.values() if is_generator(type(each))]
    try:
        yield
    finally:
        for restore in restorers:
            restore()
