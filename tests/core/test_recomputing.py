"""Recomputing and offloading: as few blocks as suffice, and the same weights."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support import losses
from support.losses import assert_recovers, remedy


@pytest.mark.parametrize(
    "data", [partial(losses.batch, rows=1, length=200), lambda step: losses.batch(step) | {"graph": object()}]
)
def test_a_batch_that_cannot_be_cut_is_recomputed(data):
    assert assert_recovers(losses.labels, data=data)["recomputed_blocks"]


def test_no_more_blocks_are_recomputed_than_it_takes():
    deep = partial(losses.Model, 8)
    counts = [
        assert_recovers(losses.two_counts, f, build=deep)["recomputed_blocks"] for f in (0.95, 0.7, 0.45)
    ]
    assert counts == sorted(set(counts)) and counts[0] == 1 and counts[-1] < 8


def test_blocks_are_taken_back_one_by_one():
    deep = partial(losses.Model, 24)
    found, settled = (
        assert_recovers(losses.two_counts, 0.88, build=deep, steps=n)["recomputed_blocks"] for n in (1, 14)
    )
    assert found % 3 == 0 and found - 3 < settled < found


class Noisy(losses.Model):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.up = nn.Sequential(layer.up, nn.BatchNorm1d(24), nn.Dropout())


def test_recomputing_keeps_random_numbers_and_buffers():
    assert remedy(assert_recovers(losses.labels, build=Noisy)) == "recomputed"


def test_recomputing_composes_with_a_split():
    metrics = assert_recovers(losses.labels, 0.3, data=partial(losses.batch, rows=2, length=200))
    assert remedy(metrics, rows=2) == "split and recomputed"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputing_composes_with_the_users_checkpointing(is_reentrant):
    def build():
        model = losses.Model(6)
        for layer in model.layers[:2]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=is_reentrant)
        return model

    assert remedy(assert_recovers(losses.two_counts, 0.7, build=build)) == "recomputed"


@pytest.mark.parametrize("part", ["whole", "blocks"])
@pytest.mark.parametrize(("loss", "expected"), [(losses.labels, "split"), (losses.two_counts, "recomputed")])
@pytest.mark.in_ci(part=["whole"], expected=["recomputed"])
def test_both_compose_with_torch_compile(part, loss, expected):
    def build():
        model = losses.Model()
        for module in [model] if part == "whole" else model.layers:
            module.compile(backend="aot_eager")
        return model

    def failing(model, batch):
        value = loss(model, batch)
        if value.requires_grad and failures and failures.pop():
            raise torch.OutOfMemoryError
        return value

    failures = [True] * (1 if expected == "split" else 2) + [False]
    model, metrics = losses.train(failing, build, memory=contextlib.nullcontext())
    assert remedy(metrics) == expected
    torch.testing.assert_close(model.state_dict(), losses.train(loss)[0].state_dict())


def test_offloading_comes_last():
    def loss(model, batch):
        logits = model(batch["ids"])
        for _ in range(30):  # outside any block
            logits = logits.sin()
        return functional.cross_entropy(logits.mT, batch["labels"]).sqrt()

    assert remedy(assert_recovers(loss, 0.4)) == "recomputed and offloaded"
