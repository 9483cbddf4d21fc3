"""Makes all ranks fail together while they load, so that none waits for a peer that could not read a file.

It uses the default process group, because ElasticResume alone does not connect a coordinator.
"""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from keepstep._errors import CheckpointError

T = TypeVar("T")

_MOST_MESSAGES = 4


def gathered(own: T) -> list[T]:
    """Returns each rank's picklable value. Collective."""
    values = [own] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values


def on_every_rank(work: Callable[[], T]) -> T:
    """Runs `work`, which must issue no collective. If it fails on any rank, all raise. Collective."""
    try:
        result = work()
    except CheckpointError as error:
        raise CheckpointError(_all_problems(str(error))) from error
    except Exception as error:
        raise CheckpointError(_all_problems(f"{type(error).__name__}: {error}")) from error
    problems = _all_problems("")
    if problems:
        raise CheckpointError(problems)
    return result


def _all_problems(own: str) -> str:
    """Joins the ranks' distinct problems. It is empty if none has one. Collective."""
    distinct = [problem for problem in dict.fromkeys(gathered(own)) if problem]
    return " ".join(distinct[:_MOST_MESSAGES])


def in_turns(work: Callable[[], T], local_rank: int, at_once: int | None) -> T:
    """Like `on_every_rank`, with at most `at_once` ranks of a node at work. Collective."""
    own_turn = 0
    if at_once:
        own_turn = local_rank // at_once
    last_turn = max(gathered(own_turn))
    for _ in range(own_turn):
        on_every_rank(lambda: None)
    result = on_every_rank(work)
    for _ in range(own_turn, last_turn):
        on_every_rank(lambda: None)
    return result
