"""Scripts with a loop of their own, as real processes under `keepstep run`."""

import re
from pathlib import Path

import pytest

from support import launches
from support.launches import RUN, line, own_loop

ON = "keepstep is on, with HangReport.\n"
TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node=2", "-m", "support.own_loop_job"]


def uncaught(ended):
    """The last error that Python has printed for a rank, which must have failed."""
    assert ended.status != 0, ended.output
    printed = "\n".join(re.findall(r"^\[rank\d+\]: (.*)", ended.output, re.MULTILINE))
    return printed[re.search(r"^\S*Error: ", printed, re.MULTILINE).start() :]


def test_a_healthy_job_prints_one_line_more_and_ends_on_the_same_weights():
    bare = own_loop("healthy", prefix=[])
    assert "weights" in bare[0].output
    assert own_loop("healthy") == [(0, ON + bare[0].output), bare[1]]
    assert not list(Path().iterdir())


@pytest.mark.full_only
@pytest.mark.parametrize("variable", ["off", "TrainMode"])
def test_the_variable_turns_the_watch_off(variable):
    assert all("keepstep" not in ended.output for ended in own_loop("healthy", KEEPSTEP=variable))


@pytest.mark.parametrize("way", ["exit", "destroy", "os._exit"])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.in_ci(rank=[1], way=["destroy"])
def test_a_rank_may_go_on_after_the_others_have_left(rank, way):
    expected = [ON, "", ""]
    expected[rank] += "finished\n"
    assert own_loop("one_goes_on_alone", rank, way, world=3) == [(0, output) for output in expected]


@pytest.mark.parametrize("case", ["twice", "all_leave_in_a_handler"])
@pytest.mark.in_ci(case=["twice"])
def test_other_healthy_ways_to_end(case):
    for ended in own_loop(case):
        assert (ended.status, ended.output.replace(ON, "")) == (0, "finished\n")


def test_a_deadlock_under_torchrun_is_named_with_its_lines():
    """It comes after more collectives than the log holds."""
    ended = launches.call("keepstep", "run", *TORCHRUN, "deadlock", 2500, seconds=120)
    assert ended.status == 1 and ended.output.count(ON) == 1
    (report,) = Path("_keepstep").iterdir()
    for text in (ended.output, report.read_text()):
        assert "HangError: Ranks disagree, and none of them can go on." in text
        assert re.search(r"rank 0 +barrier .*own_loop_job.py:\d+ before_step", text)
        assert re.search(rf"rank 1 +all_reduce .*{line('trains')}", text)


@pytest.mark.parametrize(
    "case", ["exception 1", "exception 0", "exception_before_destroy", "exception_before_barrier"]
)
@pytest.mark.in_ci(case=["exception 0", "exception_before_barrier"])
def test_one_ranks_exception_is_named_on_its_peer(case):
    failed = int(case != "exception 0")
    peer = own_loop(*case.split())[1 - failed]
    cause = rf"rank {failed} .*RuntimeError: mat1 and mat2.*{line('explodes')}\)"
    assert re.search(cause, uncaught(peer), re.DOTALL) and line("trains") in uncaught(peer)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.in_ci(rank=[1])
def test_a_dead_rank_is_named_with_its_last_line(rank):
    error = uncaught(own_loop("death", rank)[1 - rank])
    assert f"HangError: Rank {rank} died" in error and re.search(f"last seen at .*{line('dies')}", error)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.in_ci(rank=[1])
def test_a_rank_that_leaves_too_early_is_named(rank):
    error = uncaught(own_loop("fewer_steps", rank)[1 - rank])
    assert f"HangError: Rank {rank} has left the job" in error
    assert line("leaves") in error and line("trains") in error


@pytest.mark.full_only
@pytest.mark.parametrize(("case", "world"), [("caught_fewer_steps", 2), ("spawning", 1)])
def test_the_log_has_the_cause_if_the_exception_is_caught(case, world):
    first = own_loop(case, world=world)[0]
    assert first.status == 1 and "keepstep: HangError: Rank 1 has left the job" in first.output


def test_the_watch_stands_aside_for_guarded_and_comes_back():
    Path("keepstep.toml").write_text("hang_report.report_dir = 'reports'")
    all_ranks = own_loop("around_guarded", prefix=[*RUN, "--config", "keepstep.toml"])
    assert all_ranks[0].output.count("keepstep is on") == 1
    for ended in all_ranks:
        assert "threads 1" in ended.output and "HangError: Ranks disagree" in uncaught(ended)
    assert len(list(Path("reports").iterdir())) == 1
