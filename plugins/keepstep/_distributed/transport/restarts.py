"""Keeps a restarted job's keys apart from the old ones, in a store that has outlived the workers.

torchrun's own count is of no use: each node counts only the restarts that its own workers have caused.
"""

import functools
from typing import Any

import torch.distributed as dist

from keepstep._distributed.c10d.groups import default_store


def join_generation(store: Any, rank: int) -> int:
    """A rank that was part of the latest generation begins the next one. Any other joins the latest."""
    keys = "keepstep/generation", f"keepstep/generation/{rank}"
    latest, own = (store.add(key, 0) for key in keys)
    generation: int = latest + (own == latest)
    for key in keys:
        store.set(key, str(generation))
    return generation


@functools.cache
def generation() -> int:
    """Of this process."""
    return join_generation(default_store(), dist.get_rank())
