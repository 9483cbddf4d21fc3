"""Finds out why the checksum of the ranks' collectives is off at a vote."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from keepstep._distributed.log import progress
from keepstep._distributed.log.ledger import Ledger
from keepstep._report import rank_table

DEADLOCK = "and none of them can go on"
GARBAGE = "and their collectives do not match: any that finished may have given garbage"
SAME_ORDER = "Every rank must make the same collective calls in the same order."

AllReduce = Callable[[Any, Callable[[Any, Any], Any]], Any]


def mismatch_report(ledger: Ledger, all_reduce: AllReduce) -> str:
    """Empty if some ranks have only issued more than others so far. Collective."""
    standings = all_reduce(ledger.progress(), progress.merge_progress)
    group_ids = progress.unsettled({key: each for key, each in standings.items() if not key.pair})
    mismatch = progress.first_mismatch(all_reduce(ledger.history(group_ids), progress.merge_ranks))
    if not (mismatch or any(len(standings[key].by_count()) == 1 for key in group_ids)):
        return ""
    doing = {
        r: f"{i.signature}   {i.line}" for i, ranks in mismatch.items() for r in progress.ranks_in(ranks)
    }
    lines = [rank_table(doing)] if doing else []
    headline = f"Ranks disagree, {GARBAGE}."
    return "\n".join([headline, *lines, SAME_ORDER])


def kind_of(signature: str) -> str:
    return signature.split()[0].rstrip(",")


def advice_on_arguments(calls: Collection[tuple[str, str]]) -> str:
    """Takes each distinct signature with its line. Empty unless one call has got different arguments."""
    places = {(kind_of(signature), line) for signature, line in calls}
    if len(calls) < 2 or len(places) > 1 or not all(line for _, line in places):
        return ""
    if len({signature.partition(", root")[0] for signature, _ in calls}) == 1:
        return "The ranks give this call different arguments: its root must be the same on all."
    problem = "The ranks give this call arguments of different sizes or dtypes, and it needs one shape."
    cure = " Pad them, or use all_gather_object." if places.pop()[0] == "all_gather" else ""
    return problem + cure


def sizes_report(calls: Sequence[tuple[str, str]]) -> str:
    """Takes each rank's signature and line."""
    table = rank_table({rank: "   ".join(call) for rank, call in enumerate(calls)})
    advice = advice_on_arguments(set(calls)) or SAME_ORDER
    return "\n".join(["Ranks disagree, and their collectives do not match.", table, advice])
