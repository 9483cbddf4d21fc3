"""Tensors that a step keeps on the device, outside the model."""

from collections import deque

import pytest
import torch

import keepstep
from keepstep.loop import Guarded
from support import devices, ranks, toy
from support.outside_state import Meter, Shortage, allocate_too_much


def batch(step):
    return toy.batch(step).to(devices.own())


def with_a_table(keeps):
    model = toy.Net(fault := Shortage("backward", 2, ranks=(0,))).to(devices.own())
    table = torch.zeros(2**20, device=devices.own())

    def loss(x):
        table.data[fault.now] = keeps * table[fault.now] + x.sum()
        return toy.error(model(x), x)

    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        for fault.now in range(4):
            guarded.backward(loss, batch(fault.now))
            guarded.step()
    return table[:4].cpu()


def test_a_large_table_may_be_overwritten_but_not_added_to():
    (found,) = ranks.run(lambda: with_a_table(keeps=0), 1)
    torch.testing.assert_close(found, torch.stack([toy.batch(step, 0).sum() for step in range(4)]))
    (error,) = ranks.errors(lambda: with_a_table(keeps=1), 1)
    assert error.startswith("BatchError") and "each run changes table anew" in error, error


def evaluated(update):
    def evaluate(x):
        if len(x) > toy.BATCH // 2:
            allocate_too_much()
        update(x)

    with Guarded(toy.Net().to(devices.own())) as guarded:
        for step in range(2):
            guarded.evaluate(evaluate, batch(step))


def test_a_split_evaluation_joins_a_meter_and_refuses_a_queue():
    def case():
        meter = Meter()
        evaluated(lambda x: meter.update(x.square().mean(), len(x)))
        recent = deque()
        with pytest.raises(keepstep.OutOfMemoryError, match="recent does not follow"):
            evaluated(lambda x: recent.append(x.mean()))
        return meter.mean.cpu()

    (found,) = ranks.run(case, 1)
    torch.testing.assert_close(found, torch.cat([toy.batch(0, 0), toy.batch(1, 0)]).square().mean())
