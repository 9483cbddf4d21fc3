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


def test_the_blocks_follow_from_where_memory_ran_out():
    deep = partial(losses.Model, 24)
    found = [assert_recovers(losses.two_counts, f, build=deep, steps=1) for f in (0.85, 0.55, 0.3)]
    counts = [each["recomputed_blocks"] for each in found]
    assert counts == sorted(set(counts)) and counts[0] <= 12
    assert [each["retries"] for each in found] == [2, 2, 2]


@pytest.mark.parametrize("fraction", [0.98, 0.7, 0.4, 0.15])
def test_enough_blocks_are_found_within_three_failures(fraction):
    metrics = assert_recovers(losses.two_counts, fraction, build=partial(losses.Model, 40), steps=1)
    assert metrics["retries"] <= 3


def test_blocks_are_taken_back_one_by_one():
    deep = partial(losses.Model, 24)
    found, later = (
        assert_recovers(losses.two_counts, 0.88, build=deep, steps=n)["recomputed_blocks"] for n in (1, 12)
    )
    assert later == found - 3


class Noisy(losses.Model):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.up = nn.Sequential(layer.up, nn.BatchNorm1d(24), nn.Dropout())


def test_recomputing_keeps_random_numbers_and_buffers():
    """Bit for bit."""
    assert remedy(assert_recovers(losses.labels, build=Noisy, tolerance=0)) == "recomputed"


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.cross_entropy = nn.CrossEntropyLoss()

    def forward(self, model, batch):
        return self.cross_entropy(model(batch["ids"]).mT, batch["labels"])


class WithCriterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion = Criterion()
        self.net = losses.Model()

    def forward(self, batch):
        return self.criterion(self.net, batch)


def test_a_loss_that_calls_the_model_is_no_block(caplog):
    """Its repeat would run the whole model once more, beside all that the first run has kept."""
    assert_recovers(lambda model, batch: model(batch), 0.8, build=WithCriterion, steps=1)
    assert "of 4 blocks recomputed" in caplog.text


def test_recomputing_composes_with_a_split():
    metrics = assert_recovers(
        losses.labels, 0.3, data=partial(losses.batch, rows=2, length=200), weight="tokens"
    )
    assert remedy(metrics, rows=2) == "split and recomputed"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputing_composes_with_the_users_checkpointing(is_reentrant):
    def build():
        model = losses.Model(6)
        for layer in model.layers[:2]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=is_reentrant)
        return model

    assert remedy(assert_recovers(losses.two_counts, 0.7, build=build)) == "recomputed"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_it_is_passed_over_if_all_blocks_are_checkpointed(is_reentrant):
    def build():
        model = losses.Model()
        for layer in model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=is_reentrant)
        return model

    metrics = losses.assert_is_split(losses.labels, 4, build=build, weight="tokens")
    assert (remedy(metrics), metrics["retries"]) == ("split", 2)


@pytest.mark.parametrize("part", ["whole", "blocks"])
@pytest.mark.parametrize(
    ("loss", "expected"), [(losses.labels, "split and recomputed"), (losses.two_counts, "recomputed")]
)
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

    failures = [True] * (2 if expected == "recomputed" else 4) + [False]
    model, metrics = losses.train(failing, build, memory=contextlib.nullcontext(), weight="tokens")
    assert remedy(metrics) == expected
    torch.testing.assert_close(model.state_dict(), losses.train(loss)[0].state_dict())


def test_offloading_comes_last():
    def loss(model, batch):
        logits = model(batch["ids"])
        for _ in range(30):  # outside any block
            logits = logits.sin()
        return functional.cross_entropy(logits.mT, batch["labels"]).sqrt()

    assert remedy(assert_recovers(loss, 0.4)) == "recomputed and offloaded"
