"""Connects each rank to its neighbours in the tree, or raises on all ranks."""

import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.link import Link, start_gloo
from keepstep._distributed.restarts import generation
from keepstep._distributed.tree import Tree, neighbours
from keepstep._errors import ConfigurationError

T = TypeVar("T")

_CONNECT_TIMEOUT = timedelta(seconds=60)


def job_name(store: Any, rank: int) -> str:
    """Alike on all ranks, and new for each call."""
    prefix = f"keepstep/jobs/{generation()}"
    key = f"{prefix}/{store.add(f'{prefix}/of/{rank}', 1)}"
    return f"keepstep/{store.compare_set(key, '', secrets.token_hex(6)).decode()}"


def link_ranks(store: Any, name: str, rank: int, world: int) -> Tree:
    """Collective, through the store: a rank that cannot start gloo has no other way to tell its peers."""
    store, timeout = PrefixStore(name, store), groups.default_timeout()

    def connect() -> dict[int, Link]:
        return {peer: Link(store, rank, peer, options, timeout) for peer in neighbours(rank, world)}

    def on_all_ranks(stage: str, action: Callable[[], T]) -> T:
        try:
            result = action()
        except RuntimeError as error:
            store.compare_set(stage, "", f"rank {rank} ({socket.gethostname()}): {error}")
        else:
            if store.add(f"{stage}/count", 1) == world:
                store.set(stage, "done")
        store.wait([stage], timeout)
        if (verdict := store.get(stage).decode()) == "done":
            return result
        time.sleep(1)  # this rank may host the store, which the others have yet to read
        raise ConfigurationError(
            f"keepstep's ranks talk through gloo, which cannot {stage} on {verdict}\n"
            "Set GLOO_SOCKET_IFNAME to a network interface through which all hosts reach each other."
        )

    options = on_all_ranks("start", lambda: start_gloo(_CONNECT_TIMEOUT))
    return Tree(rank, world, on_all_ranks("connect", connect))
