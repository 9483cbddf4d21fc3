"""How far the ranks have come in their process groups, in forms that merge on the way up a tree.

A set of ranks is a bit mask, so ranks that agree take little more room than one. Nothing here communicates.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from keepstep._distributed.log.collectives import GroupId

K = TypeVar("K")

_MOST_UNSETTLED_GROUPS = 32


def union(masks: Iterable[int]) -> int:
    ranks = 0
    for mask in masks:
        ranks |= mask
    return ranks


def ranks_in(mask: int) -> list[int]:
    digits = reversed(f"{mask:b}")
    return [rank for rank, digit in enumerate(digits) if digit == "1"]


def merge_ranks(one: Mapping[K, int], other: Mapping[K, int]) -> dict[K, int]:
    """Merges two mappings to sets of ranks."""
    merged = dict(one)
    for key, ranks in other.items():
        merged[key] = merged.get(key, 0) | ranks
    return merged


class GroupProgress(NamedTuple):
    """How far those members of one group have come that have reported so far."""

    size: int
    ranks: dict[tuple[int, int], int]  # The key is their count of collectives and the hash of those.
    pair_ranks: int = 0  # A pair names both of its ranks, because one of them may not know of it yet.

    def by_count(self) -> dict[int, int]:
        """The ranks that have issued each number of collectives, lowest number first."""
        counts = {0: self.pair_ranks & ~union(self.ranks.values())}
        for (count, _), ranks in sorted(self.ranks.items()):
            counts[count] = counts.get(count, 0) | ranks
        return {count: ranks for count, ranks in counts.items() if ranks}


Progress = dict[GroupId, GroupProgress]


def merge_progress(one: Progress, other: Progress) -> Progress:
    """Drops each group whose members have all reported and agree, which keeps the messages small."""
    merged = one | other
    for group_id in one.keys() & other.keys():
        group = one[group_id]
        ranks = merge_ranks(group.ranks, other[group_id].ranks)
        if len(ranks) == 1 and union(ranks.values()).bit_count() == group.size:
            del merged[group_id]
        else:
            merged[group_id] = group._replace(ranks=ranks)
    return merged


class CountRange(NamedTuple):
    """The numbers of collectives that the slowest and the fastest member of a group have issued."""

    least: int
    most: int


def uneven_groups(progress: Progress) -> dict[GroupId, CountRange]:
    """The groups in which some members have issued more collectives than others."""
    ranges = {}
    for group_id, group in progress.items():
        counts = group.by_count()
        if len(counts) > 1:
            ranges[group_id] = CountRange(min(counts), max(counts))
    return ranges


def unsettled_groups(progress: Progress) -> list[GroupId]:
    """The groups whose history may explain a hang.

    Members with equal counts and different hashes certainly disagree, so their groups come first.
    """
    mismatched = []
    uneven = []
    for group_id in sorted(progress):
        group = progress[group_id]
        if len(group.by_count()) > 1:
            uneven.append(group_id)
        elif len(group.ranks) > 1:
            mismatched.append(group_id)
    return (mismatched + uneven)[:_MOST_UNSETTLED_GROUPS]


class Issued(NamedTuple):
    """A collective as a report shows it."""

    group_id: GroupId
    number: int
    signature: str  # This text must be equal on all members.
    line: str  # This is the user's line that called for it, or empty if an engine did.


# A history maps each collective to the ranks that have issued it.
History = dict[Issued, int]


def first_mismatch(history: History) -> History:
    """What each rank issued at the first position where two differ. Under NCCL, hosts move on beyond it."""
    signatures: dict[tuple[int, GroupId], set[str]] = {}
    for issued in history:
        if not issued.group_id.pair:
            signatures.setdefault((issued.number, issued.group_id), set()).add(issued.signature)
    mismatches = [position for position, found in signatures.items() if len(found) > 1]
    if not mismatches:
        return {}
    first = min(mismatches)
    return {issued: ranks for issued, ranks in history.items() if (issued.number, issued.group_id) == first}
