"""Only the ranks that died are named, in whatever order the survivors notice."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from keepstep.protocol.team import assembled
from support import engines, ranks

CPU = torch.device("cpu")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def survivors_errors(case, world):
    return [outcome.error for outcome in ranks.outcomes(case, world, grace=30) if outcome.status != "abort"]


def test_a_rank_whose_connections_close_one_by_one_is_named():
    def case():
        engines.join()
        with assembled(CPU, 3):
            dist.barrier()
            if ranks.rank() == 2:
                with contextlib.suppress(RuntimeError):  # a timeout closes this one group
                    dist.irecv(torch.zeros(1), 0).wait(timedelta(milliseconds=100))
                time.sleep(0.7)
                die()
            dist.all_reduce(torch.ones(1))

    errors = survivors_errors(case, 3)
    assert [error[:22] for error in errors] == ["HangError: Rank 2 died"] * 2, errors


@pytest.mark.parametrize("killed", [0, 1])
def test_a_late_survivor_does_not_take_an_early_one_for_dead(killed):
    def case():
        engines.join()
        with assembled(CPU, 3) as team:
            dist.barrier()
            time.sleep(2.5 if ranks.rank() == 2 else 0.2)
            if ranks.rank() == killed:
                die()
            with contextlib.suppress(RuntimeError):
                dist.recv(torch.zeros(1), killed)
            team.exchange([0])

    errors = survivors_errors(case, 3)
    assert [error[:22] for error in errors] == [f"HangError: Rank {killed} died"] * 2, errors


def test_no_survivor_blames_the_transport_while_another_writes_the_report():
    def case():
        engines.join()
        with assembled(CPU, 3) as team:
            team.stop.on_cause = lambda cause: time.sleep(cause.kind == "HangError")
            dist.barrier()
            time.sleep(0.2)
            if ranks.rank() == 2:
                die()
            dist.recv(torch.zeros(1), 2)

    errors = survivors_errors(case, 3)
    assert [error[:22] for error in errors] == ["HangError: Rank 2 died"] * 2, errors


def test_a_timeout_is_not_taken_for_a_death():
    def case():
        engines.join()
        dist.group.WORLD._get_backend(CPU).options._timeout = timedelta(seconds=2)
        with assembled(CPU, 2) as team:
            time.sleep(4 * ranks.rank())
            team.exchange([0])

    for error in ranks.errors(case, grace=30):
        assert "rank 0 raised" in error and "Timed out" in error, error
