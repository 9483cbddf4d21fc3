"""Each remedy, under a budget of memory on one rank."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import pytest
import torch

from support import devices, ranks, toy
from support.drivers import Job
from support.faults import Memory

contract = pytest.mark.contract

WORDS = 256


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


def cross_entropy(output, x):
    return torch.nn.functional.cross_entropy(output.view(-1, WORDS), x.argmax(-1).flatten())


def with_a_wide_head():
    net = toy.Net()
    net.head = torch.nn.Linear(toy.WIDTH, WORDS)
    return net


class Case(NamedTuple):
    loss: Callable
    share: float  # of its need, that rank 1 has
    metric: str  # that shows the remedy
    build: Callable = toy.Net
    options: Mapping = {}


REMEDIES = {
    "recompute": Case(coupled, 0.85, "recomputed_blocks"),
    "head": Case(cross_entropy, 0.25, "head_chunks", with_a_wide_head),
    "split": Case(summed, 0.4, "train_microbatch_size", options={"weight": "sum"}),
    "offload": Case(coupled_and_deep, 0.5, "offloading"),
}


def limited(engine, remedy, from_step, **options):
    """The job, and its budget."""
    case = REMEDIES[remedy]
    net = case.build().to(devices.own())
    x = long_batch(0).to(devices.own())
    budget = contextlib.ExitStack()
    with Memory() as need:
        case.loss(net(x), x).backward()
    memory = Memory(case.share * need.peak)

    def before_batch(index):
        if ranks.rank() == 1 and index >= from_step:
            budget.enter_context(memory)

    hooks = {"before_batch": before_batch, "after_batch": lambda _: budget.close()}
    options |= {"options": {"auto_microbatch": case.options}, "loss": case.loss}
    return Job(engine, case.build(), [*map(long_batch, range(4))], **hooks, **options), memory


def reference(remedy, steps=4, **options):
    loss = REMEDIES[remedy].loss
    return toy.reference(
        steps,
        model=REMEDIES[remedy].build(),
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
            assert results[0].metrics[f"keepstep/{REMEDIES[remedy].metric}"] in (
                [8] if remedy == "head" else range(1, 5)
            ), remedy


@contract("fsdp1", "zero3", every=True)
def test_from_the_first_step(driver, engine):
    assert_each_is_exact(driver, engine, 0)


@contract("fsdp2", every=True, needs="windows")
def test_from_the_middle_of_a_window(driver, engine):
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
