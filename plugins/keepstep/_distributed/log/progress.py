"""How far the ranks have come in their process groups, in forms that merge up a tree. No communication.

A set of ranks is a bit mask.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

K = TypeVar("K")


class GroupId(NamedTuple):
    """Names a process group, or a pair within one, alike on all ranks."""

    name: str
    first_rank: int
    pair: tuple[int, ...] = ()  # for send and recv: sender, receiver and tag


VOTES = GroupId("votes", 0)  # the coordinator's own, which are counted like a group's collectives


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    on_cpu: bool
    sparse_dims: int


class Collective(NamedTuple):
    group_id: GroupId
    number: int
    operator: str
    tensors: list[Any]  # a Spec, or nested lists of them, for each tensor argument
    options: dict[str, Any]


class Standing(NamedTuple):
    """Of the members of one group that have been heard."""

    size: int
    ranks: dict[tuple[int, int], int]  # by their count of collectives, and the hash of those
    ends: int = 0  # both ranks of a pair, of which one may not know it yet

    def by_count(self) -> dict[int, int]:
        """In rising order."""
        found = {0: self.ends & ~union(self.ranks.values())}
        for (count, _), ranks in sorted(self.ranks.items()):
            found[count] = found.get(count, 0) | ranks
        return {count: ranks for count, ranks in found.items() if ranks}


Progress = dict[GroupId, Standing]


def union(masks: Iterable[int]) -> int:
    found = 0
    for mask in masks:
        found |= mask
    return found


def ranks_in(mask: int) -> list[int]:
    return [rank for rank, digit in enumerate(reversed(f"{mask:b}")) if digit == "1"]


def merge_ranks(one: Mapping[K, int], other: Mapping[K, int]) -> dict[K, int]:
    return {**one, **{key: one.get(key, 0) | ranks for key, ranks in other.items()}}


def merge_progress(one: Progress, other: Progress) -> Progress:
    """Leaves out the groups whose members have all been heard, and agree."""
    found = one | other
    for key in one.keys() & other.keys():
        ranks = merge_ranks(one[key].ranks, other[key].ranks)
        found[key] = one[key]._replace(ranks=ranks)
        if len(ranks) == 1 and union(ranks.values()).bit_count() == one[key].size:
            del found[key]
    return found


def uneven(progress: Progress) -> dict[GroupId, tuple[int, int]]:
    """The least and the most collectives, for each group whose members differ in their counts."""
    counts = {key: standing.by_count() for key, standing in progress.items()}
    return {key: (min(each), max(each)) for key, each in counts.items() if len(each) > 1}


class Issued(NamedTuple):
    """A collective, as a report shows it."""

    group_id: GroupId
    number: int
    signature: str  # what must be equal on all members
    line: str  # of the user's code that has called for it, if that is known


History = dict[Issued, int]  # with the ranks


def unsettled(progress: Progress, most: int = 32) -> list[GroupId]:
    """The groups whose history may explain a hang, first those that are certain to."""
    differing = {key: s for key, s in progress.items() if len(s.ranks) > 1 or len(s.by_count()) > 1}
    return sorted(differing, key=lambda key: (len(differing[key].by_count()) > 1, key))[:most]


def first_mismatch(history: History) -> History:
    """What the ranks issued at the first place where two differ. Under NCCL the hosts have moved on since."""
    signatures: dict[tuple[int, GroupId], set[str]] = {}
    for issued in history:
        if not issued.group_id.pair:
            signatures.setdefault((issued.number, issued.group_id), set()).add(issued.signature)
    first = min((place for place, found in signatures.items() if len(found) > 1), default=None)
    return {issued: ranks for issued, ranks in history.items() if (issued.number, issued.group_id) == first}
