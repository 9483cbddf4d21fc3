"""Tells, from a rank's neighbours alone, whether a wait could be a deadlock. A healthy wait is not.

If one rank has issued just what another has, and then more, the other will catch up. Every deadlock has two
neighbours of which neither is merely ahead.
"""

import struct
from typing import NamedTuple

from keepstep._distributed.log.ledger import Ledger
from keepstep._distributed.transport.tree import Tree

_FORMAT = struct.Struct("<qqq")


class Pulse(NamedTuple):
    votes: int  # that were verified. -1 while the rank moves.
    issued: int  # since then
    digest: int  # of those


_MOVING = Pulse(-1, 0, 0)


class Pulses:
    def __init__(self, ledger: Ledger, tree: Tree) -> None:
        self._ledger, self._tree = ledger, tree
        self._latest = dict.fromkeys(tree.links, _MOVING)

    def has_parted(self, is_blocked: bool) -> bool:
        """Swaps pulses. True if this rank and a neighbour stand still, on different paths."""
        votes, issued, patterns = self._ledger.trail() if is_blocked else (-1, 0, [])
        own = Pulse(votes, issued, hash(tuple(patterns)))
        for peer, link in self._tree.links.items():
            if (data := link.swap_pulse(_FORMAT.pack(*own))) is not None:
                self._latest[peer] = Pulse(*_FORMAT.unpack_from(data))
        behind = (each for each in self._latest.values() if each.votes == votes and each.issued <= issued)
        return is_blocked and any(hash(tuple(patterns[: each.issued])) != each.digest for each in behind)
