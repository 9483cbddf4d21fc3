import lightning
import pytest
import torch
from torch import nn

from keepstep_lightning import KeepStep, LossCycleGuard
from support import engines, lightning_runs, ranks, toy

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3")
HOOKS = ["init", "setup", "configure_model", "on_fit_start", "on_train_start"]


class Cyclic(lightning_runs.Module):
    def __init__(self, when):
        super().__init__()
        self.when = when
        self.link("init", self)

    def link(self, now, target):
        if now == self.when:
            self.losses = nn.ModuleDict({"main": nn.Sequential(toy.HoldingLoss(target))})

    def setup(self, stage):
        self.link("setup", self)

    def configure_model(self):
        self.link("configure_model", self)
        super().configure_model()

    def on_fit_start(self):
        self.link("on_fit_start", self)

    def on_train_start(self):
        self.link("on_train_start", self.trainer.strategy.model)

    def training_step(self, x):
        return self.losses["main"](x)

    def on_train_end(self):
        super().on_train_end()
        self.trainer.save_checkpoint(f"{self.when}.ckpt")
        self.keys = list(self.state_dict())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=["fsdp1", "zero2"])
def test_a_cycle_made_in_any_hook_trains_and_saves_like_the_model_without_it(engine):
    def case():
        lightning_runs.let_fsdp1_save_on_cpu()
        modules = [Cyclic(when) for when in HOOKS]
        return [(lightning_runs.fit(module, engine, [LossCycleGuard()]), module.keys) for module in modules]

    expected = toy.reference(4)
    for results in ranks.run(case):
        toy.assert_same([weights for weights, _ in results], expected, "net.")
        assert [sorted(keys) for _, keys in results] == [sorted(f"net.{key}" for key in expected)] * len(
            HOOKS
        )


@pytest.mark.parametrize("when", HOOKS)
def test_control_each_cycle_ends_in_a_recursion_error(when):
    (error,) = ranks.errors(lambda: lightning_runs.fit(Cyclic(when)), world=1)
    assert error.startswith("RecursionError")


class Rebinding(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        self.loss = toy.HoldingLoss(self.net)

    def on_fit_start(self):
        self.loss.model = self.trainer.strategy.model

    def training_step(self, x):
        return self.loss(x)


@pytest.mark.parametrize("engine", ENGINES)
def test_rebinding_to_the_wrapper_keeps_the_keys_of_a_fresh_model(engine):
    def case():
        lightning_runs.let_fsdp1_save_on_cpu()
        module = Rebinding()
        weights = lightning_runs.fit(module, engine, [KeepStep()])
        assert list(module.state_dict()) == list(Rebinding().state_dict())
        return weights

    toy.assert_same(ranks.run(case), toy.reference(4), "net.")


class LossBelowAUnit(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        self.net.criterion = toy.HoldingLoss(self.net)

    def training_step(self, x):
        return self.net.criterion(x)


class LossBesideAUnit(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        self.criterion = toy.HoldingLoss(self.net)

    def training_step(self, x):
        return self.criterion(x)


@pytest.mark.parametrize("kind", [LossBelowAUnit, LossBesideAUnit])
def test_a_link_to_a_module_that_fsdp_wraps_goes_through_the_wrapper(kind):
    def case():
        strategy = lightning_runs.strategy("fsdp1", units=(toy.Net, toy.Block))
        return lightning_runs.fit(kind(), strategy, [LossCycleGuard()])

    toy.assert_same(ranks.run(case), toy.reference(4), "net.")


def test_a_loss_that_trains_outside_the_wrapper_is_named():
    class ExtraStep(Cyclic):
        def on_train_batch_end(self, output, x, index):
            self.losses["main"](x).backward()

    for error in ranks.errors(lambda: lightning_runs.fit(ExtraStep("init"), "ddp", [LossCycleGuard()])):
        assert error.startswith("BypassedWrapperError: HoldingLoss")


def test_manual_optimization_is_no_bypass():
    class Manual(Cyclic):
        def training_step(self, x):
            for half in x.chunk(2):
                self.manual_backward(self.losses["main"](half) / 2)
            self.optimizers().step()
            self.optimizers().zero_grad()

    def case():
        module = Manual("init")
        module.automatic_optimization = False
        return lightning_runs.fit(module, "ddp", [LossCycleGuard()])

    toy.assert_same(ranks.run(case), toy.reference(4), "net.")


def test_the_checkpoint_loads_into_a_model_without_the_cycle():
    module = Cyclic("setup")
    lightning_runs.fit(module, callbacks=[KeepStep()])
    assert module.losses["main"][0].model is module
    plain = lightning_runs.Module.load_from_checkpoint("setup.ckpt")
    assert torch.equal(plain.net.head.weight, module.net.head.weight)


def test_the_cycle_is_cut_before_an_earlier_callback_walks_the_model():
    class Walker(lightning.Callback):
        def setup(self, trainer, module, stage):
            module.state_dict()

    weights = lightning_runs.fit(Cyclic("init"), callbacks=[Walker(), KeepStep()])
    toy.assert_same([weights], toy.reference(4, world=1), "net.")
