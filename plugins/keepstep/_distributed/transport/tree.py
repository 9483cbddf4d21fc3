"""The ranks as a tree of links, and an all-reduce of Python values along it.

Each subtree is a range of ranks, so values are merged in the order of their ranks. Depth and the number of
a rank's links grow with the logarithm of the number of ranks.
"""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_RADIX = 4
_CANCEL, _FINAL = b"C", b"F"  # shorter than any pickle


def _subtrees(rank: int, world: int) -> list[int]:
    found, stride = list[int](), 1
    while rank % (stride * _RADIX) == 0 and stride < world:
        found += range(rank + stride, min(rank + stride * _RADIX, world), stride)
        stride *= _RADIX
    return found


def children(rank: int, world: int) -> list[int]:
    return _subtrees(rank, world)[: None if rank else -1]


def parent(rank: int, world: int) -> int:
    """Rank 0 and its last subtree are each other's parent. They swap their halves, which saves a hop."""
    if rank == 0:
        return _subtrees(0, world)[-1]
    span = _RADIX
    while rank % span == 0:
        span *= _RADIX
    return rank - rank % span


def neighbours(rank: int, world: int) -> list[int]:
    """In an order in which all ranks can connect to theirs, one after another."""
    return [*children(rank, world), parent(rank, world)]


class Cancelled(Exception):
    """Some rank will not take part in the all-reduce. If that `is_final`, then in no later one either."""

    def __init__(self, is_final: bool) -> None:
        self.is_final = is_final


class Tree:
    """Only one thread may reduce, cancel and resume."""

    def __init__(self, rank: int, world: int, links: Mapping[int, Any]) -> None:
        self.rank, self.world, self.links = rank, world, dict(links)
        self._children, self._parent = children(rank, world), parent(rank, world)
        self._is_root = parent(self._parent, world) == rank
        self._notice, self._cancelled_by = b"", set[int]()

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """`merge` takes the value of some ranks, and that of the ranks right after them. Collective."""
        if self._notice:
            raise Cancelled(self._notice == _FINAL)
        for child in self._children:
            value = merge(value, pickle.loads(self._receive(child)))
        self.links[self._parent].send(pickle.dumps(value))
        result: T = pickle.loads(data := self._receive(self._parent))
        if self._is_root:
            result = merge(result, value) if self.rank else merge(value, result)
            data = pickle.dumps(result) if self._children else b""
        for child in reversed(self._children):  # the deepest first
            self.links[child].send(data)
        return result

    def swap(self, values: Mapping[int, T]) -> dict[int, T]:
        """Gives each neighbour its value, and returns theirs. Collective."""
        for peer, link in self.links.items():
            link.send(pickle.dumps(values[peer]))
        return {peer: pickle.loads(self._receive(peer)) for peer in self.links}

    def _receive(self, peer: int) -> bytes:
        data: bytes = self.links[peer].receive()
        if data in (_CANCEL, _FINAL):
            self._cancelled_by.add(peer)
            self.cancel(data == _FINAL)
            raise Cancelled(data == _FINAL)
        return data

    def cancel(self, is_final: bool) -> None:
        """Makes the next all-reduce that this rank has not finished raise on every rank."""
        notice = _FINAL if is_final else _CANCEL
        if self._notice not in (notice, _FINAL):
            self._notice = notice
            for link in self.links.values():
                with contextlib.suppress(RuntimeError):  # a lost peer needs no telling
                    link.send(notice)

    def resume(self) -> None:
        """Drops what was sent for a cancelled all-reduce. All ranks must call `cancel`, and then this."""
        for peer in self.links.keys() - self._cancelled_by:
            with contextlib.suppress(Cancelled):
                while self._notice != _FINAL:
                    self._receive(peer)
        if self._notice == _FINAL:
            raise Cancelled(is_final=True)
        self._notice, self._cancelled_by = b"", set()

    def gone(self) -> list[int]:
        """The neighbours that have died."""
        return [peer for peer, link in list(self.links.items()) if link.is_gone()]
