"""A step that reads what it has kept of the last batch is redone with that, or is refused."""

import collections
import types

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, toy

STEPS = 5


class Slot:
    """One place of a container."""

    def __init__(self, container, key):
        self.get = lambda: container[key]
        self.set = lambda value: container.__setitem__(key, value)


def in_a_long_list(_):
    return Slot([torch.zeros(toy.WIDTH) for _ in range(40)], 7)


def in_a_deque_of_the_model(model):
    model.recent = collections.deque([torch.zeros(toy.WIDTH)])
    return Slot(model.recent, 0)


def in_a_long_dict_of_the_model(model):
    model.bank = dict.fromkeys(range(100), torch.zeros(toy.WIDTH))
    return Slot(model.bank, 7)


def in_a_buffer_of_another_module(_):
    module = nn.Module()
    module.register_buffer("last", torch.zeros(toy.WIDTH))
    return types.SimpleNamespace(get=lambda: module.last.clone(), set=module.last.copy_)


def in_a_large_array(_):
    bank = np.zeros((2**16, toy.WIDTH), np.float32)
    return types.SimpleNamespace(get=lambda: torch.tensor(bank[7]), set=Slot(bank, 7).set)


def in_a_list_of_the_model(model):
    model.recent = [torch.zeros(toy.WIDTH)]
    return Slot(model.recent, 0)


def in_an_attribute_of_the_model(model):
    model.last = torch.zeros(toy.WIDTH)
    return Slot(vars(model), "last")


def loss_with(model, slot):
    def loss(x):
        output = model(x) + slot.get()
        slot.set(x.mean(0))
        return toy.error(output, x)

    return loss


def train(model, optimizer, fault, loss, rows=toy.BATCH):
    with Guarded(model, optimizer) as guarded:
        for fault.now in range(STEPS):
            guarded.backward(loss, toy.batch(fault.now, size=rows))
            guarded.step()
    return engines.full_weights(model)


def train_alone(place, rows):
    fault = toy.Fault("backward", 3, ranks=(0,))
    model = toy.Net(fault)
    weights = train(model, toy.sgd(model.parameters()), fault, loss_with(model, place(model)), rows)
    assert fault.fired
    return weights


@pytest.mark.parametrize(
    "place",
    [
        in_a_long_list,
        in_a_long_dict_of_the_model,
        in_a_buffer_of_another_module,
        in_a_large_array,
    ],
)
@pytest.mark.parametrize("rows", [1, 2, toy.BATCH])
def test_where_no_retry_puts_it_back(place, rows):
    with pytest.raises(keepstep.OutOfMemoryError, match="what it has kept of the last batch"):
        train_alone(place, rows)


@pytest.mark.parametrize(
    "place", [in_a_list_of_the_model, in_a_deque_of_the_model, in_an_attribute_of_the_model]
)
@pytest.mark.parametrize("rows", [1, 2, toy.BATCH])
def test_where_a_retry_does(place, rows):
    model = toy.Net()
    loss = loss_with(model, place(model))
    expected = toy.reference(
        STEPS, 1, model, lambda _, x: loss(x), lambda step, rank: toy.batch(step, rank, rows)
    )
    toy.assert_same([train_alone(place, rows)], expected)


@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_one_row_of_the_last_batch(row, place):
    fault = toy.Fault(place, 3, ranks=(0,))
    model = toy.Net(fault)
    slot = in_a_long_list(model)

    def loss(x):
        last = slot.get()
        slot.set(x[row])
        return toy.error(model(x) + last, x)

    with pytest.raises(keepstep.OutOfMemoryError, match="last batch"):
        train(model, toy.sgd(model.parameters()), fault, loss)


@pytest.mark.parametrize("keeps", ["features", "tokens"])
def test_one_sample_of_tokens(keeps):
    fault = toy.Fault("backward", 1, ranks=(0,))
    model = nn.Sequential(nn.Embedding(9, toy.WIDTH), toy.Net(fault))
    recent = collections.deque([torch.zeros(toy.WIDTH)], maxlen=1)

    def loss(tokens):
        output = model(tokens)
        value = (output - recent[0]).square().mean()
        recent.append(output.detach().mean(1) if keeps == "features" else tokens.float().mean())
        return value

    guarded = Guarded(model, toy.sgd(model.parameters()))
    with pytest.raises(keepstep.OutOfMemoryError, match="last batch"), guarded:
        for fault.now in range(2):
            guarded.backward(loss, torch.arange(4)[None] + fault.now)
            guarded.step()


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_every_rank_stops(engine):
    def case():
        fault = toy.Fault("backward", 3)
        model, optimizer = engines.wrap(engine, toy.Net(fault))
        train(model, optimizer, fault, loss_with(model, in_a_long_list(model)))

    for error in ranks.errors(case):
        assert error.startswith("OutOfMemoryError") and "last batch" in error, error
