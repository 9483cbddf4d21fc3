"""Decides from all ranks' reports whether they can ever go on, and lists where they are. No communication.

A set of ranks is a bit mask, so ranks that are at the same place take no more room than one.
"""

from typing import NamedTuple

from keepstep._distributed.log.mismatches import kind_of
from keepstep._distributed.log.progress import (
    History,
    Issued,
    Progress,
    first_mismatch,
    merge_progress,
    merge_ranks,
    ranks_in,
    uneven,
    union,
)
from keepstep._guards.hang_report.whereabouts import Whereabouts
from keepstep._report import rank_table
from keepstep._step import Branch


class Place(NamedTuple):
    step: int
    is_blocked: bool
    where: Whereabouts
    unfinished: str = ""  # the oldest collective that its device has yet to finish
    has_started: bool = False  # that collective
    branches: tuple[Branch, ...] = ()


class Survey(NamedTuple):
    places: dict[Place, int]
    progress: Progress
    sees_all: bool = True  # whether the counts can be trusted

    def blocked(self) -> int:
        return union(ranks for place, ranks in self.places.items() if place.is_blocked)


def merge_surveys(one: Survey, other: Survey) -> Survey:
    places, progress = merge_ranks(one.places, other.places), merge_progress(one.progress, other.progress)
    return Survey(places, progress, one.sees_all and other.sees_all)


def _waits(survey: Survey) -> list[tuple[int, int]]:
    """Blocked ranks, each time with those that have not yet issued a collective that they have."""
    found, blocked = [], survey.blocked()
    for standing in survey.progress.values():
        behind = 0
        for ranks in standing.by_count().values():
            found += [(ranks & blocked, behind)] if ranks & blocked and behind else []
            behind |= ranks
    return found


def stalled(survey: Survey) -> int:
    """The ranks that hold others up, and wait for none themselves."""
    waits = _waits(survey)
    if waits:
        return union(behind for _, behind in waits) & ~union(waiting for waiting, _ in waits)
    # All hosts have issued the same. A device that has started a collective waits for those that have not.
    started = union(ranks for place, ranks in survey.places.items() if place.has_started)
    return union(ranks for place, ranks in survey.places.items() if place.unfinished) & ~started


def _wait_in_a_circle(survey: Survey) -> bool:
    waits, stuck, before = _waits(survey), survey.blocked(), 0
    while stuck != before:
        before, stuck = stuck, stuck & union(waiting for waiting, behind in waits if behind & stuck)
    return bool(stuck)


def is_deadlock(survey: Survey, history: History) -> bool:
    """False while some rank may yet release the others, however long it takes."""
    is_mismatched = union(first_mismatch(history).values()) & survey.blocked()
    return survey.sees_all and (bool(is_mismatched) or _wait_in_a_circle(survey))


def _stuck_in(survey: Survey, history: History) -> dict[int, Issued]:
    """For each rank, its first collective that cannot finish. A GPU's host has issued more since."""
    ranges, found = uneven(survey.progress), dict[int, Issued]()
    unmatched = {i: r for i, r in history.items() if i.number - 1 == ranges.get(i.group_id, [None])[0]}
    votes_first = sorted(unmatched.items(), key=lambda item: item[0].signature != "vote")
    for issued, ranks in (*votes_first, *first_mismatch(history).items()):
        found |= dict.fromkeys(ranks_in(ranks), issued)
    return found


def table(survey: Survey, history: History, ranks: int = -1, otherwise: str = "running") -> str:
    stuck = _stuck_in(survey, history)
    kinds = {kind_of(issued.signature) for issued in set(stuck.values())}
    rows: dict[int, tuple[str, str]] = {}
    for place, there in survey.places.items():
        for rank in ranks_in(there & ranks):
            doing, line = (stuck[rank].signature, stuck[rank].line) if rank in stuck else (otherwise, "")
            has_moved_on = line and line not in place.where.text
            where = f"{line}, and its host is now at {place.where.text}" if has_moved_on else place.where.text
            device = f"   (its device is at {place.unfinished})" if place.unfinished and not line else ""
            rows[rank] = kind_of(doing) if len(kinds) > 1 else doing, where + device
    width = max(len(doing) for doing, _ in rows.values()) + 3
    return rank_table({rank: f"{doing:{width}}{where}" for rank, (doing, where) in rows.items()})
