import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import keepstep
from keepstep_lightning import TrainMode
from support import engines, lightning_runs, ranks, toy


class Distilling(lightning_runs.Module):
    """Starts in eval as a pretrained model does, and forgets to leave eval after each batch."""

    def __init__(self):
        super().__init__()
        self.net.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH).requires_grad_(False), self.net.head)
        self.net.drop = nn.Dropout(1.0)
        self.teacher = nn.Sequential(toy.Block(), nn.Dropout()).requires_grad_(False)
        self.eval()

    def training_step(self, x):
        return (self.net(x + self.net.drop(x)) - self.teacher(x)).square().mean()

    def validation_step(self, x):
        assert not self.net.training

    def on_train_batch_end(self, *_):
        self.train(self.global_step % 2 == 0)


def reference():
    module = Distilling()
    module.net.train().head[0].eval()
    return toy.reference(4, model=module, loss=Distilling.training_step)


def fit(engine, *callbacks):
    module = Distilling()
    trainer = lightning_runs.trainer(engine, callbacks, val_check_interval=2, num_sanity_val_steps=1)
    trainer.fit(module, toy.loader(4), toy.loader(1))
    return module.weights, module.net.head[0].running_mean


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
@pytest.mark.in_ci(engine=["fsdp2", "zero3"])
def test_the_student_trains_and_what_is_frozen_stays_in_eval(engine):
    results = ranks.run(lambda: fit(engine, TrainMode()))
    toy.assert_same([weights for weights, _ in results], reference())
    assert not results[0][1].any()


def test_control_the_weights_are_wrong_without_it():
    weights, running_mean = ranks.run(lambda: fit("ddp"))[0]
    assert not torch.allclose(weights["net.head.1.weight"], reference()["net.head.1.weight"], atol=1e-3)
    assert running_mean.any()


def test_flat_parameters_are_traced_back_to_their_modules():
    def case():
        module = lightning_runs.Module().eval()
        module.teacher = toy.Block().requires_grad_(False).eval()
        strategy = lightning_runs.strategy("fsdp1", use_orig_params=False)
        lightning_runs.fit(module, strategy, [TrainMode(keep_eval="net.blocks.2.up")])
        return {engines.plain_name(n + ".") for n, m in module.named_modules() if not m.training}

    assert ranks.run(case)[0] == {"teacher.", "teacher.up.", "teacher.down.", "net.blocks.2.up."}


def test_patterns_see_modules_from_configure_model_and_fail_before_training():
    class Late(lightning_runs.Module):
        def configure_model(self):
            self.probe = nn.Dropout()

    module = Late()
    lightning_runs.fit(module, callbacks=[TrainMode(keep_eval=["probe"])])
    assert not module.probe.training
    for error in ranks.errors(lambda: lightning_runs.fit(Late(), "ddp", [TrainMode(keep_eval=["prob"])])):
        assert "Did you mean 'probe'" in error


@pytest.mark.parametrize("value", [3, None, [nn.Dropout()], [""], {"a": 1}])
def test_wrong_patterns_fail_at_construction(value):
    with pytest.raises(keepstep.ConfigurationError, match="keep_eval= takes names or patterns"):
        TrainMode(keep_eval=value)


class Normalizing(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        self.net.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH), nn.Dropout(), self.net.head)
        self.modes = set()

    def training_step(self, x):
        self.modes.add((self.net.head[0].training, self.net.head[1].training))
        return super().training_step(x)


def sample(module):
    with torch.no_grad():
        module.eval()(toy.batch(0))


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_train_batch_start"])
@pytest.mark.parametrize("starts_in_eval", [False, True])
@pytest.mark.parametrize(
    ("prepare", "modes"),
    [
        (lambda module: module.net.head[0].eval(), (False, True)),
        (lambda module: module.eval(), (False, False)),
        (sample, (True, True)),
    ],
)
def test_a_mode_that_a_start_hook_sets_for_training_wins(hook, starts_in_eval, prepare, modes):
    def prepare_and_return_nothing(trainer, module, *_):
        prepare(module)

    module = Normalizing().train(not starts_in_eval)
    callbacks = [LambdaCallback(**{hook: prepare_and_return_nothing}), TrainMode()]
    lightning_runs.fit(module, callbacks=callbacks, max_epochs=2)
    assert module.modes == {modes}
