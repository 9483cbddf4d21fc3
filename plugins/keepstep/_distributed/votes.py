"""What the ranks say in a vote, and how it adds up. Ranks that say the same take no more room than one."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

Run = tuple[Any, int]  # a value, and how many ranks in a row have given it


class Tally(NamedTuple):
    runs: list[Run]
    sums: Sequence[int]
    some: int  # the bits that any rank has set
    every: int  # the bits that all have set

    def of_each_rank(self) -> list[Any]:
        found = []
        for value, ranks in self.runs:
            found += [value] * ranks
        return found

    def firsts(self) -> dict[Any, int]:
        """Each distinct value, with the lowest rank that has given it."""
        found: dict[Any, int] = {}
        for (value, _), rank in zip(
            self.runs, accumulate((n for _, n in self.runs), initial=0), strict=False
        ):
            found.setdefault(value, rank)
        return found


class Rider:
    """A value that goes along with the next vote, whatever that is about."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self.heard: Tally | None = None


# What the ranks are voting on, their held signals, their checksum of collectives and their riders' values,
# and then a Tally's fields. A plain tuple, because a named one takes three times as long to send.
Ballot = tuple[set[Any], set[int], int | None, list[list[Run]], list[Run], Sequence[int], int, int]


def _joined(lower: list[Run], higher: list[Run]) -> list[Run]:
    (last, count), (first, more) = lower[-1], higher[0]
    return [*lower[:-1], (last, count + more), *higher[1:]] if last == first else lower + higher


def merge(lower: Ballot, higher: Ballot) -> Ballot:
    kinds, signals, checksum, riders, runs, sums, some, every = lower
    return (
        kinds | higher[0],
        signals | higher[1],
        None if checksum is None or higher[2] is None else checksum + higher[2],
        list(map(_joined, riders, higher[3])),
        _joined(runs, higher[4]),
        tuple(map(add, sums, higher[5])),
        some | higher[6],
        every & higher[7],
    )
