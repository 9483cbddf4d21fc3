"""Between two jobs nothing of keepstep runs, so a collective call there first waits for all ranks."""

import ast
import linecache
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

import torch.distributed as dist

from keepstep._config import winning_requests
from keepstep._distributed import RollCall
from keepstep._distributed.c10d import groups
from keepstep._errors import HangError
from keepstep._frames import calling_line, is_library, outwards
from keepstep._report import logger, rank_ranges, rank_table

_FIRST_RANK = re.compile(
    r"process_zero|main_process|should_save|\bis_(main|master|rank_?0|rank_zero)\b"
    r"|(rank|process_index)(\(\))? (== 0|in [(\[](-1, 0|0, -1))",
    re.IGNORECASE,
)
_GRACE_SECONDS = 5.0


def expect_all_ranks(callbacks: Iterable[object], call: str, advice: str) -> None:
    """Raises unless all ranks make this call next. A slow rank has as long as a collective would give it."""
    if not (request := winning_requests(callbacks).get("HangReport")):
        return
    roll_call, began, slow_after = (
        RollCall("call", call),
        time.monotonic(),
        (request.options or {})["slow_after"],
    )
    missing = roll_call.missing_after(1)
    is_for_one = bool(missing) and any(map(_is_for_the_first_rank, outwards(sys._getframe())))
    patience = _GRACE_SECONDS if is_for_one else groups.default_timeout().total_seconds()
    while missing:
        gone, seconds = [r for r in missing if groups.is_gone(dist.group.WORLD, r)], time.monotonic() - began
        doing = {dist.get_rank(): f"{call}   {calling_line()}"}
        table = rank_table(doing | {rank: "has exited" if rank in gone else "elsewhere" for rank in missing})
        if gone or seconds > patience:
            groups.abort_all()  # releases a peer that waits for this rank in a barrier
            raise HangError(f"{rank_ranges(missing).capitalize()} did not call {call}.\n{table}\n{advice}")
        if slow_after and seconds > slow_after:
            slow_after *= 2
            logger.warning(
                "keepstep: HangReport: waited %d s for all ranks to call %s.\n%s", seconds, call, table
            )
        with suppress(dist.DistError):  # rank 0 has taken the store along
            missing = roll_call.missing_after(1)
    if conflict := roll_call.conflict():
        raise HangError(
            f"Ranks disagree on what comes next.\n{conflict}\nMake each of these calls on every rank."
        )


def _is_for_the_first_rank(frame: FrameType) -> bool:
    """Whether the frame's line stands under an `if` that asks for the first rank, with no `else`."""
    with suppress(SyntaxError):
        tree = ast.parse("" if is_library(frame) else "".join(linecache.getlines(frame.f_code.co_filename)))
        return any(
            frame.f_code.co_firstlineno <= node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
            and not node.orelse
            and _asks_for_the_first_rank(node.test)
            for node in ast.walk(tree)
            if isinstance(node, ast.If)
        )
    return False


def _asks_for_the_first_rank(test: ast.expr) -> bool:
    """With `or` or `not`, other ranks may pass the test as well."""
    terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    return any(_FIRST_RANK.search(t) and not re.search(r"\b(or|not)\b", t) for t in map(ast.unparse, terms))
