"""Lightning's manual optimization on a device: a real limit on its memory, and no sync in a healthy step."""

import contextlib
import gc

import lightning
import pytest
import torch

from keepstep._step.state.optimizer import earlier_gradients
from keepstep_lightning import KeepStep
from support import gans, lightning_runs, ranks, simcuda, toy
from support.drivers.lightning_trainer import Logger
from support.gans import Gan

ROWS = 2**12
# Flags and checksums of a few bytes each, and the allocator's rounding of them. A batch has 128 kB.
SLACK = 2**15


class Meter(lightning.Callback):
    """Measures the batches after the first three, which set things up. It may then limit the last rank."""

    def __init__(self, allowed=None):
        self.allowed = allowed
        self._counting = contextlib.ExitStack()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 2:
            gc.collect()
            simcuda.reset_peaks()
            self.held = simcuda.statistics()["peak"]
            self.syncs = self._counting.enter_context(simcuda.counting_syncs(depth=3))
            if ranks.rank() == ranks.world_size() - 1:
                simcuda.allow(self.allowed)
        if index == gans.STEPS - 1:
            self._counting.close()
            self.peak = simcuda.statistics()["peak"]
            simcuda.allow(None)

    def waits(self):
        """keepstep reads values that it sent off a batch before, which has other work queued behind it."""
        return {
            key: count for key, count in self.syncs.items() if not key[-1].startswith("_distributed/late")
        }


def fit(recipe, engine, *callbacks, **options):
    gan = Gan(recipe)
    torch.manual_seed(ranks.rank())
    trainer = lightning_runs.trainer(gans.strategy(engine), callbacks, **options)
    trainer.fit(gan, toy.loader(gans.STEPS, ROWS))
    return gan.weights


@pytest.mark.parametrize("recipe", [gans.clearing_first, gans.accumulating, gans.with_closures, gans.by_hand])
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"], recipe=[gans.clearing_first, gans.by_hand])
def test_a_healthy_step_adds_no_sync_and_no_device_memory(engine, recipe, monkeypatch):
    monkeypatch.setattr(earlier_gradients, "CHEAP_BYTES", 0)

    def measure(*guards):
        meter = Meter()
        fit(recipe, engine, *guards, meter)
        return meter.peak, meter.waits()

    for bare, guarded in zip(ranks.run(measure), ranks.run(lambda: measure(KeepStep())), strict=True):
        assert sum(guarded[1].values()) <= sum(bare[1].values()), (guarded[1], bare[1])
        assert guarded[0] <= bare[0] + SLACK


@pytest.mark.parametrize("recipe", [gans.clearing_first, gans.accumulating_for_both])
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"], recipe=[gans.clearing_first])
def test_a_rank_with_less_memory_than_the_step_needs_ends_on_the_same_weights(engine, recipe):
    def with_room():
        meter = Meter()
        return fit(recipe, engine, meter), meter.peak - meter.held

    expected, needed = ranks.run(with_room)[-1]
    for error in ranks.outcomes(lambda: fit(recipe, engine, Meter(0.75 * needed)), grace=0)[-1:]:
        assert error.error.startswith("OutOfMemoryError")

    def case():
        logger = Logger()
        weights = fit(recipe, engine, KeepStep(), Meter(0.75 * needed), logger=logger)
        assert ranks.rank() or logger.latest["keepstep/recomputed_blocks"] > 0
        return weights

    toy.assert_same(ranks.run(case), expected, tolerance=0)


def test_running_out_after_an_optimizers_step_ends_all_ranks():
    def growing(gan, x, index):
        gans.clearing_first(gan, x, index)
        gans.clearing_first(gan, x.repeat(1 + 20 * (index == 4), 1), index)

    for error in ranks.errors(lambda: fit(growing, "ddp", KeepStep(), Meter(2**24))):
        assert error.startswith("OutOfMemoryError")
        assert "An optimizer has already stepped in this batch" in error
