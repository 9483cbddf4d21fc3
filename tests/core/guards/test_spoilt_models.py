"""What a NaN has reached is mended or named, and is never saved."""

import collections
import itertools
import queue
import random
import warnings

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import keepstep
from keepstep._distributed import late
from keepstep._guards.health_check import model_state
from keepstep._step.state.outside import reach, replay
from keepstep.loop import Guarded
from support import engines, ranks, toy


def normalizing():
    net = toy.Net()
    net.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH), nn.Dropout(), net.head)
    net.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return net


def train(model, optimizer, spoilt_at=(), steps=6, **options):
    with Guarded(model, optimizer, **options) as guarded:
        for step in range(steps):
            batch = toy.batch(step).to(next(model.parameters()).dtype)
            if step in spoilt_at:
                batch[0, 0] = torch.nan
            guarded.backward(lambda x: toy.error(model(x), x), batch)
            guarded.step()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_nan_is_taken_out_of_the_buffers(is_late, monkeypatch):
    monkeypatch.setattr(late, "runs_ahead", lambda _: is_late)
    model = normalizing()
    with pytest.raises(keepstep.NonFiniteError, match="It has not reached the weights"):
        train(model, toy.sgd(model.parameters()), spoilt_at=[2])
    assert [name for name, values in model.state_dict().items() if not values.isfinite().all()] == ["mask"]


def test_buffers_that_cannot_be_mended_are_named_and_not_saved():
    model = normalizing()
    clean = {name: values.clone() for name, values in model.state_dict().items()}
    with pytest.raises(keepstep.NonFiniteError, match=r"NaN or infinity in head\.0\.running_mean") as caught:
        train(model, toy.sgd(model.parameters()), spoilt_at=[2], auto_microbatch=False, lockstep=False)
    assert "has not reached" not in str(caught.value)
    with pytest.raises(keepstep.CheckpointError, match="does not let the model be saved"):
        model.state_dict()
    model.load_state_dict(clean)
    assert model.state_dict().keys() == clean.keys()


@pytest.mark.parametrize("steps", [1, 6])
def test_adam_on_float16_weights_is_named(steps):
    model = toy.Net().half()
    with pytest.raises(
        keepstep.NonFiniteError, match="Adam updates float16 weights with eps=1e-08"
    ) as caught:
        train(model, torch.optim.Adam(model.parameters()), steps=steps)
    assert "There is NaN or infinity in blocks.0" in str(caught.value)
    assert "has not reached" not in str(caught.value) and "skip_non_finite" not in str(caught.value)


def with_deepspeed(engine, spoilt_at, steps=6, window=1, is_guarded=True):
    """Rank 1's gradient is not finite for those batches. Returns the model's state, and the warnings."""
    model, _ = engines.wrap(engine, normalizing(), accumulate=window)
    torch.manual_seed(ranks.rank())

    def loss(batch):
        x, is_spoilt = batch
        output = model(x)
        return toy.error(output, x) + ((output * 0).sqrt().sum() if is_spoilt else 0)

    batches = [(toy.batch(step), step in spoilt_at and ranks.rank() == 1) for step in range(steps)]
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        if is_guarded:
            with Guarded(model) as guarded:
                for batch in batches:
                    guarded.backward(loss, batch)
                    guarded.step()
        else:
            for batch in batches:
                model.backward(loss(batch))
                model.step()
    said = [str(each.message) for each in seen if "keepstep" in str(each.message)]
    return engines.full_weights(model) | dict(model.named_buffers()), said


@pytest.mark.current
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.in_ci(engine=["zero2", "zero3"], window=[2])
def test_a_run_goes_on_as_without_keepstep_where_deepspeed_drops_an_update(engine, window):
    def case():
        return [with_deepspeed(engine, [2], 8, window, is_guarded) for is_guarded in (False, True)]

    for (bare, _), (guarded, (warning,)) in ranks.run(case):
        torch.testing.assert_close(guarded, bare, atol=0, rtol=0)
        assert "DeepSpeed has dropped the update" in warning and "rank 1      batch 2" in warning, warning
        assert "SqrtBackward" in warning and "rank 0" not in warning


@pytest.mark.current
@pytest.mark.filterwarnings("ignore:keepstep")
def test_but_not_if_it_drops_one_after_another():
    for error in ranks.errors(lambda: with_deepspeed("zero2", range(2, 20), 20)):
        assert error.startswith("NonFiniteError: The gradient has not been finite in 10 steps in a row"), (
            error
        )
        assert "rank 1      batch 11" in error


def test_a_nan_is_traced_in_a_step_that_updates_a_metric():
    model = toy.Net()
    model.error = torchmetrics.MeanSquaredError()

    def loss(x):
        output = model(x)
        model.error(output.detach(), x)
        return toy.error(output, x)

    with (
        pytest.raises(
            keepstep.NonFiniteError, match=r"first module whose output is not finite is blocks\.0\.up"
        ),
        Guarded(model, toy.sgd(model.parameters())) as guarded,
    ):
        guarded.backward(loss, toy.batch(0) * torch.nan)
        guarded.step()


@pytest.mark.current
def test_deepspeeds_check_for_overflows_in_bfloat16_does_not_hide_a_drop():
    def case():
        import deepspeed

        engines.join()
        net = toy.Net()
        config = engines.zero_config(2) | {"bf16": {"enabled": True, "check_grad_overflow": True}}
        model = deepspeed.initialize(model=net, optimizer=toy.sgd(net.parameters()), config=config)[0]
        with pytest.warns(UserWarning, match=r"(?s)DeepSpeed has dropped the update.*blocks\.0\.up"):
            train(model, None, spoilt_at=[2])

    ranks.run(case)


def test_weights_are_looked_at_also_with_no_device_memory_to_spare(monkeypatch):
    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory. (injected)")

    monkeypatch.setattr(model_state, "are_finite", run_out)
    model = toy.Net().half()
    with pytest.raises(keepstep.NonFiniteError, match=r"There is NaN or infinity in blocks\.0"):
        train(model, torch.optim.Adam(model.parameters()))


@pytest.mark.current
def test_a_dropped_update_is_one_that_one_process_leaves_out_also_with_generators_of_the_steps_own():
    def noisy_loss():
        own = torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)
        legacy = np.random.RandomState(0)
        by_device = {"cpu": torch.Generator().manual_seed(1)}

        def loss(model, x):
            weight = torch.rand((), generator=own[0]) + own[1].random() + own[2].random() + legacy.rand()
            weight += torch.rand((), generator=by_device["cpu"])
            return weight / 2 * toy.error(model(x), x)

        return loss

    def case():
        model, _ = engines.wrap("zero2", toy.Net())
        loss = noisy_loss()
        with Guarded(model) as guarded, pytest.warns(UserWarning, match=r"(?s)dropped.*rank 1.*blocks\.0"):
            for step in range(5):
                batch = toy.batch(step)
                if (step, ranks.rank()) == (2, 1):
                    batch[0, 0] = torch.nan
                guarded.backward(lambda x: loss(model, x), batch)
                guarded.step()
        return engines.full_weights(model)

    expected = toy.Net()
    optimizer = toy.sgd(expected.parameters())
    losses = [noisy_loss(), noisy_loss()]
    for step in range(5):
        for rank, loss in enumerate(losses):
            (loss(expected, toy.batch(step, rank)) / 2).backward()
        if step != 2:
            optimizer.step()
        optimizer.zero_grad()
    toy.assert_same(ranks.run(case), dict(expected.named_parameters()))


CALLS = 0


class Schedule:
    """It counts in each of the places where code keeps a count."""

    instances_calls = 0

    def __init__(self):
        self.calls = 0
        self.history = {"weights": []}
        self.total = torch.zeros(())
        self.kinds = collections.Counter()
        self.norm = nn.BatchNorm1d(1)
        self.data = iter(range(9))  # The step names an attribute of this name, but not this one.

    def weight(self):
        global CALLS
        CALLS += 1
        Schedule.instances_calls += 1
        self.calls += 1
        self.total += 1
        self.history["weights"].append(self.calls)
        counts = (
            CALLS,
            Schedule.instances_calls,
            self.calls,
            self.total.data.item(),
            len(self.history["weights"]),
        )
        self.kinds["any"] += 1
        self.norm(torch.rand(2, 1))
        return (sum(counts) + self.kinds["any"] + self.norm.num_batches_tracked.item()) / 28


def after_a_drop(weigh):
    """The weights, and the warning, of a run in which rank 1's third batch is spoilt."""
    model, _ = engines.wrap("zero2", toy.Net())
    with Guarded(model) as guarded, pytest.warns(UserWarning, match="dropped") as seen:
        for step in range(5):
            batch = toy.batch(step)
            if (step, ranks.rank()) == (2, 1):
                batch[0, 0] = torch.nan
            guarded.backward(lambda x: weigh() * toy.error(model(x), x), batch)
            guarded.step()
    return engines.full_weights(model), " ".join(str(each.message) for each in seen)


def without_the_third_update():
    model = toy.Net()
    optimizer = toy.sgd(model.parameters())
    for step in range(5):
        for rank in range(2):
            x = toy.batch(step, rank)
            ((step + 1) / 4 * toy.error(model(x), x) / 2).backward()
        if step != 2:
            optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters())


def by_a_schedule(_):
    return Schedule().weight


def by_installed_code(monkeypatch):
    monkeypatch.setattr(reach, "is_installed", lambda _: True)
    return Schedule().weight


def by_a_scheduler(_):
    optimizer = torch.optim.SGD([torch.zeros(())], lr=1)
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.MultiplicativeLR(optimizer, lambda epoch: (epoch + 1) / epoch)

    def weigh():
        (rate,) = scheduler.get_last_lr()
        scheduler.step()
        return rate / 4

    return weigh


@pytest.mark.current
@pytest.mark.parametrize("weighing", [by_a_schedule, by_installed_code, by_a_scheduler])
def test_the_search_for_a_dropped_updates_module_leaves_the_steps_counts_as_they_were(weighing, monkeypatch):
    weights, warnings = zip(*ranks.run(lambda: after_a_drop(weighing(monkeypatch))), strict=True)
    toy.assert_same(weights, without_the_third_update())
    assert all("rank 1      batch 2" in each and "blocks.0.up" in each for each in warnings)


def from_an_iterator(_):
    numbers = itertools.count(1)
    return lambda: next(numbers) / 4


def from_a_queue(_):
    numbers = queue.Queue()
    for number in range(1, 9):
        numbers.put(number)
    return lambda: numbers.get() / 4


def from_a_tensor_that_is_too_large(monkeypatch):
    monkeypatch.setattr(replay, "_ARRAY_BYTES", 2)
    count = torch.zeros(())
    return lambda: count.add_(1).item() / 4


def from_an_array_that_is_too_large(monkeypatch):
    monkeypatch.setattr(replay, "_ARRAY_BYTES", 2)
    count = np.zeros(())
    return lambda: np.add(count, 1, out=count).item() / 4


def from_an_object_that_cannot_be_read(_):
    class Counts(list):
        def __iter__(self):
            raise RuntimeError("It has changed size.")

    counts = Counts()
    return lambda: counts.append(0) or len(counts) / 4


def from_a_weight_that_another_optimizer_has(_):
    optimizer = toy.sgd([nn.Parameter(torch.ones(()))])
    steps = []

    def weigh():
        steps.append(optimizer.param_groups[0]["params"][0])
        return len(steps) / 4 * steps[-1]

    return weigh


@pytest.mark.current
@pytest.mark.parametrize(
    "weighing",
    [
        from_an_iterator,
        from_a_queue,
        from_a_tensor_that_is_too_large,
        from_an_array_that_is_too_large,
        from_an_object_that_cannot_be_read,
        from_a_weight_that_another_optimizer_has,
    ],
)
def test_there_is_no_such_search_if_it_could_not_be_undone(weighing, monkeypatch):
    weights, warnings = zip(*ranks.run(lambda: after_a_drop(weighing(monkeypatch))), strict=True)
    toy.assert_same(weights, without_the_third_update())
    assert all(
        "rank 1      batch 2: the loss is nan" in each and "not be run again" in each for each in warnings
    )
