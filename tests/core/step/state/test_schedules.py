"""A step that changes the learning rate does so once for a batch, whatever is run again, or the run stops."""

import gc
import weakref

import pytest
import torch
from torch.optim import lr_scheduler

import keepstep
from keepstep.loop import Guarded
from support import toy

STEPS = 6

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")


# Each of these takes the optimizer, and gives what the step calls with the batch's index and its rows.


def advancing(optimizer):
    scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
    return lambda index, x: scheduler.step()


def advancing_now_and_then(optimizer):
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda index, x: index in (0, 4) and scheduler.step()


def setting_the_count(optimizer):
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.95)
    return lambda index, x: scheduler.step(8 * index)


def cycling_the_momentum_too(optimizer):
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS + 1)
    return lambda index, x: scheduler.step()


def chaining(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 4)]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [3])
    return lambda index, x: scheduler.step()


def following_a_metric_beside_a_schedule(optimizer):
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

    def advance(index, x):
        schedule.step()
        plateau.step(1.0)

    return advance


def decaying_by_hand(optimizer):
    def decay(index, x):
        optimizer.param_groups[0]["lr"] *= 0.8

    return decay


def decaying_a_tensor(optimizer):
    rate = optimizer.param_groups[0]["lr"] = torch.tensor(0.05)
    return lambda index, x: rate.mul_(0.8)


def warming_up_by_hand(optimizer):
    return lambda index, x: optimizer.param_groups[0].update(lr=0.01 * index, weight_decay=0.1 * index)


def decaying_by_the_rows(optimizer):
    def decay(index, x):
        optimizer.param_groups[0]["lr"] -= 1e-4 * len(x)

    return decay


def scaling_with_the_rows(optimizer):
    return lambda index, x: optimizer.param_groups[0].update(lr=0.005 * len(x))


def train(fault, make_change, window=1, is_inside=True):
    model = toy.Net(fault)
    optimizer = toy.sgd(model.parameters())
    change = make_change(optimizer)

    def loss(x):
        if is_inside:
            change(fault.now, x)
        return toy.error(model(x), x)

    with Guarded(model, optimizer) as guarded:
        for fault.now in range(STEPS):
            x = toy.batch(fault.now)
            if not is_inside:
                change(fault.now, x)
            accumulate = (fault.now + 1) % window > 0
            guarded.backward(loss, x, accumulate=accumulate)
            if not accumulate:
                guarded.step()
    return dict(model.named_parameters())


def reference(make_change, window=1):
    model = toy.Net()
    optimizer = toy.sgd(model.parameters())
    change = make_change(optimizer)
    for index in range(STEPS):
        x = toy.batch(index)
        change(index, x)
        toy.error(model(x), x).backward()
        if (index + 1) % window == 0:
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.named_parameters())


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize(
    "change",
    [
        advancing,
        advancing_now_and_then,
        setting_the_count,
        cycling_the_momentum_too,
        chaining,
        following_a_metric_beside_a_schedule,
        decaying_by_hand,
        decaying_a_tensor,
        warming_up_by_hand,
        decaying_by_the_rows,
        scaling_with_the_rows,
    ],
)
def test_a_change_that_the_step_makes_is_made_once(change, window, place):
    fault = toy.Fault(place, 2, ranks=(0,))
    toy.assert_same([train(fault, change, window)], reference(change, window))
    assert fault.fired


@pytest.mark.parametrize("window", [1, 3])
def test_so_is_one_that_the_loop_makes(window):
    fault = toy.Fault("backward", 1, ranks=(0,))
    toy.assert_same([train(fault, advancing, window, is_inside=False)], reference(advancing, window))
    assert fault.fired


def by_its_own_count(optimizer):
    calls = iter(range(1, 1000))
    return lambda index, x: optimizer.param_groups[0].update(lr=0.05 / next(calls))


def once_by_a_flag(optimizer):
    done = set()

    def decay(index, x):
        if index == 2 and not done:
            done.add(index)
            optimizer.param_groups[0]["lr"] *= 0.1

    return decay


def following_a_metric(optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    return lambda index, x: scheduler.step(1.0)


def advancing_one_that_is_made_late(optimizer):
    made = []

    def advance(index, x):
        if not made:
            made.append(lr_scheduler.StepLR(optimizer, 100))
        made[0].step()

    return advance


UNREPEATABLE = {
    by_its_own_count: "SGD's 'lr'",
    once_by_a_flag: "SGD's 'lr'",
    following_a_metric: "ReduceLROnPlateau's",
    advancing_one_that_is_made_late: "StepLR's",
}


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("change", UNREPEATABLE)
def test_a_change_that_cannot_be_repeated_stops_the_recovery_and_no_healthy_run(change, place):
    toy.assert_same([train(toy.Fault(), change)], reference(change))
    with pytest.raises(keepstep.OutOfMemoryError, match=f"has left {UNREPEATABLE[change]} .*and another at"):
        train(toy.Fault(place, 2, ranks=(0,)), change)


def test_an_error_that_the_loop_catches_leaves_the_rate_of_the_earlier_batches():
    model = toy.Net(fault := toy.Fault("backward", 2, ranks=(0,), error=ValueError, message="oh"))
    optimizer = toy.sgd(model.parameters())
    with Guarded(model, optimizer) as guarded, pytest.raises(ValueError, match="oh"):
        for fault.now in range(3):
            optimizer.param_groups[0]["lr"] = fault.now / 100
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0), accumulate=True)
    assert optimizer.param_groups[0]["lr"] == 0.02


def test_an_optimizers_flag_stays_with_the_weights_that_it_describes():
    fault = toy.Fault("backward", 0, ranks=(0,), now=0)
    model = toy.Net(fault)
    optimizer = toy.sgd(model.parameters())
    optimizer.param_groups[0]["train_mode"] = False
    found = []

    def loss(x):
        found.append(optimizer.param_groups[0]["train_mode"])
        optimizer.param_groups[0]["train_mode"] = True
        return toy.error(model(x), x)

    with Guarded(model, optimizer) as guarded:
        guarded.backward(loss, toy.batch(0))
    assert len(found) > 1 and all(found[1:])


def test_a_scheduler_that_was_found_is_not_kept_alive():
    fault = toy.Fault("forward", 0, ranks=(0,), now=0)
    model = toy.Net(fault)
    unused = lr_scheduler.StepLR(toy.sgd(model.parameters()), 1)
    references = [weakref.ref(unused), weakref.ref(unused.optimizer)]
    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0), accumulate=True)
        del unused
        gc.collect()
        assert fault.fired and not any(each() for each in references)
