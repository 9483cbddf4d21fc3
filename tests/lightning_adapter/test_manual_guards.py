"""The guards that need no redo, under manual optimization."""

import math
import signal
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader

import keepstep
from keepstep_lightning import HealthCheck, KeepStep, Lockstep
from support import engines, gans, lightning_runs, ranks, toy
from support.gans import Gan


def fit(recipe, engine="ddp", **options):
    return gans.fit(Gan(recipe), engine, [KeepStep()], **options)


def test_a_rank_that_leaves_out_a_backward_is_named_and_does_not_hang():
    def skipping(gan, x, index):
        if not (index == 2 and ranks.rank() == 1):
            gans.clearing_first(gan, x, index)

    for error in ranks.errors(lambda: fit(skipping)):
        assert error.startswith("HangError")
        assert "clearing_first" in error


@pytest.mark.parametrize("skip", [0, 2], ids=["before the first step", "after it"])
def test_one_ranks_exception_reaches_all(skip):
    fault = toy.Fault("forward", 2, skip=skip, error=KeyError, message="label")
    for error in ranks.errors(lambda: gans.fit(Gan(gans.toggling, fault), "ddp", [KeepStep()])):
        assert "rank 1 raised KeyError: 'label'" in error


@pytest.mark.parametrize("network", ["critic", "generator"])
@pytest.mark.parametrize("engine", ["single", "ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"])
def test_a_nan_reaches_neither_optimizer(engine, network):
    class Spoilt(Gan):
        def spoil(self, loss, of):
            if of == network and self.turns == 3 and ranks.rank() == ranks.world_size() - 1:
                return loss * math.nan
            return loss

        def critics_loss(self, x, fake):
            return self.spoil(super().critics_loss(x, fake), "critic")

        def generators_loss(self, fake):
            return self.spoil(super().generators_loss(fake), "generator")

    def case():
        gan = Spoilt(gans.clearing_first)
        with pytest.raises(keepstep.NonFiniteError, match="has not reached the weights") as raised:
            gans.fit(gan, engine, [HealthCheck()])
        assert f"it is in {network}." in str(raised.value)
        # No batch was run again, so no optimizer has stepped twice on one.
        assert gan.trainer.global_step == 2 * gan.turns
        assert all(each.isfinite().all() for each in engines.full_weights(gan.trainer.model).values())

    ranks.run(case, world=1 + (engine != "single"))


def test_shared_samples_and_a_second_optimizers_rate_are_noticed():
    def drifting(gan, x, index):
        if index == 9:
            gan.optimizers()[1].param_groups[0]["lr"] = 0.01 * (1 + ranks.rank())
        gans.toggling(gan, x, index)

    def same_data(steps):
        return DataLoader([toy.batch(step, 0) for step in range(steps)], None)

    def case():
        shown = fit(gans.toggling, data=same_data(9))["warnings"]
        with pytest.raises(keepstep.DriftError, match="lr"):
            fit(drifting, data=toy.loader(14))
        return shown

    assert any("train on the same samples" in text for text in ranks.run(case)[0])


def test_networks_that_were_left_in_eval_train_and_a_teacher_does_not():
    def case():
        expected = gans.fit(Gan(gans.toggling))
        gan = Gan(gans.toggling)
        gan.teacher = nn.Dropout()
        gans.assert_equal(
            gans.fit(gan.eval(), callbacks=[KeepStep(train_mode={"keep_eval": ["teacher"]})]), expected
        )
        assert not gan.teacher.training

    ranks.run(case, world=1)


def test_a_replaced_parameter_stops_the_job():
    def replacing(gan, x, index):
        if index == 2:
            gan.generator.blocks[0].up.bias = nn.Parameter(torch.zeros(toy.WIDTH))
        gans.toggling(gan, x, index)

    for error in ranks.errors(lambda: fit(replacing)):
        assert error.startswith("ParameterError")
        assert "generator.blocks.0.up.bias" in error


def test_a_loss_that_holds_the_module_trains_as_one_that_does_not():
    def case():
        gan = Gan(gans.toggling, toy.Fault("backward", 2))
        gan.loss = toy.HoldingLoss(gan)
        gans.assert_equal(gans.fit(gan, "ddp", [KeepStep()]), gans.fit(Gan(gans.toggling), "ddp"))

    ranks.run(case)


def test_a_resume_in_the_middle_of_an_epoch_is_exact():
    def shuffled():
        rows = torch.cat([toy.batch(step) for step in range(gans.STEPS)])
        return DataLoader(rows, toy.BATCH, shuffle=True)

    def case():
        saving = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
        options = {"max_epochs": 2, "enable_checkpointing": True}
        expected = gans.fit(Gan(gans.toggling), "ddp", [KeepStep(), saving], shuffled(), **options)
        found = fit(gans.toggling, data=shuffled(), ckpt_path="step=8.ckpt", max_epochs=2)
        gans.assert_equal(found, expected, ["weights"])

    ranks.run(case)


@pytest.mark.current
@pytest.mark.full_only
def test_deepspeeds_checkpoint_resumes_on_fewer_ranks():
    def run(epochs, **options):
        share = toy.BATCH // ranks.world_size()
        data = DataLoader([toy.batch(step, 0).split(share)[ranks.rank()] for step in range(2)], None)
        gan = Gan(gans.with_one_optimizer, is_noisy=False)
        weights = gans.fit(gan, "zero2", [KeepStep()], data, max_epochs=epochs, **options)["weights"]
        gan.trainer.save_checkpoint(f"after {epochs}")
        return weights

    ranks.run(lambda: run(1))
    expected = ranks.run(lambda: run(2))[0]
    toy.assert_same(ranks.run(lambda: run(2, ckpt_path="after 1"), world=1), expected)


@pytest.mark.parametrize(
    ("recipe", "batches"), [(gans.toggling, 2), (gans.accumulating, 3), (gans.by_hand, 2)]
)
def test_a_signal_stops_all_ranks_together_once_no_gradient_waits(recipe, batches):
    def preempt(trainer, module, batch, index):
        if index == 1 and ranks.rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    def case():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        gan = Gan(recipe)
        callbacks = [KeepStep(), OnExceptionCheckpoint("."), LambdaCallback(on_train_batch_start=preempt)]
        with pytest.raises(SIGTERMException):
            gans.fit(gan, "ddp", callbacks, enable_checkpointing=True)
        return gan.turns

    assert ranks.run(case) == [batches, batches]
    assert Path("on_exception.ckpt").exists()


# Lockstep


def uneven(lengths):
    return DataLoader([toy.batch(step) for step in range(lengths[ranks.rank()])], None)


def joined(lengths):
    """One process gets the batches of all ranks that have one."""
    steps = range(max(lengths))
    parts = [
        [toy.batch(step, rank) for rank, length in enumerate(lengths) if step < length] for step in steps
    ]
    return DataLoader([torch.cat(each) for each in parts], None)


def handing_on(gan, x, index):
    """The second backward goes on from the first one's gradient, which must not be weighted twice."""
    fake = gan.fake(x)
    cut = fake.detach().requires_grad_()
    gan.manual_backward(gan.critics_loss(x, cut))
    gan.manual_backward(fake, gradient=cut.grad)
    for optimizer in gan.optimizers():
        optimizer.step()
        optimizer.zero_grad()


UNEVEN = [
    ("ddp", gans.with_a_penalty, (2, 4)),
    ("ddp", handing_on, (3, 0)),
    ("fsdp1", gans.clearing_first, (4, 2)),
    ("fsdp2", gans.clearing_first, (2, 4)),
    ("zero1", gans.with_one_optimizer, (4, 2)),
    ("zero2", gans.with_one_optimizer, (4, 2)),
    ("zero3", gans.with_one_optimizer, (2, 4)),
]


@pytest.mark.current
@pytest.mark.parametrize(("engine", "recipe", "lengths"), UNEVEN)
@pytest.mark.in_ci(engine=["ddp", "fsdp2"])
def test_uneven_data_gives_the_weights_of_one_process_also_after_a_failure(engine, recipe, lengths):
    def case():
        fault = toy.Fault("backward", 2, ranks=(lengths.index(min(lengths)),))
        gan = Gan(recipe, fault, is_noisy=False)
        return gans.fit(gan, engine, [KeepStep()], uneven(lengths))["weights"]

    (expected,) = ranks.run(lambda: gans.fit(Gan(recipe, is_noisy=False), data=joined(lengths)), world=1)
    toy.assert_same(ranks.run(case), expected["weights"], tolerance=1e-5)


def test_an_example_counts_in_no_metric_and_no_running_statistics():
    def counting(gan, x, index):
        gan.rows.update(len(x))
        gan.log("index", float(index), on_step=False, on_epoch=True, sync_dist=True)
        gans.toggling(gan, x, index)

    def case():
        gan = Gan(counting)
        gan.rows = torchmetrics.SumMetric()
        logged = gans.fit(gan, "ddp", [KeepStep()], uneven((4, 2)))["ends"][-1]
        return int(gan.rows.compute()), int(gan.generator.head[0].num_batches_tracked), logged["index"]

    mean = pytest.approx((0 + 1 + 2 + 3 + 0 + 1) / 6)
    assert ranks.run(case) == [(6 * toy.BATCH, 8, mean), (6 * toy.BATCH, 4, mean)]


def test_a_batch_that_no_rank_has_is_skipped():
    def case():
        batches = [toy.batch(0), None, toy.batch(2)]
        data = DataLoader(batches, None, collate_fn=lambda batch: batch)
        expected = gans.fit(Gan(gans.clearing_first), "ddp", data=DataLoader(batches[::2], None))
        gans.assert_equal(fit(gans.clearing_first, data=data), expected, ["weights"])

    ranks.run(case)


def test_a_collective_that_would_count_the_example_is_refused():
    def gathering(gan, x, index):
        gans.toggling(gan, gan.all_gather(x).flatten(0, 1), index)

    for error in ranks.errors(lambda: fit(gathering, data=uneven((3, 2)))):
        assert error.startswith("BatchError")
        assert "test_manual_guards.py" in error
        assert "would count its example" in error


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["fsdp2"])
def test_ranks_may_still_differ_in_validation(engine):
    class Validated(Gan):
        def validation_step(self, x):
            self.log("score", self.critic(x).mean(), sync_dist=True)

    def case():
        gan = Validated(gans.clearing_first, is_noisy=False)
        options = {"val_check_interval": 2, "num_sanity_val_steps": 1}
        gan.val_dataloader = lambda: uneven((1, 3))
        found = gans.fit(gan, engine, [KeepStep()], **options)
        return found["weights"]

    expected = ranks.run(lambda: gans.fit(Gan(gans.clearing_first, is_noisy=False), engine)["weights"])[0]
    toy.assert_same(ranks.run(case), expected, tolerance=0)


def test_leaving_out_a_batch_for_its_nan_is_refused():
    trainer = lightning_runs.trainer(callbacks=[Lockstep(skip_non_finite=True)])
    with pytest.raises(keepstep.UnsupportedError, match="cannot leave out a batch under manual optimization"):
        trainer.fit(Gan(gans.toggling), toy.loader(1))
