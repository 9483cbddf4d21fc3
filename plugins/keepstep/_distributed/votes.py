"""What the ranks say in a vote, and how it adds up. Ranks that say the same take no more room than one."""

from collections.abc import Hashable, Sequence
from operator import add
from typing import Any, NamedTuple

# Values are run-length encoded: a run is a value, and the number of ranks in a row that have given it.
Run = tuple[Any, int]


class VoteResult(NamedTuple):
    """What every rank gets from a vote."""

    runs: list[Run]
    sums: Sequence[int]  # These are the element-wise sums of the ranks' numbers.
    some: int  # These are the bits that any rank has set in its mask.
    every: int  # These are the bits that all ranks have set.

    def of_each_rank(self) -> list[Any]:
        values = []
        for value, count in self.runs:
            values += [value] * count
        return values

    def firsts(self) -> dict[Any, int]:
        """Each distinct value, with the lowest rank that has given it."""
        first_ranks: dict[Hashable, int] = {}
        rank = 0
        for value, count in self.runs:
            first_ranks.setdefault(value, rank)
            rank += count
        return first_ranks


class DeferredVote:
    """A value that travels with the next vote, whatever that is about, and so costs no exchange."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self.heard: VoteResult | None = None  # The next vote puts the values of all ranks here.


# This is what a range of ranks sends up the tree. A named tuple would take three times as long to send.
VoteMessage = tuple[
    set[Hashable],  # What the ranks think that they are voting on.
    set[int],  # Their counts of held signals.
    int | None,  # The sum of their logs' checksums.
    list[list[Run]],  # The values of each deferred vote.
    list[Run],  # This and the next three are the fields of the VoteResult.
    Sequence[int],
    int,
    int,
]


def _join_runs(lower: list[Run], higher: list[Run]) -> list[Run]:
    last_value, last_count = lower[-1]
    first_value, first_count = higher[0]
    if last_value == first_value:
        return [*lower[:-1], (last_value, last_count + first_count), *higher[1:]]
    return lower + higher


def merge_votes(lower: VoteMessage, higher: VoteMessage) -> VoteMessage:
    """Merges the message of a range of ranks with that of the range right after it.

    Ranks that disagree may send lists of different lengths. That must not raise here, since every rank needs
    the merged kinds to report the disagreement.
    """
    kinds, signals, checksum, deferred, runs, sums, some, every = lower
    more_kinds, more_signals, more_checksum, more_deferred, more_runs, more_sums, more_some, more_every = (
        higher
    )
    total_checksum = None
    if checksum is not None and more_checksum is not None:
        total_checksum = checksum + more_checksum
    return (
        kinds | more_kinds,
        signals | more_signals,
        total_checksum,
        list(map(_join_runs, deferred, more_deferred)),
        _join_runs(runs, more_runs),
        tuple(map(add, sums, more_sums)),
        some | more_some,
        every & more_every,
    )
