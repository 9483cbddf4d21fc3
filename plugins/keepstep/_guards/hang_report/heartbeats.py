"""Tells, from a rank's neighbours alone, whether a wait could be a deadlock. A healthy wait never could.

If one rank has issued just what another has, and then more, the other will catch up. Every deadlock has two
neighbours in the tree of which neither is merely ahead. So a wait for a slow rank costs the store nothing.
"""

import struct
from typing import NamedTuple

from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._distributed.transport.tree import Tree

# A heartbeat is followed by the end of the user's line at which the rank is, for the report of its death.
_LINE_BYTES = 200
_FORMAT = struct.Struct(f"<qqq{_LINE_BYTES}s")


class Heartbeat(NamedTuple):
    """What a blocked rank has issued since the last vote at which all ranks agreed."""

    verified_votes: int
    length: int
    digest: int


_NOT_BLOCKED = Heartbeat(-1, 0, 0)


class Heartbeats:
    """Keeps the latest heartbeat of each neighbour."""

    def __init__(self, log: CollectiveLog, tree: Tree, last_seen: dict[int, str]) -> None:
        """It writes each neighbour's line to `last_seen`."""
        self._last_seen = last_seen
        self._log = log
        self._tree = tree
        self._latest = dict.fromkeys(tree.links, _NOT_BLOCKED)

    def beat(self, is_blocked: bool, line: str) -> bool:
        """Swaps heartbeats. Returns whether this rank and a neighbour are blocked on different paths."""
        if not is_blocked:
            self._swap(_NOT_BLOCKED, line)
            return False
        own = self._log.unverified()
        self._swap(Heartbeat(own.verified_votes, own.length, hash(tuple(own.patterns))), line)
        for theirs in self._latest.values():
            # Of two neighbours, the one that has issued more can check the other against its own beginning.
            is_comparable = theirs.verified_votes == own.verified_votes and theirs.length <= own.length
            if is_comparable and hash(tuple(own.patterns[: theirs.length])) != theirs.digest:
                return True
        return False

    def _swap(self, own: Heartbeat, line: str) -> None:
        packed = _FORMAT.pack(*own, line.encode(errors="replace")[-_LINE_BYTES:])
        for peer, link in self._tree.links.items():
            data = link.swap_heartbeat(packed)
            if data is not None:
                *numbers, their_line = _FORMAT.unpack_from(data)
                self._latest[peer] = Heartbeat(*numbers)
                self._last_seen[peer] = their_line.rstrip(b"\0").decode(errors="replace")
