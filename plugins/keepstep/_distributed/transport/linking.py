"""Connects each rank to its neighbours in the tree, or raises on all ranks."""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.link import Link, start_gloo
from keepstep._distributed.transport import interfaces
from keepstep._distributed.transport.restarts import generation
from keepstep._distributed.transport.tree import Tree, neighbours

T = TypeVar("T")

_CONNECT_TIMEOUT = timedelta(seconds=60)


class Unreachable(Exception):
    """Raised on all ranks if gloo cannot connect them."""

    is_repeated = False  # whether an earlier session of this job has found the same


# By default group. Finding it out again, as for each evaluation, could take minutes.
_unreachable: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def job_name(store: Any, rank: int) -> str:
    """Alike on all ranks, and new for each call."""
    prefix = f"keepstep/jobs/{generation()}"
    key = f"{prefix}/{store.add(f'{prefix}/of/{rank}', 1)}"
    return f"keepstep/{store.compare_set(key, '', secrets.token_hex(6)).decode()}"


def link_ranks(store: Any, name: str, rank: int, world: int) -> Tree:
    """Collective, through the store: a rank that cannot start gloo has no other way to tell its peers."""
    if known := _unreachable.get(dist.group.WORLD):
        repeated = Unreachable(known)
        repeated.is_repeated = True
        raise repeated
    try:
        return _Linking(PrefixStore(name, store), rank, world).link()
    except Unreachable as failure:
        _unreachable[dist.group.WORLD] = str(failure)
        time.sleep(1)  # this rank may host the store, which the others have yet to read, and may now exit
        raise


class _Linking:
    def __init__(self, store: Any, rank: int, world: int) -> None:
        self._store = store
        self._rank = rank
        self._world = world
        self._timeout = groups.default_timeout()
        self._stages = 0

    def link(self) -> Tree:
        """Tries each way in turn. All ranks take the same, and give it up if it fails on any."""
        ways = [self._as_set_for_gloo, self._as_set_for_nccl, self._on_route_to_master, self._as_gloo_chooses]
        failures = []
        for way in ways:
            try:
                if (options := way()) is not None:
                    links = self._on_all_ranks("connect", partial(self._connect, options))
                    return Tree(self._rank, self._world, links)
            except Unreachable as failure:
                failures.append(failure)
        raise failures[0]

    def _as_set_for_gloo(self) -> Any:
        """What works for the job's own gloo groups works for ours."""
        is_set = bool(os.environ.get("GLOO_SOCKET_IFNAME")) or not groups.any_is_asynchronous()
        if not self._first_of_all("set" * is_set):
            return None
        return self._as_gloo_chooses()

    def _as_set_for_nccl(self) -> Any:
        if not self._first_of_all(os.environ.get("NCCL_SOCKET_IFNAME", "")):
            return None
        return self._on_all_ranks(
            "start", lambda: start_gloo(_CONNECT_TIMEOUT, interface=interfaces.nccl_interface())
        )

    def _on_route_to_master(self) -> Any:
        master = interfaces.master_host(self._store)
        own = self._on_all_ranks("start", lambda: interfaces.address_towards(master))
        # On the master's own host the route may be the loopback. There, the route to a peer is taken.
        is_local = ipaddress.ip_address(own).is_loopback
        peer = self._first_of_all("" if is_local else own)

        def start() -> Any:
            address = interfaces.address_towards(peer) if is_local and peer else own
            return start_gloo(_CONNECT_TIMEOUT, hostname=address)

        return self._on_all_ranks("start", start)

    def _as_gloo_chooses(self) -> Any:
        return self._on_all_ranks("start", lambda: start_gloo(_CONNECT_TIMEOUT))

    def _connect(self, options: Any) -> dict[int, Link]:
        store = PrefixStore(f"links/{self._stages}", self._store)
        peers = neighbours(self._rank, self._world)
        return {peer: Link(store, self._rank, peer, options, self._timeout) for peer in peers}

    def _on_all_ranks(self, doing: str, action: Callable[[], T]) -> T:
        failure = ""
        try:
            result = action()
        except (OSError, RuntimeError, ValueError) as error:
            failure = f"cannot {doing} on rank {self._rank} ({socket.gethostname()}): {error}"
        if first := self._first_of_all(failure):
            raise Unreachable(first)
        return result

    def _first_of_all(self, text: str) -> str:
        """One of the ranks' texts that are not empty, if there is any. Waits for all ranks."""
        self._stages += 1
        key = f"stage/{self._stages}"
        if text:
            self._store.compare_set(f"{key}/text", "", text)
        if self._store.add(f"{key}/count", 1) == self._world:
            has_text = self._store.check([f"{key}/text"])
            self._store.set(key, b":" + self._store.get(f"{key}/text") if has_text else b":")
        self._store.wait([key], self._timeout)
        return str(self._store.get(key).decode().removeprefix(":"))
