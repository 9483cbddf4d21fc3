"""Recoveries while the peers' hosts have run ahead of their devices."""

import ctypes
import multiprocessing
import time

import pytest
import torch
import torch.distributed as dist

from keepstep._distributed.recovery import dummies
from keepstep.loop import Guarded
from support import devices, engines, ranks, toy

FAULTY_STEP = 2


def train(engine, fault, before_faulty_pass=lambda: None, **options):
    model, optimizer = engines.wrap(engine, toy.Net(fault))
    actions = [before_faulty_pass]

    def loss(x):
        if fault.now == FAULTY_STEP and actions:
            actions.pop()()
        return toy.error(model(x), x)

    with Guarded(model, optimizer, **options) as guarded:
        for step in range(4):
            fault.set_step(step)
            guarded.backward(loss, toy.batch(step).to(devices.own()))
            guarded.step()
    return engines.full_weights(model)


def late_error(message):
    time.sleep(0.4)  # The peer runs ahead meanwhile.
    return torch.OutOfMemoryError(message)


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"))
@pytest.mark.in_ci(place=["backward"])
def test_a_step_whose_results_are_unfinished_is_redone_exactly(engine, place, monkeypatch):
    issued = []
    issue_dummy = dummies.issue_dummy

    def note_and_issue(dummy, *rest):
        issued.append(dummy)
        return issue_dummy(dummy, *rest)

    def case():
        fault = toy.Fault(place, FAULTY_STEP, error=late_error)
        weights = train(engine, fault)
        assert fault.fired == (ranks.rank() == 1)
        return weights, len(issued)

    monkeypatch.setattr(dummies, "issue_dummy", note_and_issue)
    weights, dummy_counts = zip(*ranks.run(case), strict=True)
    toy.assert_same(weights, toy.reference(4))
    # A dummy shows that the peer had a collective in flight. In forward, only FSDP has one left by then.
    if place == "backward" or engine in ("fsdp1", "fsdp2"):
        assert dummy_counts[1] > 0


@pytest.mark.parametrize("world", [2, 6])
@pytest.mark.in_ci(world=[6])
def test_a_recovery_starts_although_the_peers_wait_for_their_devices_with_the_gil_held(world):
    """Of six ranks, 5 is a neighbour of only 4."""
    have_issued = multiprocessing.get_context("fork").Barrier(world)

    def fail_or_block():
        if ranks.rank() == world - 1:
            have_issued.wait()
            time.sleep(0.2)
            raise torch.OutOfMemoryError("injected")
        dist.all_reduce(torch.ones(2, device=devices.own()), dist.ReduceOp.MAX)
        dist.broadcast(torch.ones(3, device=devices.own()), 0)
        have_issued.wait()
        # It keeps the GIL, and returns only when the failed rank has joined both collectives.
        ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()

    results = ranks.run(lambda: train("ddp", toy.Fault(), fail_or_block, lockstep=False), world, deadline=40)
    toy.assert_same(results, toy.reference(4, world))
