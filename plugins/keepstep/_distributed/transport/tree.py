"""The ranks as a tree of links, and an all-reduce of Python values along it.

Each subtree is a range of ranks, so values are merged in the order of their ranks. The depth of the tree and
the number of a rank's links grow with the logarithm of the number of ranks.
"""

import contextlib
import enum
import pickle
from collections.abc import Callable, Mapping
from typing import TypeVar

from keepstep._distributed.c10d.link import Link

T = TypeVar("T")

_RADIX = 4


def _subtrees(rank: int, world: int) -> list[int]:
    """The first rank of each subtree under a rank, smallest subtree first."""
    firsts: list[int] = []
    stride = 1
    while rank % (stride * _RADIX) == 0 and stride < world:
        firsts += range(rank + stride, min(rank + stride * _RADIX, world), stride)
        stride *= _RADIX
    return firsts


def children(rank: int, world: int) -> list[int]:
    if rank == 0:
        return _subtrees(0, world)[:-1]
    return _subtrees(rank, world)


def parent(rank: int, world: int) -> int:
    """Rank 0 and its last subtree are each other's parent. These two roots swap halves, which saves a hop."""
    if rank == 0:
        return _subtrees(0, world)[-1]
    span = _RADIX
    while rank % span == 0:
        span *= _RADIX
    return rank - rank % span


def neighbours(rank: int, world: int) -> list[int]:
    """The order lets all ranks connect to their neighbours one after another without a deadlock."""
    return [*children(rank, world), parent(rank, world)]


class Cancellation(enum.Enum):
    """Why some rank will not take part in an all-reduce. The value is sent: no pickle is as short."""

    ATTEMPT = b"C"  # The rank is abandoning an attempt, and will resume.
    RUN = b"F"  # The rank has ended its run, and takes part in no later all-reduce either.


class Tree:
    """One rank's node of the tree. Only one thread may reduce, cancel and resume."""

    def __init__(self, rank: int, world: int, links: Mapping[int, Link]) -> None:
        self.rank = rank
        self.world = world
        self.links = dict(links)
        self._children = children(rank, world)
        self._parent = parent(rank, world)
        self._is_root = parent(self._parent, world) == rank
        self._cancellation: Cancellation | None = None
        self._cancelled_by: set[int] = set()

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T | Cancellation:
        """Collective: every rank gets the merged value of all, unless one of them cancels instead.

        `merge` takes the value of a range of ranks, and that of the range right after it.
        """
        if self._cancellation is not None:
            return self._cancellation
        for child in self._children:
            received = self._receive(child)
            if isinstance(received, Cancellation):
                return received
            value = merge(value, pickle.loads(received))

        self.links[self._parent].send(pickle.dumps(value))
        received = self._receive(self._parent)
        if isinstance(received, Cancellation):
            return received
        data: bytes | bytearray = received
        result: T = pickle.loads(data)
        if self._is_root:
            # What a root receives is only the other root's half.
            result = merge(value, result) if self.rank == 0 else merge(result, value)
            if self._children:
                data = pickle.dumps(result)

        # The last child has the deepest subtree, so it is served first.
        for child in reversed(self._children):
            self.links[child].send(data)
        return result

    def swap(self, values: Mapping[int, T]) -> dict[int, T] | Cancellation:
        """Collective: each rank gives each neighbour the value under its rank, and gets theirs in return."""
        for peer, link in self.links.items():
            link.send(pickle.dumps(values[peer]))
        theirs = {}
        for peer in self.links:
            received = self._receive(peer)
            if isinstance(received, Cancellation):
                return received
            theirs[peer] = pickle.loads(received)
        return theirs

    def _receive(self, peer: int) -> bytearray | Cancellation:
        """Waits for a neighbour's next message. A cancellation is passed on to all neighbours."""
        data = self.links[peer].receive()
        if len(data) > 1:
            return data
        cancellation = Cancellation(bytes(data))
        self._cancelled_by.add(peer)
        self.cancel(cancellation)
        return cancellation

    def cancel(self, cancellation: Cancellation) -> None:
        """Makes the first all-reduce that this rank has not finished return `cancellation` on every rank."""
        if self._cancellation in (cancellation, Cancellation.RUN):
            return
        self._cancellation = cancellation
        for link in self.links.values():
            # A peer that is lost needs no telling.
            with contextlib.suppress(RuntimeError):
                link.send(cancellation.value)

    def resume(self) -> bool:
        """Drops what was sent for a cancelled all-reduce. Returns False if some rank has ended its run.

        Collective: every rank calls it after its own `cancel`, which marks the end of what is to be dropped.
        """
        for peer in self.links:
            while peer not in self._cancelled_by and self._cancellation is not Cancellation.RUN:
                self._receive(peer)
        if self._cancellation is Cancellation.RUN:
            return False
        self._cancellation = None
        self._cancelled_by = set()
        return True

    def dead_neighbours(self) -> list[int]:
        # The list is a copy because the main thread clears the links as it disconnects.
        return [peer for peer, link in list(self.links.items()) if link.is_gone()]
