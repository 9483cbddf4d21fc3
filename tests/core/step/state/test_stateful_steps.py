"""A step that moves state moves it once, however it is recovered."""

import contextlib
import itertools
import os
import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import keepstep
from keepstep.loop import Guarded
from support import losses
from support.faults import Memory
from support.losses import assert_recovers, remedy


class Stateful(losses.Model):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(24)
        self.teacher = nn.Linear(losses.WIDTH, losses.VOCABULARY)
        self.teacher.requires_grad_(False), self.norm.requires_grad_(False)
        self.register_buffer("count", torch.zeros(()))
        self.seen = {"batches": 0}
        self.steps = 0
        self.center = torch.zeros(losses.VOCABULARY)
        self.total = 0.0


def batch_norm(model, batch):
    return functional.cross_entropy(model.norm(model(batch["ids"])).mT, batch["labels"])


def momentum_teacher(model, batch, through_data=False):
    with torch.no_grad():
        weight = model.teacher.weight
        (weight.data if through_data else weight).lerp_(model.head.weight, 0.3)
    return functional.mse_loss(model(batch["ids"]), model.teacher(model.embed(batch["ids"])).detach())


def counter_in_a_buffer(model, batch):
    model.count += 1
    return losses.labels(model, batch) * model.count / 5


def counter(model, batch):
    model.steps += 1
    return losses.labels(model, batch) * min(1, model.steps / 5)


def counter_in_a_dict(model, batch):
    model.seen["batches"] += 1
    return losses.labels(model, batch) * model.seen["batches"] / 5


def running_center(model, batch):
    logits = model(batch["ids"]) - model.center
    model.center.lerp_(logits.detach().mean((0, 1)), 0.5)
    return functional.cross_entropy(logits.mT, batch["labels"])


STATEFUL = [batch_norm, momentum_teacher, partial(momentum_teacher, through_data=True)]
STATEFUL += [counter_in_a_buffer, counter, counter_in_a_dict, running_center]


@pytest.mark.parametrize("loss", STATEFUL)
@pytest.mark.parametrize(("from_step", "window"), [(0, 1), (3, 2)])
@pytest.mark.in_ci(window=[2])
def test_a_step_that_moves_state_moves_it_once(loss, from_step, window):
    metrics = assert_recovers(loss, 0.7, from_step, build=Stateful, steps=4, window=window)
    assert remedy(metrics) == "recomputed"


def test_an_initialization_from_the_first_batch_is_made_again():
    def loss(model, batch):
        if not hasattr(model, "is_ready"):
            model.is_ready = True
            model.count.fill_(batch["weights"].sum())
        return losses.labels(model, batch) * model.count / 5

    assert_recovers(loss, build=Stateful)


def test_a_flag_that_the_failed_attempt_has_set_is_put_back():
    def loss(model, batch):
        layer = model.layers[2]
        is_due = batch["step"] == 2 and not getattr(layer, "has_warmed_up", False)
        if is_due:
            layer.has_warmed_up = True
        return losses.labels(model, batch) * (0.1 if is_due else 1)

    assert_recovers(loss, from_step=2, data=lambda step: losses.batch(step) | {"step": step})


def test_a_count_that_steers_only_later_steps_is_put_back():
    def loss(model, batch):
        model.steps += 1
        return losses.labels(model, batch) * (1 + model.steps // 4)

    assert_recovers(loss, from_step=1, build=Stateful, steps=6)


@pytest.mark.parametrize("kind", ["torch", "numpy", "random"])
def test_a_generator_of_the_models_own_is_put_back(kind):
    def build():
        model = losses.Model()
        model.dice = {
            "torch": torch.Generator(),
            "numpy": np.random.default_rng(0),
            "random": random.Random(0),
        }[kind]
        return model

    def loss(model, batch):
        factor = torch.rand((), generator=model.dice) if kind == "torch" else model.dice.random()
        return factor * losses.labels(model, batch)

    assert_recovers(loss, from_step=1, build=build, window=2, steps=4, tolerance=0)


def test_a_long_list_keeps_what_the_loop_and_the_step_append_in_a_window():
    def after(memory):
        model = losses.Model()
        model.history = list(range(62))

        def loss(batch):
            model.history.append(len(model.history))
            return losses.labels(model, batch) * len(model.history)

        with Guarded(model) as guarded:
            for step in range(4):
                model.history.append("loop")
                with memory if step == 3 else Memory():
                    guarded.backward(loss, losses.batch(step), accumulate=step < 3)
        return model.history, model.head.weight.grad

    found, gradient = after(Memory(0.6 * losses.need(losses.labels)))
    expected, wanted = after(Memory())
    assert found == expected and torch.equal(gradient, wanted)


def test_a_setting_that_has_changed_in_mid_window_out_of_reach_stops_the_job():
    def data(step):
        os.environ["SCALE"] = str(1 + step)
        return losses.batch(step)

    def loss(model, batch):
        return losses.labels(model, batch) * int(os.environ["SCALE"])

    with mock.patch.dict(os.environ), pytest.raises(keepstep.OutOfMemoryError, match="when it runs again"):
        assert_recovers(loss, from_step=1, data=data, window=2)


def test_the_attributes_that_a_split_step_sets_are_the_whole_batches():
    def loss(model, batch):
        value = losses.labels(model, batch)
        model.steps += 1
        model.total += float(value.detach())
        model.seen["batches"] += 1
        model.seen["rows"] = model.seen.get("rows", 0) + len(batch["ids"])
        model.center += batch["weights"].sum()
        model.last_size = len(batch["ids"])
        return value

    tight = losses.limited(loss, 3)
    model, _ = losses.train(tight, Stateful, memory=contextlib.nullcontext(), weight="tokens")
    expected, _ = losses.train(loss, Stateful)
    for name in ("steps", "total", "seen", "center", "last_size"):
        torch.testing.assert_close(getattr(model, name), getattr(expected, name))


def median(model, batch):
    model.total = float(batch["weights"].median())
    return losses.labels(model, batch)


@pytest.mark.parametrize(
    ("loss", "state"),
    [(counter_in_a_buffer, "buffer Stateful.count"), (median, "attribute Stateful.total")],
)
def test_a_declared_step_that_moves_other_state_is_not_split(loss, state):
    with pytest.raises(keepstep.OutOfMemoryError, match=f"not split, because the step changes the {state}"):
        losses.assert_is_split(loss, 4, build=Stateful, weight="tokens")


def test_state_that_cannot_be_put_back_stops_the_job():
    def loss(model, batch):
        return losses.labels(model, batch) * next(calls)

    calls = itertools.count(1)
    with pytest.raises(keepstep.OutOfMemoryError, match="another loss each time"):
        assert_recovers(loss)
