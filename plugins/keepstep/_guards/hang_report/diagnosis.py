"""Decides from all ranks' reports whether they can ever go on, and lists where they are.

A set of ranks is a bit mask, so ranks in the same state take no more room than one.
"""

from typing import NamedTuple

from keepstep._distributed.log.collectives import VOTES, GroupId
from keepstep._distributed.log.mismatches import kind_of
from keepstep._distributed.log.progress import (
    History,
    Issued,
    Progress,
    first_mismatch,
    merge_progress,
    merge_ranks,
    ranks_in,
    uneven_groups,
    union,
)
from keepstep._guards.hang_report.stacks import StackSummary
from keepstep._report import rank_table
from keepstep._step import Branch

_ALL_RANKS = -1


class DeviceState(NamedTuple):
    """The oldest collective that a rank's device has yet to finish, if the Flight Recorder knows of one."""

    unfinished: str = ""
    has_started: bool = False


class RankState(NamedTuple):
    """What a rank says of itself in a survey."""

    step: int
    is_blocked: bool
    stack: StackSummary
    device: DeviceState
    branches: tuple[Branch, ...]


class Survey(NamedTuple):
    """The merged answers of some ranks."""

    states: dict[RankState, int]
    progress: Progress
    sees_all: bool = True  # The counts in `progress` can be trusted only if this is true.

    def blocked(self) -> int:
        return union(ranks for state, ranks in self.states.items() if state.is_blocked)

    def progress_of(self, ranks: int) -> list[tuple[GroupId, tuple[int, int], str]]:
        """How far some ranks have come, in a form that can be compared and printed."""
        entries = []
        for group_id, group in self.progress.items():
            for position, there in group.ranks.items():
                if there & ranks:
                    # Python refuses to print a very long integer in decimal.
                    entries.append((group_id, position, f"{there & ranks:x}"))
        return sorted(entries)


def merge_surveys(one: Survey, other: Survey) -> Survey:
    states = merge_ranks(one.states, other.states)
    progress = merge_progress(one.progress, other.progress)
    return Survey(states, progress, one.sees_all and other.sees_all)


class _Wait(NamedTuple):
    waiting: int  # These ranks are blocked.
    behind: int  # These have yet to issue a collective that the waiting ranks have issued.


def _waits(survey: Survey) -> list[_Wait]:
    blocked = survey.blocked()
    waits = []
    for group in survey.progress.values():
        behind = 0
        for ranks in group.by_count().values():
            if behind and ranks & blocked:
                waits.append(_Wait(ranks & blocked, behind))
            behind |= ranks
    return waits


def stragglers(survey: Survey) -> int:
    """The ranks that hold others up, and wait for none themselves."""
    waits = _waits(survey)
    if waits:
        return union(wait.behind for wait in waits) & ~union(wait.waiting for wait in waits)
    # All hosts have issued the same. A device that has started a collective waits for those that have not.
    unfinished = union(ranks for state, ranks in survey.states.items() if state.device.unfinished)
    started = union(ranks for state, ranks in survey.states.items() if state.device.has_started)
    return unfinished & ~started


def _wait_in_a_cycle(survey: Survey) -> bool:
    """Keeps dropping each blocked rank that waits for none of those left. Any that remain are stuck."""
    waits = _waits(survey)
    stuck = survey.blocked()
    while True:
        still_stuck = stuck & union(wait.waiting for wait in waits if wait.behind & stuck)
        if still_stuck == stuck:
            return stuck != 0
        stuck = still_stuck


def is_deadlock(survey: Survey, history: History) -> bool:
    """This is false as long as some rank may yet release the others, however long it takes."""
    if not survey.sees_all:
        return False
    mismatched = union(first_mismatch(history).values())
    return bool(mismatched & survey.blocked()) or _wait_in_a_cycle(survey)


def _stuck_collectives(survey: Survey, history: History) -> dict[int, Issued]:
    """For each rank, the first of its collectives that cannot finish. A GPU's host has issued more since."""
    ranges = uneven_groups(survey.progress)
    votes = []
    collectives = []
    for issued, ranks in history.items():
        if issued.group_id in ranges and issued.number == ranges[issued.group_id].least + 1:
            if issued.group_id == VOTES:
                votes.append((issued, ranks))
            else:
                collectives.append((issued, ranks))
    # A later entry replaces an earlier one: a mismatch says the most, and a vote the least.
    stuck = {}
    for issued, ranks in [*votes, *collectives, *first_mismatch(history).items()]:
        stuck.update(dict.fromkeys(ranks_in(ranks), issued))
    return stuck


def _describe_position(state: RankState, line: str) -> str:
    """Tells where a rank is. `line` is the user's line that issued its stuck collective, if that is known."""
    if line and line not in state.stack.text:
        return f"{line}, and its host is now at {state.stack.text}"
    if not line and state.device.unfinished:
        return f"{state.stack.text}   (its device is at {state.device.unfinished})"
    return state.stack.text


def table(survey: Survey, history: History, ranks: int = _ALL_RANKS, otherwise: str = "running") -> str:
    """Lists the collective that each rank is stuck in, or else `otherwise`, and where the rank is."""
    stuck = _stuck_collectives(survey, history)
    # Sizes and dtypes are shown only if the kinds of collective do not tell the ranks apart.
    shows_only_kinds = len({kind_of(issued.signature) for issued in set(stuck.values())}) > 1
    doing = {}
    positions = {}
    for state, there in survey.states.items():
        for rank in ranks_in(there & ranks):
            doing[rank] = otherwise
            line = ""
            if rank in stuck:
                doing[rank] = stuck[rank].signature
                line = stuck[rank].line
            if shows_only_kinds:
                doing[rank] = kind_of(doing[rank])
            positions[rank] = _describe_position(state, line)
    width = max(len(text) for text in doing.values()) + 3
    return rank_table({rank: f"{doing[rank]:{width}}{positions[rank]}" for rank in doing})
