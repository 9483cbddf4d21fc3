"""Finds out whether the state of a StatefulDataLoader has its order.

Of a sampler with no state, torchdata keeps only the count of indices. If that sampler shuffles by a global
generator, the resumed loader would skip that many indices of another order. It shows by drawing random
numbers when it opens, so it is made to draw its order before it loads a batch.
"""

import itertools

from keepstep._data.loaders import (
    base_loader,
    has_state,
    is_stream,
    length,
    package_of,
    samplers_of,
    starts_over,
)


def state_may_lack_order(loader: object) -> bool:
    """Whether it is torchdata's, with a sampler of which it keeps only the count of indices.

    Such a loader starts over once it has taken up a state. One with a stateful part of the user's may not.
    """
    if package_of(base_loader(loader), "__iter__") != "torchdata":
        return False
    if is_stream(loader) or length(loader) is None:
        return False
    samplers = samplers_of(loader)
    parts = [getattr(loader, "dataset", None), *samplers]
    if any(has_state(part) for part in parts):
        return False
    return any(_may_draw_globally(sampler) for sampler in samplers)


def _may_draw_globally(sampler: object) -> bool:
    if package_of(sampler, "__iter__") in ("torchdata", "accelerate"):
        return False
    return getattr(sampler, "generator", False) is None or not starts_over(sampler)


def draw_order_now(loader: object) -> None:
    """Call it after `iter` of a StatefulDataLoader that has got a state. It loads no batch."""
    base = base_loader(loader)
    assert has_state(base)
    if getattr(base, "_iterator", None) is None:
        # accelerate opens it at the first fetch. This opens it now, and the next `iter` takes that up.
        base.state_dict()
    iterator = getattr(base, "_iterator", None)
    indices = getattr(iterator, "_sampler_iter", None)
    if isinstance(indices, itertools.islice):
        # This is how it skips in a batch sampler, which therefore has not begun yet.
        first = list(itertools.islice(indices, 1))
        vars(iterator)["_sampler_iter"] = itertools.chain(first, indices)


def start_over(loader: object) -> None:
    """Undoes `draw_order_now`: the next `iter` does not take up the iterator that is at the saved place."""
    base = base_loader(loader)
    assert has_state(base)
    base.load_state_dict({})
