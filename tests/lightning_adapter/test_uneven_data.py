from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from keepstep_lightning import KeepStep, Lockstep
from support import engines, lightning_runs, ranks, routes, toy

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3")
NO_LOSS = {(0, 1): "none", (1, 0): "leaf", (2, 0): "nan", (3, 1): "detached", (7, 0): "none"}
NO_LOSS |= {(step, rank): "none" for step in (4, 5) for rank in range(3)}


class Choosy(lightning_runs.Module):
    def training_step(self, x, index):
        how = NO_LOSS.get((index, ranks.rank()))
        if how == "leaf":
            return torch.tensor(0.0, requires_grad=True)
        loss = toy.error(self(x), x)
        if how is None:
            self.log("loss", loss, sync_dist=True)
        return {None: loss, "none": None, "nan": loss * torch.nan, "detached": loss.detach()}[how]

    def configure_optimizers(self):
        return routes.decaying_sgd(self.parameters())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("world", "accumulate"), [(2, 1), (3, 2)])
@pytest.mark.in_ci(engine=["zero3"], world=[3])
def test_ranks_with_no_loss(engine, world, accumulate):
    def case():
        module = Choosy(toy.Fault("backward", 7))
        guard = KeepStep(lockstep={"skip_non_finite": True})
        return lightning_runs.fit(module, engine, [guard], 8, accumulate_grad_batches=accumulate)

    steps = [[toy.batch(s, r) for r in range(world) if (s, r) not in NO_LOSS] for s in range(8)]
    divisor = accumulate**2 if "zero" in engine else accumulate  # Lightning and DeepSpeed both divide
    expected = toy.uneven_reference(steps, routes.decaying_sgd, accumulate, divisor)
    toy.assert_same(ranks.run(case, world), expected, "net.")


def test_a_forgotten_return_stops_the_run_early():
    class Forgetful(lightning_runs.Module):
        def training_step(self, x):
            super().training_step(x)

    for error in ranks.errors(lambda: lightning_runs.fit(Forgetful(), "ddp", [KeepStep()], steps=100)):
        assert (
            error.startswith("NoGradientError") and "No rank has had a loss in the first 10 batches" in error
        )


@pytest.mark.parametrize("engine", engines.cases("fsdp1", "fsdp2", "zero3"))
@pytest.mark.in_ci(engine=["fsdp1"])
def test_validation_after_a_rank_has_had_no_batch_since_a_retry(engine):
    class Validating(lightning_runs.Module):
        def validation_step(self, x):
            self(x)

    def case():
        module = Validating(toy.Fault("forward", step=2, ranks=(0,)))
        trainer = lightning_runs.trainer(engine, [KeepStep()], max_epochs=2)
        trainer.fit(module, toy.loader(3 - ranks.rank()), toy.loader(4))
        return module.weights

    epoch = [[toy.batch(step, rank) for rank in range(2) if step < 3 - rank] for step in range(3)]
    toy.assert_same(ranks.run(case), toy.uneven_reference(epoch * 2), "net.")


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Counting(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        self.seen = 0
        self.validations = 0
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, x):
        self.seen += 1
        self.log("first", x[0, 0], on_epoch=True, sync_dist=True)
        return super().training_step(x)

    def validation_step(self, x, index, dataloader_idx):
        self(x)
        self.log("x", x.mean(), sync_dist=True)
        if dataloader_idx == 1:
            self.mean(x)
            self.log("mean", self.mean)

    def on_validation_end(self):
        self.validations += 1

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 1.0)]


def loader(counts, iterable):
    batches = [toy.batch(step) for step in range(counts[ranks.rank()])]
    return DataLoader(Stream(batches) if iterable else batches, batch_size=None)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("counts", "iterable"), [((1, 4), True), ((0, 4, 3), False)])
@pytest.mark.in_ci(engine=["zero2"])
def test_ranks_with_different_numbers_of_batches(engine, counts, iterable):
    def fit(epochs, resume=None):
        lightning_runs.let_fsdp1_save_on_cpu()
        saver = ModelCheckpoint(".", "saved", enable_version_counter=False)
        options = {"max_epochs": epochs, "val_check_interval": 2, "enable_checkpointing": True}
        trainer = lightning_runs.trainer(engine, [Lockstep() if iterable else KeepStep(), saver], **options)
        module = Counting()
        validation = [loader(counts, iterable), loader(counts[::-1], iterable)]
        trainer.fit(module, loader(counts, iterable), validation, ckpt_path=resume)
        return trainer, module

    def case():
        trainer, module = fit(1)
        assert (module.seen, module.validations, trainer.global_step) == (counts[ranks.rank()], 2, 4)
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        resumed, later = fit(2, "saved.ckpt")
        assert resumed.global_step == 8
        return module.weights, metrics, later.weights

    steps = [
        [toy.batch(step, rank) for rank, count in enumerate(counts) if step < count] for step in range(4)
    ]
    second = [toy.batch(step, rank) for rank, count in enumerate(counts[::-1]) for step in range(count)]
    everything = torch.stack([batch for step in steps for batch in step])
    for weights, metrics, resumed in ranks.run(case, len(counts)):
        toy.assert_same([weights], toy.uneven_reference(steps), "net.")
        assert metrics["x/dataloader_idx_0"] == pytest.approx(float(everything.mean()), abs=1e-6)
        assert metrics["mean/dataloader_idx_1"] == pytest.approx(float(torch.stack(second).mean()), abs=1e-6)
        assert metrics["first_step"] == pytest.approx(float(steps[-1][0][0, 0]), abs=1e-6)
        toy.assert_same([resumed], toy.uneven_reference(steps * 2), "net.")


def test_control_a_short_rank_hangs_the_job():
    class Announcing(lightning_runs.Module):
        def on_train_epoch_end(self):
            Path(f"rank {ranks.rank()} is done").touch()

    def case():
        lightning_runs.trainer("ddp").fit(Announcing(), loader((2, 4), False))

    long = ranks.outcomes(case, grace=1.5, stalls_after=Path("rank 0 is done"))[1]
    assert Path("rank 0 is done").exists() and long.status == "hang", long


def test_what_was_done_reaches_the_logger_and_the_last_lines(caplog):
    def case():
        logger = CSVLogger(".", version=0)
        lightning_runs.fit(
            Choosy(toy.Fault("backward", 7, times=2)),
            "fsdp2",
            [KeepStep(lockstep={"skip_non_finite": True})],
            8,
            logger=logger,
        )
        return caplog.text

    assert "Attempts redone: 2. Blocks recomputed: " in ranks.run(case)[0]
    header = Path("lightning_logs/version_0/metrics.csv").read_text().splitlines()[0]
    assert all(
        f"keepstep/{name}" in header
        for name in ("retries", "recomputed_blocks", "stand_ins", "skipped_batches")
    )


class Remembering:
    """A stateful loader."""

    def __init__(self, count):
        self.count = count
        self.place = 0

    def __len__(self):
        return self.count

    def __iter__(self):
        while self.place < self.count:
            self.place += 1
            yield toy.batch(self.place) + self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def test_a_short_rank_0_holds_back_neither_batch_norm_nor_a_resume():
    class Normed(lightning_runs.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(toy.WIDTH)
            self.places = []

        def training_step(self, x):
            self.places.append(round(float(x.mean())))
            return super().training_step(self.norm(x))

        def on_train_batch_end(self, _, x, __):
            self.log("rows", float(len(x)), reduce_fx="sum", sync_dist=True, on_step=False, on_epoch=True)

    def case():
        saver = ModelCheckpoint(".", "saved", every_n_train_steps=4)
        trainer = lightning_runs.trainer("ddp", [KeepStep(), saver], enable_checkpointing=True)
        trainer.fit(first := Normed(), Remembering(2 + 4 * ranks.rank()))
        lightning_runs.trainer("ddp", [KeepStep()]).fit(
            second := Normed(), Remembering(2 + 4 * ranks.rank()), ckpt_path="saved.ckpt"
        )
        return int(first.norm.num_batches_tracked), int(trainer.callback_metrics["rows"]), second.places

    assert ranks.run(case) == [(6, 64, []), (6, 64, [5, 6])]
