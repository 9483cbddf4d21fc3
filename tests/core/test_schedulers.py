"""A scheduler advances once for a batch, or the run stops."""

import gc
import weakref

import pytest
import torch

import keepstep
from keepstep.loop import Guarded
from support import toy

STEPS = 6


def train(fault, inside=(), window=1, is_absolute=False):
    """The scheduler steps in the loss of the batches `inside`, and otherwise after the optimizer."""
    model = toy.Net(fault)
    optimizer = toy.sgd(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def loss(x):
        if is_absolute:
            scheduler.step(fault.now + 1)
        elif fault.now in inside:
            scheduler.step()
        return toy.error(model(x), x)

    with Guarded(model, optimizer) as guarded:
        for fault.now in range(STEPS):
            accumulate = (fault.now + 1) % window > 0
            guarded.backward(loss, toy.batch(fault.now), accumulate=accumulate)
            if not accumulate:
                guarded.step()
            if fault.now not in inside:
                scheduler.step()
    return dict(model.named_parameters())


def reference(window=1, is_early=False):
    model = toy.Net()
    optimizer = toy.sgd(model.parameters())
    for step in range(STEPS):
        x = toy.batch(step)
        toy.error(model(x), x).backward()
        if (step + 1) % window == 0:
            optimizer.param_groups[0]["lr"] = 0.05 * 0.5 ** (step + is_early)
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.named_parameters())


pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")


@pytest.mark.parametrize("window", [1, 3])
def test_one_that_the_loop_steps_does_not_stand_in_a_recoverys_way(window):
    fault = toy.Fault("backward", 1, ranks=(0,))
    toy.assert_same([train(fault, window=window)], reference(window))
    assert fault.fired


def test_a_healthy_step_may_advance_one():
    toy.assert_same([train(toy.Fault(), inside=range(STEPS))], reference(is_early=True))


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize(
    ("inside", "window"),
    [(range(STEPS), 1), ([4], 1), ([0, 3], 3)],
    ids=["every batch", "a later batch that is split", "an earlier batch of the window"],
)
def test_a_step_that_advances_one_is_not_run_twice(place, inside, window):
    with pytest.raises(keepstep.OutOfMemoryError, match=r"advances a scheduler \(ExponentialLR\)"):
        train(toy.Fault(place, 2, ranks=(0,)), inside, window)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_one_that_the_step_sets_to_its_count_is_recovered(place):
    fault = toy.Fault(place, 2, ranks=(0,))
    toy.assert_same([train(fault, range(STEPS), is_absolute=True)], reference(is_early=True))
    assert fault.fired


def test_one_that_follows_a_metric_is_found_too():
    model = toy.Net(toy.Fault("backward", 0, ranks=(0,), now=0))
    optimizer = toy.sgd(model.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    def loss(x):
        value = toy.error(model(x), x)
        scheduler.step(value.item())
        return value

    refusal = pytest.raises(keepstep.OutOfMemoryError, match=r"advances a scheduler \(ReduceLROnPlateau\)")
    with refusal, Guarded(model, optimizer) as guarded:
        guarded.backward(loss, toy.batch(0))


def test_one_that_was_found_is_not_kept_alive():
    fault = toy.Fault("forward", 0, ranks=(0,), now=0)
    model = toy.Net(fault)
    unused = torch.optim.lr_scheduler.StepLR(toy.sgd(model.parameters()), 1)
    is_alive = weakref.ref(unused)
    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0))
        del unused
        gc.collect()
        assert fault.fired and not is_alive()
