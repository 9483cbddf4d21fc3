"""Losses and batches of every kind on the real engines, with one rank short of memory."""

from functools import partial

import pytest

from support import engines, losses
from support.losses import DECLARED, EVERY_LOSS, assert_ranks_recover, remedy

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", EVERY_LOSS)
@pytest.mark.in_ci(engine=["fsdp2"], name=["load balancing"])
def test_with_no_declaration_each_kind_of_loss_is_recomputed(engine, name):
    assert remedy(assert_ranks_recover(engine, EVERY_LOSS[name])) == "recomputed"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", DECLARED)
@pytest.mark.in_ci(engine=["fsdp2", "zero3"], name=["shifted labels"])
def test_each_declared_loss_is_split(engine, name):
    loss, options = DECLARED[name]
    assert assert_ranks_recover(engine, loss, rows=4, **options)["train_microbatch_size"] <= 4


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=[])
def test_a_batch_of_one_row_is_recomputed(engine):
    metrics = assert_ranks_recover(engine, losses.labels, data=partial(losses.batch, rows=1, length=200))
    assert metrics["recomputed_blocks"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.in_ci(engine=[])
def test_the_remedy_is_taken_back_after_a_spike(engine, rows):
    metrics = assert_ranks_recover(
        engine, losses.labels, steps=16, limited_steps=1, rows=rows, weight="tokens"
    )
    assert metrics["retries"] and remedy(metrics) == ""
