"""Keeps a restarted job's keys apart from the old ones, in a store that has outlived the workers.

Each start of the workers is a generation. torchrun's own count of restarts is of no use for this, because
each node counts only those that its own workers have caused.
"""

import functools

import torch.distributed as dist

from keepstep._distributed.c10d.stores import Store, default_store


def join_generation(store: Store, rank: int) -> int:
    """A rank that was part of the latest generation begins the next one. Any other joins the latest."""
    latest_key = "keepstep/generation"
    own_key = f"keepstep/generation/{rank}"
    # Adding 0 reads a number, and does not wait for a key that is not there yet.
    number = store.add(latest_key, 0)
    if store.add(own_key, 0) == number:
        number += 1
    store.set(latest_key, str(number))
    store.set(own_key, str(number))
    return number


@functools.cache
def generation() -> int:
    """The generation that this process belongs to."""
    return join_generation(default_store(), dist.get_rank())
