"""Losses and batches of every kind on the real engines, with one rank short of memory."""

from functools import partial

import pytest

from support import engines, losses
from support.losses import RECOMPUTED, SPLIT, assert_ranks_recover, remedy

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", [*SPLIT, *RECOMPUTED])
@pytest.mark.in_ci(engine=["fsdp2"], name=["shifted labels"])
def test_each_kind_of_loss(engine, name):
    metrics = assert_ranks_recover(engine, (SPLIT | RECOMPUTED)[name])
    assert remedy(metrics) == ("split" if name in SPLIT else "recomputed")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=[])
def test_a_batch_of_one_row_is_recomputed(engine):
    metrics = assert_ranks_recover(engine, losses.labels, data=partial(losses.batch, rows=1, length=200))
    assert metrics["recomputed_blocks"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["labels", "two counts"])
@pytest.mark.in_ci(engine=[])
def test_the_remedy_is_taken_back_after_a_spike(engine, name):
    metrics = assert_ranks_recover(engine, (SPLIT | RECOMPUTED)[name], steps=16, limited_steps=1)
    assert metrics["retries"] and remedy(metrics) == ""
