"""Finds out why the ranks' checksums do not add up in a vote, and words the error."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol, TypeVar

from keepstep._distributed.log import progress
from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._report import rank_table

T = TypeVar("T")

# Each of these two completes the headline "Ranks disagree, ...".
DEADLOCK = "and none of them can go on"
GARBAGE = "and their collectives do not match: any that finished may have given garbage"
SAME_ORDER = "Every rank must make the same collective calls in the same order."


class AllReduce(Protocol):
    def __call__(self, value: T, merge: Callable[[T, T], T]) -> T: ...


class CallSite(NamedTuple):
    """A collective's signature, with the user's line that called for it."""

    signature: str
    line: str


def mismatch_report(log: CollectiveLog, all_reduce: AllReduce) -> str:
    """The text of the error, or nothing if some ranks are merely ahead with asynchronous collectives.

    Collective: all ranks call it right after a vote whose checksum was off, and all get the same text.
    """
    merged = all_reduce(log.progress(), progress.merge_progress)
    without_pairs = {group_id: group for group_id, group in merged.items() if not group_id.pair}
    group_ids = progress.unsettled_groups(without_pairs)
    mismatch = progress.first_mismatch(all_reduce(log.history(group_ids), progress.merge_ranks))
    # Equal counts with different hashes prove a mismatch even if it has dropped out of the history.
    has_equal_counts = any(len(merged[group_id].by_count()) == 1 for group_id in group_ids)
    if not mismatch and not has_equal_counts:
        return ""

    doing = {}
    for issued, ranks in mismatch.items():
        for rank in progress.ranks_in(ranks):
            doing[rank] = f"{issued.signature}   {issued.line}"
    lines = [f"Ranks disagree, {GARBAGE}."]
    if doing:
        lines.append(rank_table(doing))
    lines.append(SAME_ORDER)
    return "\n".join(lines)


def kind_of(signature: str) -> str:
    """The name of the collective in a signature, such as "all_reduce"."""
    return signature.split()[0].rstrip(",")


def advice_on_arguments(calls: Collection[CallSite]) -> str:
    """Advice if the ranks' distinct `calls` are one call of the user's with different arguments."""
    sites = {(kind_of(call.signature), call.line) for call in calls}
    if len(calls) < 2 or len(sites) > 1:
        return ""
    kind, line = sites.pop()
    if not line:
        return ""
    without_root = {call.signature.partition(", root")[0] for call in calls}
    if len(without_root) == 1:
        return "The ranks give this call different arguments: its root must be the same on all."
    advice = "The ranks give this call arguments of different sizes or dtypes, and it needs one shape."
    if kind == "all_gather":
        advice += " Pad them, or use all_gather_object."
    return advice


def sizes_report(calls: Sequence[CallSite]) -> str:
    """The error for a collective that the ranks were about to issue with different sizes, one call each."""
    table = rank_table({rank: f"{call.signature}   {call.line}" for rank, call in enumerate(calls)})
    advice = advice_on_arguments(set(calls))
    if not advice:
        advice = SAME_ORDER
    return "\n".join(["Ranks disagree, and their collectives do not match.", table, advice])
