"""What a step keeps outside the model ends as in an unbroken run, under each trainer."""

import numpy as np
import pytest
import torch

from support import devices, ranks, toy
from support.drivers import Job
from support.outside_state import STATES, GlobalCount, Shortage, allocate_too_much

contract = pytest.mark.contract


def steered(driver, engine, fault, **options):
    """The states, and a scale that is updated by hand, only move the loss of later batches."""
    states = [kind() for kind in STATES]
    scale = torch.ones(toy.WIDTH, device=devices.own(), requires_grad=True)
    settings = {"weight": 1.0}

    def loss(output, x):
        for state in states:
            state.update(x)
        return toy.error(output * scale, x) * settings["weight"]

    def after_batch(index):
        if (index + 1) % options.get("accumulate", 1) == 0:
            settings["weight"] = 1 + sum(state.read() for state in states) / 100
            scale.data -= 0.1 * scale.grad
            scale.grad.data.zero_()

    hooks = {"before_batch": fault.set_step, "after_batch": after_batch}
    weights = driver.fit(Job(engine, toy.Net(fault), loss=loss, **hooks, **options)).weights
    return weights, scale.detach().cpu(), [state.read() for state in states]


def assert_is_exact(driver, engine, step, **options):
    def case():
        fault = Shortage("backward", step)
        found = steered(driver, engine, fault, **options)
        assert fault.fired == (ranks.rank() == 1)
        return found, steered(driver, engine, toy.Fault(), **options)

    for found, expected in ranks.run(case):
        torch.testing.assert_close(found, expected)


@contract("ddp", "fsdp1", "zero3", every=True)
def test_after_a_failure_in_the_first_batch(driver, engine):
    assert_is_exact(driver, engine, 0)


@contract("fsdp2", every=True)
def test_after_a_later_failure(driver, engine):
    assert_is_exact(driver, engine, 2)


@contract("ddp", "zero2", needs="windows")
def test_after_a_failure_in_the_middle_of_a_window(driver, engine):
    assert_is_exact(driver, engine, 3, accumulate=2)


@contract("ddp", needs="checkpoints")
def test_after_a_resume_with_a_split(driver, engine):
    def epoch(**options):
        count = GlobalCount()

        def loss(output, x):
            count.update(x)
            if len(x) > toy.BATCH // 2:
                allocate_too_much()
            return toy.error(output, x)

        declared = {"auto_microbatch": {"weight": "samples"}}
        driver.fit(Job(engine, toy.Net(), options=declared, loss=loss, **options))
        return count.read()

    assert ranks.run(lambda: epoch(save="saved")) == [4, 4]
    assert ranks.run(lambda: epoch(resume="saved")) == [4, 4]


def with_a_table(driver, engine, fault, keeps):
    """It is too large to be copied, and only moves the loss of later batches."""
    table = np.zeros(2**18)
    settings = {"weight": 1.0}

    def loss(output, x):
        error = toy.error(output, x)
        table[7] = keeps * table[7] + error.item()
        return error * settings["weight"]

    hooks = {
        "before_batch": fault.set_step,
        "after_batch": lambda _: settings.update(weight=1 / (1 + table[7])),
    }
    return driver.fit(Job(engine, toy.Net(fault), loss=loss, **hooks)).weights


@contract("fsdp2", every=True)
def test_a_large_array_that_the_step_overwrites(driver, engine):
    def case():
        return [
            with_a_table(driver, engine, fault, keeps=0) for fault in (Shortage("forward", 2), toy.Fault())
        ]

    for found, expected in ranks.run(case):
        torch.testing.assert_close(found, expected)


@contract("ddp", every=True)
def test_a_large_array_that_the_step_adds_to_stops_every_rank(driver, engine):
    for error in ranks.errors(lambda: with_a_table(driver, engine, Shortage("backward", 2), keeps=1)):
        assert "BatchError" in error and "each run changes table anew" in error, error


@contract("ddp", "fsdp2", every=True)
def test_after_a_gradient_that_is_not_finite_has_been_left_out(driver, engine):
    def case():
        count = GlobalCount()
        table = np.zeros(2**18)

        def loss(output, x):
            count.update(x)
            table[7] = count.read()
            if x.cpu().equal(toy.batch(2, 1)):
                output.register_hook(lambda gradient: gradient * torch.nan)
            return toy.error(output, x)

        driver.fit(Job(engine, toy.Net(), options={"lockstep": {"skip_non_finite": True}}, loss=loss))
        return count.read(), table[7]

    assert ranks.run(case) == [(4, 4), (4, 4)]
