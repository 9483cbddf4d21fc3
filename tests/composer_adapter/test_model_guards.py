"""TrainMode and LossCycleGuard under Composer, and its ways in."""

import pickle
from importlib.metadata import entry_points

import pytest
import torch
from composer import Callback
from torch import nn
from torchmetrics import MeanSquaredError

import keepstep
import keepstep_composer
from keepstep_composer import KeepStep, LossCycleGuard, TrainMode
from support import composer_runs, ranks, toy

ENGINES = ["ddp", "fsdp1", "fsdp2"]


class Distilling(composer_runs.Model):
    def __init__(self):
        super().__init__()
        self.net.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH).requires_grad_(False), self.net.head)
        self.net.eval()
        self.teacher = nn.Sequential(toy.Block(), nn.Dropout()).requires_grad_(False).eval()

    def loss(self, outputs, x):
        return (outputs - self.teacher(x)).square().mean() * self.net.blocks[0].training

    def get_metrics(self, is_train):
        return {"error": MeanSquaredError()}  # makes Composer call train() after every microbatch

    def update_metric(self, x, outputs, metric):
        metric.update(outputs, x)


class Forgetful(Callback):
    def batch_end(self, state, logger):
        if int(state.timestamp.batch) == 3:
            state.model.eval()


def distil(engine, *callbacks):
    model = Distilling()
    options = {"eval_dataloader": composer_runs.loader(1), "eval_interval": "2ba"}
    trainer = composer_runs.trainer(engine, callbacks, model, device_train_microbatch_size=4, **options)
    trainer.fit()
    return composer_runs.weights(trainer), model.teacher.training


def distilled():
    model = Distilling()
    model.net.train().head[0].eval()
    return toy.reference(8, model=model, loss=lambda model, x: model.loss(model(x), x))


@pytest.mark.parametrize("engine", ENGINES)
def test_teacher_and_frozen_batch_norm_stay_in_eval(engine):
    results = ranks.run(lambda: distil(engine, TrainMode(), Forgetful()))
    toy.assert_same([weights for weights, _ in results], distilled())
    assert not any(awake for _, awake in results)


def test_control_composer_wakes_the_teacher():
    weights, awake = ranks.run(lambda: distil("ddp"))[0]
    assert awake
    assert not torch.allclose(weights["net.head.1.weight"], distilled()["net.head.1.weight"], atol=1e-3)


def test_a_later_callback_may_freeze_a_block_at_fit_start():
    class Freeze(Callback):
        def fit_start(self, state, logger):
            state.model.net.blocks[0].requires_grad_(False).eval()

    def case():
        trainer = composer_runs.trainer("single", [TrainMode(), Freeze()], steps=2)
        trainer.fit()
        return [block.training for block in trainer.state.model.net.blocks]

    assert ranks.run(case, world=1) == [[False, True, True]]


def test_a_wrong_pattern_fails_in_the_constructor_and_leaves_nothing():
    def case():
        with pytest.raises(keepstep.ConfigurationError, match=r"Did you mean 'net\.head'"):
            composer_runs.trainer(callbacks=[KeepStep(train_mode={"keep_eval": "head"})])
        return len(nn.modules.module._global_module_registration_hooks)

    assert ranks.run(case) == [0, 0]


class Cyclic(composer_runs.Model):
    def link(self, holder):
        if holder == "root":
            self.criterion = toy.HoldingLoss(self)
        elif holder == "child":
            self.net.criterion = toy.HoldingLoss(self.net)
        else:
            self.criterion = toy.HoldingLoss(self.net)
        return self

    def loss(self, outputs, x):
        criterion = self.criterion if hasattr(self, "criterion") else self.net.criterion
        return (criterion(x) + toy.error(outputs, x)) / 2


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("holder", ["root", "child", "sibling"])
@pytest.mark.in_ci(engine=["fsdp1"])
def test_a_loss_that_holds_its_model_trains_to_the_reference(engine, holder):
    def case():
        model = keepstep.break_cycles(Cyclic().link(holder))
        trainer = composer_runs.trainer(engine, [LossCycleGuard()], model)
        trainer.fit()
        return composer_runs.weights(trainer)

    toy.assert_same(ranks.run(case), composer_runs.reference())


class Rebind(Callback):
    def fit_start(self, state, logger):
        state.model.module.criterion = toy.HoldingLoss(state.model)


def rebind(*callbacks):
    trainer = composer_runs.trainer("ddp", [*callbacks, Rebind()], Cyclic())
    trainer.fit()
    assert list(trainer.state.state_dict()["model"]) == list(composer_runs.Model().state_dict())
    return composer_runs.weights(trainer)


def test_a_cycle_through_the_wrapper():
    toy.assert_same(ranks.run(lambda: rebind(LossCycleGuard())), composer_runs.reference())


def test_control_a_cycle_through_the_wrapper_recurses():
    assert all(error.startswith("RecursionError") for error in ranks.errors(rebind))


def test_llm_foundry_can_build_every_callback_by_name_and_they_pickle():
    built = [point.load()() for point in entry_points(group="llmfoundry_callbacks")]
    assert sorted(type(callback).__name__ for callback in built) == keepstep_composer.__all__

    def case():
        trainer = composer_runs.trainer("single", built)
        trainer.fit()
        copies = pickle.loads(pickle.dumps(built))
        trainer.close()
        for callbacks in (copies, built):
            trainer = composer_runs.trainer("single", callbacks)
            trainer.fit()
        return composer_runs.weights(trainer)

    toy.assert_same(ranks.run(case, world=1), composer_runs.reference(world=1))
