"""Tensors that a step keeps on the device, outside the model."""

import os
from collections import deque

import pytest
import torch
import torchmetrics

import keepstep
from keepstep.loop import Guarded
from support import architectures, devices, ranks, toy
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


def test_gradients_that_differ_by_rounding_do_not_pass_for_times():
    def case():
        model = architectures.build("SEQUENCE_CLASSIFICATION", "llama").to(devices.own())
        whole = {
            k: each.to(devices.own()) for k, each in architectures.batch("SEQUENCE_CLASSIFICATION").items()
        }
        importance = torch.zeros((), device=devices.own())

        def note(gradient):
            # As a kernel that adds in any order would, with noise that no retry puts back.
            importance.add_(gradient.abs().sum() * (1 + 1e-3 * int.from_bytes(os.urandom(2), "big") / 2**16))

        def compute(batch):
            if torch.is_grad_enabled() and len(batch["input_ids"]) > 3:
                allocate_too_much()
            return model(**batch).loss

        model.score.weight.register_hook(note)
        with Guarded(model, toy.sgd(model.parameters())) as guarded:
            guarded.backward(compute, whole)

    (error,) = ranks.errors(case, 1)
    assert error.startswith("OutOfMemoryError") and "the step changes importance" in error, error


def test_a_large_metric_is_put_back_from_a_copy_on_the_host():
    def case():
        model = toy.Net(fault := Shortage("backward", 2, ranks=(0,))).to(devices.own())
        metric = torchmetrics.MeanSquaredError(num_outputs=2**18).to(devices.own())
        ones = torch.ones(1, 2**18, device=devices.own())
        held = []

        def loss(x):
            if fault.now == 1:
                held.append(torch.cuda.memory_allocated() - held.pop())
            metric.update(ones, 0 * ones)
            return toy.error(model(x), x)

        with Guarded(model, toy.sgd(model.parameters())) as guarded:
            for fault.now in range(4):
                if fault.now == 1:
                    held.append(torch.cuda.memory_allocated())
                guarded.backward(loss, batch(fault.now))
                guarded.step()
        return held[0], metric.sum_squared_error.cpu().unique().tolist()

    ((more_memory, totals),) = ranks.run(case, 1)
    assert more_memory < 2**19
    assert totals == [4]
