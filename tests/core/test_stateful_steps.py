"""A step that moves state moves it once, however it is recovered."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import keepstep
from support import losses
from support.faults import Memory
from support.losses import assert_recovers, remedy


class Stateful(losses.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.teacher = nn.BatchNorm1d(24), nn.Linear(losses.WIDTH, losses.VOCABULARY)
        self.teacher.requires_grad_(False), self.norm.requires_grad_(False)
        self.register_buffer("count", torch.zeros(()))
        self.seen = {"batches": 0}
        self.steps, self.center, self.total = 0, torch.zeros(losses.VOCABULARY), 0.0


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


def test_running_totals_that_do_not_steer_the_loss_are_the_whole_batches():
    def loss(model, batch):
        model.steps += 1
        value = losses.labels(model, batch)
        model.total += float(value.detach())
        return value

    model, metrics = losses.train(loss, Stateful, memory=Memory(0.6 * losses.need(loss, Stateful)))
    assert (remedy(metrics), model.steps) == ("split", 3)
    assert model.total == pytest.approx(losses.train(loss, Stateful)[0].total)


def test_state_that_cannot_be_put_back_stops_the_job():
    def loss(model, batch):
        return losses.labels(model, batch) * next(calls)

    calls = itertools.count(1)
    with pytest.raises(keepstep.OutOfMemoryError, match="another loss each time"):
        assert_recovers(loss)
