"""Manual optimization: a healthy run is unchanged, and a batch is redone until an optimizer has stepped."""

import math
import time
from functools import partial

import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import keepstep
from keepstep._step.state.optimizer import earlier_gradients
from keepstep_lightning import AutoMicrobatch, KeepStep
from support import engines, gans, heads, lightning_runs, ranks, toy
from support.drivers.lightning_trainer import Logger
from support.gans import Gan

ON_ONE_DEVICE = [
    gans.toggling,
    gans.clearing_first,
    gans.zeroing_first,
    gans.with_bare_optimizers,
    gans.with_a_penalty,
    gans.with_closures,
    gans.with_lbfgs,
    gans.retaining,
    gans.accumulating,
    gans.by_a_logged_value,
    gans.with_idle_batches,
    gans.by_hand,
]
SHARDED = [gans.clearing_first, gans.zeroing_first, gans.with_closures, gans.accumulating]
JOBS = [
    *[("ddp", recipe) for recipe in [*ON_ONE_DEVICE, gans.accumulating_without_sync]],
    # FSDP1 cannot run a forward pass that is frozen and then one that is not, with or without keepstep.
    ("fsdp2", gans.toggling),
    *[(engine, recipe) for engine in ("fsdp1", "fsdp2") for recipe in SHARDED],
    *[(f"zero{stage}", each) for stage in "123" for each in (gans.with_one_optimizer, gans.in_two_passes)],
]
JOBS_IN_CI = [
    ("ddp", gans.clearing_first),
    ("ddp", gans.accumulating_without_sync),
    ("fsdp1", gans.clearing_first),
    ("fsdp2", gans.accumulating),
    ("zero2", gans.with_one_optimizer),
]


def name_of(value):
    if isinstance(value, tuple):
        return "-".join(map(name_of, value))
    return getattr(value, "__name__", str(value))


@pytest.fixture
def large_gradients(monkeypatch):
    """The toy's gradients are then treated as those of a real model, which are not copied in advance."""
    monkeypatch.setattr(earlier_gradients, "CHEAP_BYTES", 0)


def fault_in(place, **options):
    return toy.Fault(place, **{"step": 2, "ranks": (ranks.world_size() - 1,)} | options)


def assert_recovers(recipe, fault, engine="single", make=Gan, **options):
    expected = gans.fit(make(recipe), engine, **options)
    found = gans.fit(make(recipe, fault), engine, [KeepStep()], **options)
    gans.assert_equal(found, expected)
    assert fault.fired == (ranks.rank() in fault.ranks)


def compare_with_no_keepstep(recipe, engine="single"):
    """The last fault comes back for the retry and for recomputing, and so is met by offloading too."""
    expected = gans.fit(Gan(recipe), engine)
    healthy = gans.fit(Gan(recipe), engine, [KeepStep()])
    gans.assert_equal(healthy, expected)
    assert healthy["hooks"] == expected["hooks"]
    assert healthy["warnings"] <= expected["warnings"]
    for fault in (fault_in("forward"), fault_in("backward", ranks=(0,), times=3)):
        gans.assert_equal(gans.fit(Gan(recipe, fault), engine, [KeepStep()]), expected)
        assert fault.fired == (ranks.rank() in fault.ranks)


@pytest.mark.parametrize("recipe", ON_ONE_DEVICE, ids=name_of)
@pytest.mark.oldest(recipe=[gans.toggling, gans.with_closures, gans.by_a_logged_value])
def test_one_process_ends_as_without_keepstep(recipe, large_gradients):
    ranks.run(lambda: compare_with_no_keepstep(recipe), world=1)


@pytest.mark.current
@pytest.mark.parametrize("job", JOBS, ids=name_of)
@pytest.mark.in_ci(job=JOBS_IN_CI)
@pytest.mark.oldest(job=[("ddp", gans.clearing_first)])
def test_each_engine_ends_as_without_keepstep(job, large_gradients):
    engine, recipe = job
    ranks.run(lambda: compare_with_no_keepstep(recipe, engine))


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.in_ci(engine=["fsdp2"], step=[0])
def test_a_gan_ends_on_the_weights_of_one_unsharded_process(engine, step):
    def both_ranks_data():
        return DataLoader([torch.cat([toy.batch(each, 0), toy.batch(each, 1)]) for each in range(6)], None)

    def case():
        gan = Gan(gans.clearing_first, fault_in("backward", step=step, times=2), is_noisy=False)
        return gans.fit(gan, engine, [KeepStep()])["weights"]

    alone = partial(Gan, gans.clearing_first, is_noisy=False)
    (expected,) = ranks.run(lambda: gans.fit(alone(), data=both_ranks_data())["weights"], world=1)
    toy.assert_same(ranks.run(case), expected)


@pytest.mark.parametrize(
    ("recipe", "options", "fault"),
    [
        # The second backward begins with a broadcast of the buckets' new order, which rank 0 has to send.
        (gans.in_two_passes, {"find_unused_parameters": False}, {"step": 0, "skip": 2, "ranks": (0,)}),
        (gans.clearing_first, {"gradient_as_bucket_view": True}, {}),
        (gans.accumulating, {"gradient_as_bucket_view": True}, {}),
    ],
    ids=name_of,
)
@pytest.mark.in_ci(recipe=[gans.in_two_passes, gans.accumulating])
def test_ddps_options(recipe, options, fault, large_gradients):
    ranks.run(lambda: assert_recovers(recipe, fault_in("forward", **fault), "ddp", engine_options=options))


class Distilling(lightning_runs.Module):
    """A language model, and a critic of its logits that has an optimizer of its own."""

    def __init__(self, fault=None):
        super().__init__(fault)
        self.automatic_optimization = False
        self.critic = self.net
        self.net = heads.MODELS["llama"]()

    def configure_model(self):
        gans.shard_each_child(self, (LlamaDecoderLayer, toy.Block))

    def configure_optimizers(self):
        return toy.sgd(self.net.parameters()), toy.sgd(self.critic.parameters())

    def training_step(self, batch):
        for_model, for_critic = self.optimizers()
        output = self.net(**batch)
        features = output.logits[..., : toy.WIDTH]
        for_model.zero_grad()
        self.manual_backward(output.loss + 0.1 * self.critic(features).square().mean())
        for_model.step()
        for_critic.zero_grad()
        self.manual_backward((self.critic(features.detach()) - 1).square().mean())
        for_critic.step()


@pytest.mark.current
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"])
def test_a_transformers_model_with_all_remedies_against_one_process(engine):
    def data():
        batches = [{name: each[:, :24] for name, each in heads.batch(step, 0).items()} for step in range(3)]
        return DataLoader(batches, None)

    def fit(engine, module, *callbacks):
        logger = Logger()
        lightning_runs.trainer(gans.strategy(engine), callbacks, logger=logger).fit(module, data())
        return module.weights, logger

    def case():
        weights, logger = fit(engine, Distilling(fault_in("backward", step=1, times=3)), KeepStep())
        assert ranks.rank() or logger.latest["keepstep/offloading"] == 1
        assert ranks.rank() or logger.latest["keepstep/recomputed_blocks"] > 0
        return weights

    (expected,) = ranks.run(lambda: fit("single", Distilling())[0], world=1)
    toy.assert_same(ranks.run(case), expected, tolerance=1e-5)


# Mixed precision


def with_a_scaler():
    """The first steps overflow."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**19))


@pytest.mark.parametrize("step", [0, 4])
@pytest.mark.parametrize("place", ["backward", "hook"])
def test_a_scaler_is_put_back(step, place):
    class Unscaled(Gan):
        def on_before_optimizer_step(self, optimizer):
            self.fault.visit("hook")

    def case():
        plugins = [with_a_scaler(), with_a_scaler()]
        fault = fault_in(place, step=step, times=3)
        expected = gans.fit(Unscaled(gans.clearing_first), plugins=plugins[:1])
        found = gans.fit(Unscaled(gans.clearing_first, fault), callbacks=[KeepStep()], plugins=plugins[1:])
        gans.assert_equal(found, expected)
        assert fault.fired
        assert plugins[0].scaler.get_scale() == plugins[1].scaler.get_scale() < 2.0**19

    ranks.run(case, world=1)


# After the point of no return


@pytest.mark.parametrize("engine", engines.cases("single", "ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
@pytest.mark.in_ci(engine=["single", "ddp", "zero3"])
def test_after_an_optimizer_has_stepped_all_ranks_raise_at_once(engine):
    def twice(gan, x, index):
        gans.with_one_optimizer(gan, x, index)
        gans.with_one_optimizer(gan, x, index)

    twice.optimizers = 1

    def case():
        gan = Gan(twice, fault_in("forward", skip=2))
        began = time.monotonic()
        with pytest.raises(keepstep.OutOfMemoryError, match="optimizer has already stepped in this batch"):
            gans.fit(gan, engine, [KeepStep()])
        return gan.turns, gan.trainer.global_step, time.monotonic() - began

    for turns, steps, seconds in ranks.run(case, world=1 + (engine != "single")):
        assert (turns, steps) == (3, 5)
        assert seconds < 30


def test_no_rank_steps_while_a_peer_may_still_fail():
    """Rank 0 has all of its gradients, and needs nothing more from rank 1."""

    def slow_to_fail(gan, x, index):
        gan.manual_backward(gan.critics_loss(x, gan.fake(x)))
        if ranks.rank() == 1 and index == 2:
            time.sleep(0.3)
        gan.fault.visit("before the step")
        for optimizer in gan.optimizers(use_pl_optimizer=False):
            optimizer.step()
            optimizer.zero_grad()

    ranks.run(lambda: assert_recovers(slow_to_fail, fault_in("before the step"), "ddp"))


class Perturbing(torch.optim.SGD):
    """Like SAM, it changes its own state before it calls the closure."""

    def step(self, closure):
        self.state["calls"] = self.state.get("calls", 0) + 1
        return super().step(closure)


def with_an_unknown_optimizer(gan, x, index):
    gans.with_closures(gan, x, index)


with_an_unknown_optimizer.critics_optimizer = Perturbing


def with_a_third_optimizer(gan, x, index):
    if not index:
        gan.temperature = torch.ones((), requires_grad=True)
        gan.third = torch.optim.Adam([gan.temperature])
    gan.temperature.grad = torch.ones(())
    gan.third.step()
    gans.toggling(gan, x, index)


def with_its_own_scaler(gan, x, index):
    """The scaler skips the step, and lowers its scale."""
    optimizer = gan.optimizers(use_pl_optimizer=False)[1]
    gan.scaler.scale(gan.fake(x).sum() * math.inf).backward()
    gan.scaler.step(optimizer)
    gan.scaler.update()
    optimizer.zero_grad()
    gans.toggling(gan, x, index)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (with_an_unknown_optimizer, "has already stepped in this batch, or has begun to"),
        (with_a_third_optimizer, r"an optimizer \(Adam\) has already stepped"),
        (with_its_own_scaler, "a loss scaler has already been updated"),
    ],
    ids=["unknown", "third", "scaler"],
)
def test_any_update_rules_out_a_redo(recipe, cause):
    gan = Gan(recipe, fault_in("forward"))
    gan.scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(keepstep.OutOfMemoryError, match=cause):
        gans.fit(gan, callbacks=[KeepStep()])


def test_an_optimizer_that_the_step_makes_for_itself_does_not():
    def with_an_inner_loop(gan, x, index):
        x = x.clone().requires_grad_()
        (x.grad,) = torch.autograd.grad(gan.fake(x).square().sum() + x.square().sum(), x)
        torch.optim.SGD([x], lr=0.1).step()
        gans.toggling(gan, x.detach(), index)

    assert_recovers(with_an_inner_loop, fault_in("backward"))


def test_a_step_that_gives_another_loss_each_time_is_not_redone():
    def next_scale():
        """No retry puts a file back."""
        with open(f"calls of {ranks.rank()}", "a") as file:
            file.write(".")
            return file.tell() % 2

    def unrepeatable(gan, x, index):
        gans.clearing_first(gan, x * next_scale(), index)

    def case():
        gans.fit(Gan(unrepeatable, fault_in("backward")), "ddp", [KeepStep()])

    for error in ranks.errors(case):
        assert error.startswith("OutOfMemoryError")
        assert "when it runs again" in error


def test_the_last_error_says_why_nothing_was_cut():
    guard = AutoMicrobatch(weight="samples", allow_inexact_split=True)
    with pytest.raises(keepstep.OutOfMemoryError, match="are cut, because the step runs backward itself"):
        gans.fit(Gan(gans.toggling, fault_in("forward", times=99)), callbacks=[guard])


def test_a_remedy_is_not_eased_since_that_may_fail_too_late():
    logger = Logger()
    gan = Gan(gans.clearing_first, fault_in("forward", step=0, times=2))
    gans.fit(gan, callbacks=[KeepStep()], data=toy.loader(45), logger=logger)
    assert logger.latest["keepstep/recomputed_blocks"] >= 2 * toy.BLOCKS


def test_recomputing_sees_what_was_frozen_in_forward():
    def untoggling_early(gan, x, index):
        for_generator = gan.optimizers()[1]
        with for_generator.toggle_model():
            loss = gan.generators_loss(gan.fake(x))
        gan.manual_backward(loss)
        for_generator.step()
        for_generator.zero_grad()

    logger = Logger()
    assert_recovers(untoggling_early, fault_in("forward", times=2), logger=logger)
    assert logger.latest["keepstep/recomputed_blocks"] >= 2 * toy.BLOCKS


# Gradients of earlier batches


def decaying(gan, x, index):
    for parameter in gan.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(0.5)
    gan.manual_backward(gan.critics_loss(x, gan.fake(x)))
    gan.optimizers()[0].step()


def reading_before_clearing(gan, x, index):
    scale = sum(each.grad.norm() for each in gan.critic.parameters() if each.grad is not None)
    gans.clearing_first(gan, x + scale, index)


@pytest.mark.parametrize("recipe", [decaying, reading_before_clearing], ids=name_of)
def test_small_gradients_survive_whatever_the_step_does_to_them(recipe):
    assert_recovers(recipe, fault_in("backward"))


@pytest.mark.parametrize("recipe", [decaying, reading_before_clearing, gans.accumulating], ids=name_of)
def test_a_redo_that_needs_gradients_with_no_copy_is_refused(recipe, large_gradients, monkeypatch):
    monkeypatch.setattr(earlier_gradients, "COPIED_BYTES", 0)
    gan = Gan(recipe, fault_in("backward", skip=1))
    with pytest.raises(keepstep.OutOfMemoryError, match=r"gradients of earlier batches .* no copy"):
        gans.fit(gan, callbacks=[KeepStep()])
    assert {type(each.grad) for each in gan.parameters()} <= {torch.Tensor, type(None)}


def test_gradients_with_no_copy_survive_a_failure_that_has_not_touched_them(monkeypatch):
    monkeypatch.setattr(earlier_gradients, "COPIED_BYTES", 0)
    assert_recovers(gans.accumulating, fault_in("forward"))


@pytest.mark.parametrize("engine", engines.cases("fsdp2", "zero2"))
def test_gradients_that_an_engine_keeps_by_itself_rule_out_a_redo(engine):
    def holding_back(gan, x, index):
        if engine == "fsdp2":
            gan.critic.set_requires_gradient_sync(index % 3 == 2)
        gan.manual_backward(gan.critics_loss(x, gan.fake(x)))
        if index % 3 == 2:
            gan.optimizers().step()

    holding_back.optimizers = 1
    for error in ranks.errors(lambda: gans.fit(Gan(holding_back, fault_in("forward")), engine, [KeepStep()])):
        assert error.startswith("OutOfMemoryError")
        assert "it would lose gradients of earlier batches" in error


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["fsdp2"])
def test_weights_that_stayed_gathered_through_an_update_rule_out_a_redo(engine):
    """The generator's last forward before the update has had no backward."""
    gan = partial(Gan, gans.accumulating)
    for error in ranks.errors(lambda: gans.fit(gan(fault_in("forward", step=3)), engine, [KeepStep()])):
        assert error.startswith("OutOfMemoryError")
        assert "gathered before the last optimizer step" in error


def test_weights_that_stayed_gathered_through_a_toggle_rule_out_a_redo():
    def generator_first(gan, x, index):
        for_critic, for_generator = gan.optimizers()
        for optimizer in (for_generator, for_critic):
            gan.toggle_optimizer(optimizer)
            gan.manual_backward(gan.critics_loss(x, gan.fake(x)))
            optimizer.step()
            optimizer.zero_grad()
            gan.untoggle_optimizer(optimizer)

    for error in ranks.errors(
        lambda: gans.fit(Gan(generator_first, fault_in("forward")), "fsdp2", [KeepStep()])
    ):
        assert error.startswith("OutOfMemoryError")
        assert "or toggle" in error and "reshard_after_forward=True" in error


def test_fsdp1_around_the_whole_module_never_clears_its_gradients_so_a_redo_is_refused():
    def case():
        strategy = lightning_runs.strategy("fsdp1", (toy.Block, toy.Net))
        gans.fit(Gan(gans.with_one_optimizer, fault_in("forward")), strategy, [KeepStep()])

    for error in ranks.errors(case):
        assert error.startswith("OutOfMemoryError")
        assert "gradients of earlier batches, which FSDP1 keeps" in error


@pytest.mark.full_only
def test_a_compiled_module_is_redone():
    def compiled(*args):
        gan = Gan(*args, is_noisy=False)
        gan.generator.compile(backend="eager")
        gan.training_step = torch.compile(gan.training_step, backend="eager")
        return gan

    ranks.run(lambda: assert_recovers(gans.clearing_first, fault_in("backward"), make=compiled), world=1)


def test_weights_that_are_updated_by_hand_now_and_then_are_never_updated_twice():
    def every_other(gan, x, index):
        if index % 2:
            gans.by_hand(gan, x, index)
        gan.fault.visit("after the update")

    every_other.optimizers = 0
    assert_recovers(every_other, fault_in("after the update", step=3))
    with pytest.raises(keepstep.OutOfMemoryError, match=r"it has changed .* of which there is no copy"):
        gans.fit(Gan(every_other, fault_in("after the update", step=1)), callbacks=[KeepStep()])


# Lightning's own state


@pytest.mark.oldest
def test_metrics_and_the_profiler_count_a_redone_batch_once():
    class Counting(Gan):
        def __init__(self, *args):
            super().__init__(*args)
            self.seen = torchmetrics.SumMetric()

        def training_step(self, x, index):
            self.seen(x.sum())
            self.log("seen", self.seen, on_epoch=True)
            self.log("batches", 1.0, on_epoch=True, reduce_fx="sum")
            super().training_step(x, index)

    assert_recovers(gans.with_closures, fault_in("backward"), make=Counting, profiler="simple")
