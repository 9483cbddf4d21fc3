"""Checks that all ranks make a collective call between two runs, when no watchdog is there to see a hang.

A rank that is missing may only be slow. So the call fails early only on proof: the rank has exited, or it has
made another such call. Otherwise it is given as long as a collective would give it.
"""

import atexit
import functools
import os
import time
from collections.abc import Iterable
from contextlib import suppress

import torch.distributed as dist

from keepstep._config import winning_requests
from keepstep._distributed import RollCall
from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.stores import default_store
from keepstep._distributed.transport.restarts import generation
from keepstep._errors import HangError
from keepstep._frames import calling_line
from keepstep._report import logger, rank_ranges, rank_table

_POLL_SECONDS = 1


def expect_all_ranks(callbacks: Iterable[object], call: str, advice: str) -> None:
    """Collective: each rank calls it before `call`. It raises HangError unless all are making that call."""
    request = winning_requests(callbacks).get("HangReport")
    if request is None or request.options is None:
        return
    _announce_exit_later(os.getpid())
    roll_call = RollCall("call", call)
    _wait_for_all(roll_call, call, advice, request.options["slow_after"])
    conflict = roll_call.conflict()
    if conflict:
        raise HangError(
            f"Ranks disagree on what comes next.\n{conflict}\nMake each of these calls on every rank."
        )


def _wait_for_all(roll_call: RollCall, call: str, advice: str, warn_after: float | None) -> None:
    began = time.monotonic()
    timeout = groups.default_timeout().total_seconds()
    missing = roll_call.missing_after(_POLL_SECONDS)
    while missing:
        seconds = time.monotonic() - began
        exited = [rank for rank in missing if _has_exited(rank)]
        doing = dict.fromkeys(missing, "elsewhere") | dict.fromkeys(exited, "has exited")
        doing[dist.get_rank()] = f"{call}   {calling_line()}"
        table = rank_table(doing)
        if exited or seconds > timeout:
            groups.abort_all()  # This releases a peer that waits for this rank in a barrier.
            raise HangError(f"{rank_ranges(missing).capitalize()} did not call {call}.\n{table}\n{advice}")
        if warn_after and seconds > warn_after:
            warn_after *= 2
            logger.warning(
                "keepstep: HangReport: waited %d s for all ranks to call %s.\n%s", seconds, call, table
            )
        try:
            missing = roll_call.missing_after(_POLL_SECONDS)
        except dist.DistError:
            # Rank 0 has left and taken the store along, so only an exit or the timeout can end the wait.
            time.sleep(_POLL_SECONDS)


def _exit_key(rank: int) -> str:
    return f"keepstep/exited/{generation()}/{rank}"


def _has_exited(rank: int) -> bool:
    if groups.is_gone(rank):
        return True
    with suppress(dist.DistError):
        store = default_store()
        # If this rank is exiting too, the call is in an exit handler, which the peer may be about to run.
        return store.check([_exit_key(rank)]) and not store.check([_exit_key(dist.get_rank())])
    return False


@functools.cache
def _announce_exit_later(process: int) -> None:
    """Under NCCL no rank can see that a peer has exited, so each says so in the store as it does."""
    atexit.register(_announce_exit, process)


def _announce_exit(process: int) -> None:
    # A forked child inherits exit handlers. A rank that has destroyed its group has no store any more.
    if os.getpid() != process or not dist.is_initialized():
        return
    with suppress(RuntimeError):  # The store may be gone already.
        default_store().set(_exit_key(dist.get_rank()), "yes")
