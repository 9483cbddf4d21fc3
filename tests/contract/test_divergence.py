"""Ranks may take different paths, have no loss, or run out of data."""

import pytest

from support import ranks, routes, toy
from support.drivers import Job

contract = pytest.mark.contract


def routed(engine, fault=None, **job):
    batches = [routes.routed_batch(step) for step in range(6)]
    fault = fault or toy.Fault()
    job |= {"optimizer": routes.decaying_sgd, "before_batch": fault.set_step}
    return Job(engine, routes.Skipping(fault), batches, **job)


@contract("ddp", "fsdp1", "zero3", every=True)
def test_skipped_layers_with_a_failure_and_an_evaluation(driver, engine):
    def case():
        fault = toy.Fault("forward", 5, next(i for i in range(3) if routes.routed_batch(5, 1)[0, i] > 0))
        validation = [routes.routed_batch(step) for step in (8, 9)]
        weights = driver.fit(routed(engine, fault, validation=validation)).weights
        assert fault.fired == (ranks.rank() == 1)
        return weights

    toy.assert_same(ranks.run(case), routes.reference(engine, routes.Skipping(), 6, data=routes.routed_batch))


@contract("ddp")
def test_control_without_keepstep_ddp_refuses_a_skipped_layer(driver, engine):
    def case():
        job = Job(engine, routes.Skipping(), [routes.routed_batch(0, 0) * 0 - 1] * 3, options=None)
        driver.fit(job)

    for error in ranks.errors(case):
        assert error.startswith("RuntimeError") and "parameters that were not used" in error, error


NO_LOSS = {(0, 1), (1, 0), (1, 1), (3, 0)}


def choosy(engine, count, **job):
    fault = toy.Fault("backward", 2)

    def loss(output, x):
        return None if (fault.now, ranks.rank()) in NO_LOSS else toy.error(output, x)

    batches = [toy.batch(step) for step in range(count)]
    return Job(engine, toy.Net(fault), batches, loss=loss, before_batch=fault.set_step, **job)


def with_a_loss(counts):
    pairs = [
        [(step, rank) for rank, count in enumerate(counts) if step < count] for step in range(max(counts))
    ]
    return toy.uneven_reference(
        [[toy.batch(*pair) for pair in step if pair not in NO_LOSS] for step in pairs]
    )


@contract("ddp", "fsdp2", "zero2", every=True)
def test_ranks_with_no_loss(driver, engine):
    toy.assert_same(ranks.run(lambda: driver.fit(choosy(engine, 5)).weights), with_a_loss([5, 5]))


@contract("fsdp1", every=True, needs="uneven_data")
def test_ranks_with_different_numbers_of_batches(driver, engine):
    def case():
        validation = [toy.batch(9)] * (1 + ranks.rank())
        return driver.fit(choosy(engine, [0, 5, 3][ranks.rank()], validation=validation)).weights

    toy.assert_same(ranks.run(case, 3), with_a_loss([0, 5, 3]))
