"""Decides from all ranks' reports whether they can ever go on, and words that. No communication.

A set of ranks is a bit mask, so ranks that are at the same place take no more room than one.
"""

from collections.abc import Mapping
from typing import NamedTuple

from keepstep._distributed.mismatches import DEADLOCK
from keepstep._distributed.progress import (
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

# The first whose function is on some ranks' stacks, and not on all.
_ADVICE = {
    "save_checkpoint": "save_checkpoint is collective: call it on every rank, not under `is_global_zero`.",
    "log_dir": "trainer.log_dir is collective: read it on every rank, or use default_root_dir.",
    "_sync_dist": "A metric's compute() is collective: call it on all ranks, or set sync_on_compute=False.",
    "log": "sync_dist=True is collective: log the key on every rank, or pass rank_zero_only=True.",
    "_get_cache": "A key that is logged with sync_dist=True, or a Metric, must be logged on every rank.",
    "end_together": "Some ranks have ended the run. Set should_stop on all of them.",
    "state_dict": "state_dict() of a sharded model is collective: call it on every rank.",
    "summon_full_params": "summon_full_params is collective: enter it on every rank.",
    "generate": "generate() on a sharded model is collective: call it on all ranks, or in a Lockstep step.",
}
_BY_HAND = "Every rank must make the same collective calls in the same order. Look for one under an `if`."
_SAME_CALL = "The ranks give this call different arguments, or some have skipped an earlier one like it."
_DIVERGENCE = "The ranks took different paths through the model, or have different numbers of batches."
_OFFERS = {_ADVICE["end_together"]: " For uneven data, add Lockstep().", _DIVERGENCE: " Add Lockstep()."}


class Place(NamedTuple):
    step: int
    is_blocked: bool
    where: Whereabouts
    unfinished: str = ""  # the oldest collective that its device has yet to finish
    has_started: bool = False  # that collective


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
    kinds = {issued.signature.split()[0].rstrip(",") for issued in set(stuck.values())}
    rows: dict[int, tuple[str, str]] = {}
    for place, there in survey.places.items():
        for rank in ranks_in(there & ranks):
            doing, line = (stuck[rank].signature, stuck[rank].line) if rank in stuck else (otherwise, "")
            has_moved_on = line and line not in place.where.text
            where = f"{line}, and its host is now at {place.where.text}" if has_moved_on else place.where.text
            device = f"   (its device is at {place.unfinished})" if place.unfinished and not line else ""
            rows[rank] = doing.split()[0].rstrip(",") if len(kinds) > 1 else doing, where + device
    width = max(len(doing) for doing, _ in rows.values()) + 3
    return rank_table({rank: f"{doing:{width}}{where}" for rank, (doing, where) in rows.items()})


def report(
    survey: Survey,
    history: History,
    offers_lockstep: bool = True,
    own_advice: Mapping[str, str] = {},
    otherwise: str = "running",
    outcome: str = DEADLOCK,
) -> str:
    """`own_advice` is the host's."""
    steps = sorted({place.step for place in survey.places})
    when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    headline = f"Ranks disagree at {when}, {outcome}."
    advice = _advice([place.where for place in survey.places], {**own_advice, **_ADVICE, **own_advice})
    calls = {(each.signature.split()[0].rstrip(","), each.line) for each in first_mismatch(history)}
    if advice == _BY_HAND and len(calls) == 1 and all(line for _, line in calls):
        advice = _SAME_CALL
    advice += _OFFERS.get(advice, "") * offers_lockstep
    return "\n".join([headline, table(survey, history, otherwise=otherwise), advice])


def _advice(places: list[Whereabouts], by_function: Mapping[str, str]) -> str:
    for function, advice in by_function.items():
        if 0 < sum(function in place.functions for place in places) < len(places):
            return advice
    engines = {"_engine_run_backward", "unshard", "fetch_sub_module"}
    is_in_engine = any(engines & place.functions for place in places)
    return _DIVERGENCE if is_in_engine and not any(place.is_by_hand for place in places) else _BY_HAND
