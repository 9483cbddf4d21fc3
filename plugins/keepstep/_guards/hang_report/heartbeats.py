"""Tells, from a rank's neighbours alone, whether a wait could be a deadlock. A healthy wait never could.

If one rank has issued just what another has, and then more, the other will catch up. Every deadlock has two
neighbours in the tree of which neither is merely ahead. So a wait for a slow rank costs the store nothing.
"""

import struct
from typing import NamedTuple

from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._distributed.transport.tree import Tree

_FORMAT = struct.Struct("<qqq")


class Heartbeat(NamedTuple):
    """What a blocked rank has issued since the last vote at which all ranks agreed."""

    verified_votes: int
    length: int
    digest: int


_NOT_BLOCKED = Heartbeat(-1, 0, 0)


class Heartbeats:
    """Keeps the latest heartbeat of each neighbour."""

    def __init__(self, log: CollectiveLog, tree: Tree) -> None:
        self._log = log
        self._tree = tree
        self._latest = dict.fromkeys(tree.links, _NOT_BLOCKED)

    def beat(self, is_blocked: bool) -> bool:
        """Swaps heartbeats. Returns whether this rank and a neighbour are blocked on different paths."""
        if not is_blocked:
            self._swap(_NOT_BLOCKED)
            return False
        own = self._log.unverified()
        self._swap(Heartbeat(own.verified_votes, own.length, hash(tuple(own.patterns))))
        for theirs in self._latest.values():
            # Of two neighbours, the one that has issued more can check the other against its own beginning.
            is_comparable = theirs.verified_votes == own.verified_votes and theirs.length <= own.length
            if is_comparable and hash(tuple(own.patterns[: theirs.length])) != theirs.digest:
                return True
        return False

    def _swap(self, own: Heartbeat) -> None:
        for peer, link in self._tree.links.items():
            data = link.swap_heartbeat(_FORMAT.pack(*own))
            if data is not None:
                self._latest[peer] = Heartbeat(*_FORMAT.unpack_from(data))
