import time
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from keepstep_lightning import HangReport, KeepStep
from support import lightning_runs, ranks, toy
from support.lightning_runs import Module, fit


class Misbehaving(Module):
    def __init__(self, deed, rank=0):
        super().__init__()
        self.deed = deed
        self.culprit = rank
        self.mean = torchmetrics.MeanMetric()

    def on_train_batch_end(self, outputs, batch, index):
        self.mean.update(1.0)
        if index == 1 and ranks.rank() == self.culprit:
            self.deed(self)


DEEDS = {
    "save": (
        lambda module: module.trainer.save_checkpoint("saved"),
        "Trainer.save_checkpoint",
        "not under `is_global_zero`",
    ),
    "barrier": (lambda _: torch.distributed.barrier(), "> barrier", "same collective calls"),
    "log": (lambda module: module.log("lonely", 1.0, sync_dist=True), "'lonely'", "rank_zero_only=True"),
    "compute": (lambda module: module.mean.compute(), "test_hang_report.py:", "compute() is collective"),
}


@pytest.mark.parametrize(
    ("engine", "world", "deed"),
    [
        ("ddp", 3, "save"),
        ("fsdp1", 2, "barrier"),
        ("fsdp2", 2, "log"),
        pytest.param("zero2", 2, "compute", marks=pytest.mark.current),
        pytest.param("zero3", 2, "save", marks=pytest.mark.current),
    ],
)
@pytest.mark.in_ci(engine=["ddp", "zero2"])
def test_a_collective_on_one_rank_is_named_on_all_and_in_a_file(engine, world, deed):
    action, place, advice = DEEDS[deed]
    errors = ranks.errors(
        lambda: fit(Misbehaving(action), engine, [KeepStep() if world == 2 else HangReport()]), world
    )
    (report,) = Path("_keepstep").glob("keepstep-*.txt")
    assert set(errors) == {report.read_text().strip()}
    for part in (
        "HangError: Ranks disagree at step 2",
        "rank 0 ",
        "ranks 1-2" if world == 3 else "rank 1 ",
        place,
        advice,
    ):
        assert part in errors[0], errors[0]


def test_a_skipped_layer_is_named_with_its_module():
    def case():
        module = Module()
        module.net.blocks[2].extra = torch.nn.Linear(1, 1)
        module.forward = lambda x: (
            module.net(x) if ranks.rank() else x * module.net.head.bias.to_local().sum()
        )
        fit(module, "fsdp2", [HangReport()])

    for error in ranks.errors(case):
        assert "net, forward" in error and "Add Lockstep()" in error, error


@pytest.mark.parametrize(("on_step", "is_metric"), [(True, False), (False, False), (False, True)])
def test_different_synced_keys_are_named(on_step, is_metric):
    class Logging(Misbehaving):
        def training_step(self, x):
            value = self.mean if is_metric else 1.0
            self.log(
                ["loss", "accuracy"][ranks.rank()],
                value,
                sync_dist=True,
                on_step=on_step,
                on_epoch=not on_step,
            )
            return super().training_step(x)

    assert all(
        "'loss'" in error and "'accuracy'" in error
        for error in ranks.errors(lambda: fit(Logging(None, rank=-1), "ddp", [KeepStep()]))
    )


@pytest.mark.parametrize(
    "hook",
    ["on_fit_start", "on_train_batch_end", "on_train_epoch_end", "transfer_batch_to_device", "on_fit_end"],
)
def test_one_ranks_exception_reaches_all_despite_a_save_on_exception(hook):
    def case():
        def fail(*_):
            time.sleep(0.3)
            raise ValueError("bad shard")

        module = Module()
        if ranks.rank() == 1:
            setattr(module, hook, fail)
        fit(module, "ddp", [OnExceptionCheckpoint("."), HangReport()], enable_checkpointing=True)

    errors = ranks.errors(case, 3)
    assert all(error.startswith("ValueError") and "bad shard" in error for error in errors), errors


def test_the_death_of_rank_0_which_hosts_the_store_is_named():
    def case():
        fit(Misbehaving(lambda _: ranks.die()), "fsdp2", [KeepStep()])

    outcomes = ranks.outcomes(case, 3, grace=15)
    for outcome in outcomes[1:]:
        assert outcome.error.startswith("HangError: Rank 0 died"), outcome


def test_a_slow_rank_is_told_of_and_never_killed(caplog):
    def case():
        module = Misbehaving(lambda _: time.sleep(6))
        return fit(module, "ddp", [KeepStep(hang_report={"slow_after": 2})]), caplog.text

    results = ranks.run(case, 3)
    toy.assert_same([weights for weights, _ in results], toy.reference(4, 3), "net.")
    told = "".join(text for _, text in results)
    assert "for rank 0, at step 2" in told and "test_hang_report.py:" in told


def test_ranks_with_other_settings_or_no_keepstep_get_an_error_at_start_up():
    differing = ranks.errors(lambda: fit(Module(), "ddp", [HangReport(slow_after=1 + ranks.rank())]))
    assert all("slow_after=1" in error and "slow_after=2" in error for error in differing)
    outcomes = ranks.outcomes(lambda: fit(Module(), "ddp", [KeepStep()] * ranks.rank()), grace=0)
    assert "keepstep is missing, or its guards are off, on rank 0" in outcomes[1].error


def test_a_trainer_that_has_logged_can_run_again_with_or_without_keepstep():
    class Logging(lightning_runs.Module):
        def training_step(self, x):
            self.log("rank", float(ranks.rank()), sync_dist=True)
            return super().training_step(x)

        test_step = training_step

    def case():
        module = Logging()
        trainer = lightning_runs.trainer("ddp")
        found = []
        others = trainer.callbacks
        for epochs, guards in enumerate([[], [KeepStep()], [KeepStep()], []], 1):
            trainer.callbacks = [*others, *guards]
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, toy.loader(2))
            found += trainer.test(module, toy.loader(1), verbose=False)
        return found, trainer.global_step

    assert ranks.run(case) == [([{"rank": 0.5}] * 4, 8)] * 2
