"""Finds out why the checksum of the ranks' collectives is off at a vote."""

from collections.abc import Callable
from typing import Any

from keepstep._distributed import progress
from keepstep._distributed.ledger import Ledger
from keepstep._report import rank_table

DEADLOCK = "and none of them can go on"
GARBAGE = "and their collectives do not match: any that finished may have given garbage"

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
    return "\n".join([headline, *lines, "Every rank must make the same collective calls in the same order."])
