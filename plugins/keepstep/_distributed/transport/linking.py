"""Connects each rank to its neighbours in the tree, or raises on all ranks."""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.link import Link, start_gloo
from keepstep._distributed.c10d.stores import PrefixStore, Store
from keepstep._distributed.transport import interfaces
from keepstep._distributed.transport.restarts import generation
from keepstep._distributed.transport.tree import Tree, neighbours

T = TypeVar("T")

_CONNECT_TIMEOUT = timedelta(seconds=60)


class Unreachable(Exception):
    """Every rank raises this if gloo cannot connect some of them."""

    def __init__(self, message: str, is_repeated: bool = False) -> None:
        super().__init__(message)
        self.is_repeated = is_repeated  # An earlier session of this job has found the same.


# This remembers the failure for each default group. Finding it again for each evaluation could take minutes.
_known_failures: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def job_name(store: Store, rank: int) -> str:
    """A prefix for keys in the store. The n-th call gives the same on all ranks, and no other call does."""
    prefix = f"keepstep/jobs/{generation()}"
    number = store.add(f"{prefix}/of/{rank}", 1)
    # The first rank to come sets the token, and the others read it.
    token = store.compare_set(f"{prefix}/{number}", "", secrets.token_hex(6))
    return f"keepstep/{token.decode()}"


def link_ranks(store: Store, name: str, rank: int, world: int) -> Tree:
    """Collective: all ranks call it as they connect. Each gets its tree, or each raises Unreachable.

    They agree through the store, since a rank that cannot start gloo has no other way to tell its peers.
    """
    if dist.group.WORLD in _known_failures:
        raise Unreachable(_known_failures[dist.group.WORLD], is_repeated=True)
    try:
        return _Linking(PrefixStore(name, store), rank, world).link()
    except Unreachable as failure:
        _known_failures[dist.group.WORLD] = str(failure)
        # This rank may host the store and be about to exit, while the others have yet to read the failure.
        time.sleep(1)
        raise


class _Linking:
    """One rank's part in the search for a network interface that works on all ranks."""

    def __init__(self, store: Store, rank: int, world: int) -> None:
        self._store = store
        self._rank = rank
        self._world = world
        self._timeout = groups.default_timeout()
        self._stage = 0

    def link(self) -> Tree:
        """Tries each way in turn. All ranks take the same one, and give it up if it fails on any.

        A way starts gloo and returns its options, or returns None if it does not apply to this job.
        """
        ways = [self._as_set_for_gloo, self._as_set_for_nccl, self._on_route_to_master, self._as_gloo_chooses]
        failures = []
        for way in ways:
            try:
                options = way()
                if options is not None:
                    links = self._on_all_ranks("connect", partial(self._connect, options))
                    return Tree(self._rank, self._world, links)
            except Unreachable as failure:
                failures.append(failure)
        raise failures[0]

    def _as_set_for_gloo(self) -> object:
        """What works for the job's own gloo groups works for the links too."""
        setting = ""
        if os.environ.get("GLOO_SOCKET_IFNAME") or not groups.any_is_asynchronous():
            setting = "set"
        if not self._first_of_all(setting):
            return None
        return self._as_gloo_chooses()

    def _as_set_for_nccl(self) -> object:
        if not self._first_of_all(os.environ.get("NCCL_SOCKET_IFNAME", "")):
            return None
        return self._on_all_ranks(
            "start", lambda: start_gloo(_CONNECT_TIMEOUT, interface=interfaces.nccl_interface())
        )

    def _on_route_to_master(self) -> object:
        master = interfaces.master_host(self._store)
        own_address = self._on_all_ranks("start", lambda: interfaces.address_towards(master))
        # On the master's own host that route may be the loopback. The route to a remote rank is taken there.
        is_loopback = ipaddress.ip_address(own_address).is_loopback
        remote_address = self._first_of_all("" if is_loopback else own_address)

        def start() -> object:
            if is_loopback and remote_address:
                return start_gloo(_CONNECT_TIMEOUT, hostname=interfaces.address_towards(remote_address))
            return start_gloo(_CONNECT_TIMEOUT, hostname=own_address)

        return self._on_all_ranks("start", start)

    def _as_gloo_chooses(self) -> object:
        return self._on_all_ranks("start", lambda: start_gloo(_CONNECT_TIMEOUT))

    def _connect(self, options: object) -> dict[int, Link]:
        store = PrefixStore(f"links/{self._stage}", self._store)
        peers = neighbours(self._rank, self._world)
        return {peer: Link(store, self._rank, peer, options, self._timeout) for peer in peers}

    def _on_all_ranks(self, doing: str, action: Callable[[], T]) -> T:
        """Runs the action on each rank. If it fails on any, all raise Unreachable with the same text."""
        own_failure = ""
        try:
            result = action()
        except (OSError, RuntimeError, ValueError) as error:
            own_failure = f"cannot {doing} on rank {self._rank} ({socket.gethostname()}): {error}"
        failure = self._first_of_all(own_failure)
        if failure:
            raise Unreachable(failure)
        return result

    def _first_of_all(self, text: str) -> str:
        """Waits for all ranks, and gives each the first text that was not empty, if there was one."""
        self._stage += 1
        key = f"stage/{self._stage}"
        if text:
            self._store.compare_set(f"{key}/text", "", text)
        if self._store.add(f"{key}/count", 1) == self._world:
            first = ""
            if self._store.check([f"{key}/text"]):
                first = self._store.get(f"{key}/text").decode()
            self._store.set(key, f":{first}")  # The colon keeps the value from being empty.
        self._store.wait([key], self._timeout)
        return self._store.get(key).decode().removeprefix(":")
