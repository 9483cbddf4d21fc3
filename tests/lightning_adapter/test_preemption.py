"""A scheduler's signal, at any moment and on any ranks, ends in a clean stop with a checkpoint."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from keepstep_lightning import HangReport, KeepStep
from support import engines, lightning_runs, ranks, toy


class Preempted(lightning_runs.Module):
    """`moments` gives each rank's hook and step."""

    def __init__(self, moments, number=signal.SIGTERM):
        super().__init__()
        self.moment = moments.get(ranks.rank())
        self.number = number

    def visit(self, hook, index):
        if self.moment == (hook, index):
            signal.raise_signal(self.number)

    def training_step(self, x, index):
        self.visit("forward", index)
        loss = super().training_step(x)
        loss.register_hook(lambda _: self.visit("backward", index))
        return loss

    def validation_step(self, x, index):
        self.visit("validation", index)
        self.validated = index
        self(x)

    def on_save_checkpoint(self, _):
        self.visit("save", 0)


def stop(module, engine, guard, validation=None):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # importing Composer has installed a handler
    trainer = lightning_runs.trainer(engine, [OnExceptionCheckpoint("."), guard], enable_checkpointing=True)
    with pytest.raises(SIGTERMException):
        trainer.fit(module, toy.loader(6), validation)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return trainer.global_step


@pytest.mark.parametrize(
    ("engine", "guard", "moments"),
    [
        ("ddp", KeepStep, {0: ("forward", 2), 1: ("backward", 2)}),
        ("ddp", KeepStep, {0: ("backward", 2), 1: ("save", 0)}),
        ("ddp", HangReport, {1: ("forward", 2)}),
        ("fsdp2", KeepStep, {1: ("backward", 2)}),
        pytest.param("zero3", KeepStep, {1: ("forward", 2)}, marks=pytest.mark.current),
    ],
)
def test_all_ranks_stop_after_the_same_batch_and_save_it(engine, guard, moments):
    def case():
        assert stop(Preempted(moments), engine, guard()) == 3
        trainer = lightning_runs.trainer(engine, [KeepStep()], max_steps=3)
        trainer.fit(module := Preempted({}), toy.loader(6), ckpt_path="on_exception.ckpt")
        return engines.full_weights(module)

    toy.assert_same(ranks.run(case), toy.reference(3), "net.")


def test_a_long_validation_is_cut_short_also_on_a_rank_that_has_run_out_of_batches():
    def case():
        module = Preempted({0: ("validation", 3)})
        stop(module, "ddp", KeepStep(), toy.loader(1 if ranks.rank() else 20))
        return module.validated

    assert ranks.run(case) == [4, 0]
    assert torch.load("on_exception.ckpt")["global_step"] == 6


def test_slurms_signal_to_requeue_saves_once_and_between_batches(monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")

    def case():
        place = str(ranks.rank())
        os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_NAME="job")
        os.environ.update(SLURM_PROCID=place, SLURM_LOCALID=place, SLURM_NODEID="0")
        module = Preempted({0: ("forward", 1), 1: ("backward", 2)}, signal.SIGUSR2)
        slurm = SLURMEnvironment(requeue_signal=signal.SIGUSR2)
        lightning_runs.trainer("ddp", [KeepStep()], environment=slurm).fit(module, toy.loader(4))
        return module.weights

    toy.assert_same(ranks.run(case), toy.reference(4), "net.")
    assert Path("requeued").read_text() == "requeue 7\n"
    assert [torch.load(file)["global_step"] for file in Path().glob("hpc_ckpt*")] == [2]
