"""A report's remedy fits the cause, although the ranks' stacks look like those of another."""

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from keepstep_lightning import AutoMicrobatch, HangReport, KeepStep
from support import lightning_runs, ranks, toy


class Module(lightning_runs.Module):
    def training_step(self, x):
        self.log("one", 1.0, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)
        return super().training_step(x)

    def validation_step(self, x):
        score = [3.0, 2.0, 1.0, 0.5, 0.4][self.current_epoch] if self.current_epoch != ranks.rank() else 9.0
        self.log("unsynced", score, rank_zero_only=True)


def fit(module, callbacks=(), **options):
    trainer = lightning_runs.trainer("ddp", [*callbacks, KeepStep()], **{"max_epochs": 5} | options)
    trainer.fit(module, toy.loader(4), DataLoader(toy.batch(9), 8))


def test_the_progress_bar_of_rank_0_does_not_sync_alone():
    class Gathering(Module):
        def on_train_epoch_end(self):
            (mean := torchmetrics.MeanMetric()).update(float(ranks.rank()))
            self.found = self.all_gather(torch.tensor(5.0)).tolist(), mean.compute().item()

    def case():
        fit(module := Gathering(), enable_progress_bar=True, max_epochs=2)
        return module.found, module.trainer.callback_metrics["one"].item()

    assert ranks.run(case) == [(([5.0, 5.0], 0.5), 1.0)] * 2


def stop(module, *_):
    module.trainer.should_stop |= (ranks.rank(), module.global_step) == (1, 2)


def read_metrics(module):
    return module.trainer.is_global_zero and module.trainer.callback_metrics, module.all_gather(torch.ones(1))


FAULTS = {
    "stop": ("on_train_batch_end", stop, "trainer.should_stop is set only on rank 1"),
    "skip": (
        "on_train_batch_start",
        lambda _, x, index: -1 if (ranks.rank(), index) == (1, 2) else None,
        "on_train_batch_start has returned -1",
    ),
    "metrics": ("on_train_epoch_end", read_metrics, "trainer.callback_metrics is collective"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.in_ci(fault=["stop", "skip"])
def test_what_one_rank_has_done_is_named(fault):
    hook, deed, advice = FAULTS[fault]
    for error in ranks.errors(lambda: fit(type("Faulty", (Module,), {hook: deed})())):
        assert error.startswith("HangError") and error.splitlines()[-1].startswith(advice), error


def test_a_synced_key_that_one_ranks_step_has_logged_is_named():
    """The value is held back, so the user's call of `log` is on no stack when the ranks disagree."""

    class Lonely(Module):
        def training_step(self, x):
            if ranks.rank() == 1 and self.global_step == 2:
                self.log("lonely", 1.0, sync_dist=True)
            return super().training_step(x)

    def case():
        lightning_runs.fit(Lonely(), "ddp", [HangReport(), AutoMicrobatch()])

    for error in ranks.errors(case):
        assert error.startswith("HangError") and "sync_dist=True is collective" in error, error


def test_a_monitored_value_that_differs_is_named():
    def case():
        saver = ModelCheckpoint("best", "best", monitor="unsynced", save_top_k=2)
        fit(Module(), [saver], enable_checkpointing=True)

    for error in ranks.errors(case):
        assert "monitor='unsynced'" in error and "is_global_zero" not in error and "`if`" not in error, error


def test_a_plateau_scheduler_on_an_unsynced_value_is_named():
    class Plateau(Module):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer := toy.sgd(self.parameters()), patience=0
            )
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "unsynced"}}

    for error in ranks.errors(lambda: fit(Plateau())):
        assert error.startswith("DriftError: The ranks have different learning rates at step 8"), error
        assert "ReduceLROnPlateau" in error
