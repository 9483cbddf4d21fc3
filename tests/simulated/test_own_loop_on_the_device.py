"""`keepstep run` with NCCL's habits, under which no collective raises when a peer is gone."""

import re

import pytest

from support.launches import line, own_loop


@pytest.mark.parametrize(
    ("case", "survivor", "cause", "comment"),
    [
        ("deadlock 0", 1, "HangError: Ranks disagree", "trains"),
        ("exception 0", 1, "RuntimeError: rank 0 raised RuntimeError: mat1", "explodes"),
        ("exception_before_destroy", 0, "RuntimeError: rank 1 raised RuntimeError: mat1", "explodes"),
        ("death 1", 0, "HangError: Rank 1 died", "dies"),
        ("death 0", 1, "HangError: Rank 0 died", "dies"),
        ("fewer_steps 1", 0, "HangError: Rank 1 has left the job", "leaves"),
        ("one_collective_more", 0, "HangError: Rank 1 has left the job", "leaves ahead"),
    ],
)
@pytest.mark.in_ci(case=["deadlock 0", "death 1", "one_collective_more"])
def test_a_stuck_rank_names_the_cause_and_exits(case, survivor, cause, comment):
    ended = own_loop(*case.split())[survivor]
    assert ended.status == 1, ended.output
    assert re.search(rf"\[rank{survivor}\]: {cause}.*{line(comment)}", ended.output, re.DOTALL), ended.output


@pytest.mark.parametrize("case", ["one_goes_on_alone 0 destroy", "one_outlives_a_killed_peer"])
@pytest.mark.in_ci(case=["one_outlives_a_killed_peer"])
def test_a_rank_that_needs_no_peer_is_left_to_finish(case):
    first = own_loop(*case.split())[0]
    assert first.status == 0 and "finished" in first.output, first.output
