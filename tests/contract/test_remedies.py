"""Each remedy, under a budget of memory on one rank."""

import contextlib

import pytest

from support import devices, ranks, toy
from support.drivers import Job
from support.faults import Memory

contract = pytest.mark.contract


def long_batch(step, rank=None):
    return toy.batch(step, rank, size=toy.BATCH * 64).view(toy.BATCH, 64, toy.WIDTH)


def summed(output, x):
    return toy.error(output, x) * len(x) / toy.BATCH


def coupled(output, x):
    return (output.mean(1) @ x.mean(1).T).logsumexp(1).mean()


def coupled_and_deep(output, x):
    for _ in range(12):
        output = output.sin()
    return coupled(output, x)


# Each loss, the share of its need that rank 1 has, and the metric that shows the remedy.
REMEDIES = {
    "split": (summed, 0.7, "train_microbatch_size"),
    "recompute": (coupled, 0.85, "recomputed_blocks"),
    "offload": (coupled_and_deep, 0.5, "offloading"),
}


def limited(engine, remedy, from_step, **options):
    """The job, and its budget."""
    loss, share, _ = REMEDIES[remedy]
    net = toy.Net().to(devices.own())
    x = long_batch(0).to(devices.own())
    budget = contextlib.ExitStack()
    with Memory() as need:
        loss(net(x), x).backward()
    memory = Memory(share * need.peak)

    def before_batch(index):
        if ranks.rank() == 1 and index >= from_step:
            budget.enter_context(memory)

    hooks = {"before_batch": before_batch, "after_batch": lambda _: budget.close()}
    return Job(engine, toy.Net(), [*map(long_batch, range(4))], loss=loss, **hooks, **options), memory


def reference(remedy, steps=4, **options):
    loss = REMEDIES[remedy][0]
    return toy.reference(
        steps,
        loss=lambda net, x: loss(net(x), x),
        data=lambda step, rank: long_batch(step % 4, rank),
        **options,
    )


def assert_each_is_exact(driver, engine, from_step, **options):
    def case(remedy):
        job, memory = limited(engine, remedy, from_step, **options)
        finished = driver.fit(job)
        assert bool(memory.failures) == (ranks.rank() == 1)
        return finished

    for remedy, *results in zip(REMEDIES, *ranks.run(lambda: [*map(case, REMEDIES)]), strict=True):
        toy.assert_same([each.weights for each in results], reference(remedy, **options))
        if "metrics" not in driver.LACKS:
            assert results[0].metrics[f"keepstep/{REMEDIES[remedy][2]}"] in range(1, 5), remedy


@contract("fsdp1", "zero3", every=True)
def test_from_the_first_step(driver, engine):
    assert_each_is_exact(driver, engine, 0)


@contract("fsdp2", every=True, needs="windows")
def test_from_the_middle_of_a_window(driver, engine):
    """The second proof then comes while gradients are waiting."""
    assert_each_is_exact(driver, engine, 1, accumulate=4)


@contract("ddp", needs="checkpoints")
def test_a_resume_goes_on_with_the_remedy_that_was_found(driver, engine):
    def second_epoch():
        job, memory = limited(engine, "offload", 0, resume="saved")
        return driver.fit(job).weights, memory.failures

    ranks.run(lambda: driver.fit(limited(engine, "offload", 3, save="saved")[0]))
    for weights, failures in ranks.run(second_epoch):
        toy.assert_same([weights], reference("offload", 8))
        assert not failures
