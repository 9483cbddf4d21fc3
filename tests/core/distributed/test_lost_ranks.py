"""After a death, a timeout or a signal the true cause is named, in whatever order the ranks notice."""

import contextlib
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from keepstep._distributed import connect
from keepstep._distributed.recovery.abort import Phase
from support import engines, ranks
from support.ranks import die

CPU = torch.device("cpu")


def survivors_errors(case, world):
    return [outcome.error for outcome in ranks.outcomes(case, world, grace=30) if outcome.status != "abort"]


def test_a_rank_whose_connections_close_one_by_one_is_named():
    def case():
        engines.join()
        with connect(CPU, 3):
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
        with connect(CPU, 3) as coordinator:
            dist.barrier()
            time.sleep(2.5 if ranks.rank() == 2 else 0.2)
            if ranks.rank() == killed:
                die()
            with contextlib.suppress(RuntimeError):
                dist.recv(torch.zeros(1), killed)
            coordinator.exchange([0])

    errors = survivors_errors(case, 3)
    assert [error[:22] for error in errors] == [f"HangError: Rank {killed} died"] * 2, errors


def test_no_survivor_blames_the_transport_while_another_writes_the_report():
    def case():
        engines.join()
        with connect(CPU, 3) as coordinator:
            coordinator.stop.on_cause = lambda cause: time.sleep(cause.kind == "HangError")
            dist.barrier()
            time.sleep(0.2)
            if ranks.rank() == 2:
                die()
            dist.recv(torch.zeros(1), 2)

    errors = survivors_errors(case, 3)
    assert [error[:22] for error in errors] == ["HangError: Rank 2 died"] * 2, errors


def test_a_timeout_is_not_taken_for_a_death_while_its_rank_unwinds():
    def case():
        engines.join()
        dist.barrier()  # the coordinator inherits the timeout, and must assemble within it
        dist.group.WORLD._get_backend(CPU).options._timeout = timedelta(seconds=4)
        with connect(CPU, 2) as coordinator:
            store = dist.distributed_c10d._get_default_store()
            if ranks.rank() == 1:
                store.wait(["timed out"])
            try:
                coordinator.exchange([0])
            finally:
                if ranks.rank() == 0:
                    store.set("timed out", "")
                    time.sleep(2.5)

    for error in ranks.errors(case, grace=30):
        assert "rank 0 raised" in error and "Timed out" in error, error


@pytest.mark.parametrize("peer", ["stuck", "killed"])
def test_an_error_in_a_step_is_not_lost_to_a_peer_that_never_comes(peer, monkeypatch):
    monkeypatch.setattr("keepstep._distributed.recovery.abort._GRACE_SECONDS", 3.0)

    def body():
        if ranks.rank() == 2:
            die() if peer == "killed" else time.sleep(1000)
        if ranks.rank() == 1:
            raise KeyError("no such field")
        dist.all_reduce(torch.ones(1))

    def case():
        engines.join()
        with connect(CPU, 3) as coordinator:
            dist.barrier()
            raise coordinator.attempt(body).fatal

    outcomes = ranks.outcomes(case, 3, grace=30 if peer == "killed" else 5)
    assert "rank 1 raised KeyError" in outcomes[1].error, outcomes[1]
    assert "rank 1 raised KeyError" in outcomes[0].error or "Rank 2 died" in outcomes[0].error, outcomes[0]


def test_a_launchers_sigterm_does_not_cut_the_explanation_short():
    def case():
        engines.join()
        with connect(CPU, 2) as coordinator:
            coordinator.stop.on_cause = lambda _: signal.raise_signal(signal.SIGTERM)
            dist.barrier()
            if ranks.rank() == 1:
                die()
            dist.recv(torch.zeros(1), 1)

    assert [error[:22] for error in survivors_errors(case, 2)] == ["HangError: Rank 1 died"]


def test_a_sigterm_is_passed_on_if_the_groups_survive():
    def case():
        engines.join()
        received = []
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
        with pytest.raises(KeyError), connect(CPU, 2) as coordinator:
            coordinator.stop.on_cause = lambda _: signal.raise_signal(signal.SIGTERM)
            raise KeyError
        return len(received)

    assert sum(ranks.run(case)) == 1


class DiskFull(BaseException):
    """torch's CheckpointException is no Exception either."""


@pytest.mark.parametrize(
    ("error", "peer_dies", "told"),
    [(DiskFull, False, ["DiskFull"]), (SystemExit, False, []), (SystemExit, True, ["HangError"])],
)
def test_an_exit_is_reported_only_if_a_peer_has_died(error, peer_dies, told):
    def case():
        engines.join()
        causes = []
        with pytest.raises(error), connect(CPU, 2) as coordinator:
            coordinator.stop.on_cause = causes.append
            dist.barrier()
            if peer_dies and ranks.rank() == 1:
                die()
            while peer_dies and not coordinator.tree.dead_neighbours():
                time.sleep(0.05)
            raise error
        return [cause.kind for cause in causes]

    outcomes = ranks.outcomes(case, grace=30)
    assert outcomes[0].status == "ok" and outcomes[0].value + (outcomes[1].value or []) == told, outcomes


def test_a_rank_that_dies_once_all_have_finished_costs_nothing():
    def case():
        engines.join()
        with connect(CPU, 2) as coordinator:
            if ranks.rank() == 1:
                coordinator.mailbox.close = die

    assert [outcome.status for outcome in ranks.outcomes(case, grace=30)] == ["ok", "abort"]


def test_after_a_timeout_on_any_group_all_know_that_the_groups_are_closed():
    def case():
        engines.join()
        with pytest.raises(RuntimeError, match="Timed out"), connect(CPU, 2) as coordinator:
            if ranks.rank() == 0:
                dist.irecv(torch.zeros(1), 1).wait(timedelta(milliseconds=100))
            coordinator.mailbox.wait(lambda: coordinator.stop.cause, ranks.DEADLINE)
        return coordinator.stop.phase

    assert ranks.run(case) == [Phase.ABORTED] * 2
