"""Explicit callbacks, LightningCLI and discovery."""

import argparse
import importlib
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import keepstep
import keepstep_lightning
from keepstep_lightning import KeepStep, TrainMode
from support import lightning_runs, ranks, toy


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request, monkeypatch):
    monkeypatch.delenv("KEEPSTEP")
    return importlib.import_module(request.param)


def module_for(package, cycle=False):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(toy.Net(), nn.Dropout()).eval()
            self.loss = toy.HoldingLoss(self) if cycle else None

        def training_step(self, x):
            return toy.error(self.net(x), x)

        def configure_optimizers(self):
            return toy.sgd(self.parameters())

    return Module()


def fit(package, callbacks=None, cycle=False):
    module = module_for(package, cycle)
    trainer = package.Trainer(callbacks=callbacks, **lightning_runs.QUIET)
    trainer.fit(module, toy.loader(2))
    return module


def test_by_default_discovery_repairs_a_crash_and_only_warns_of_eval_mode(package, monkeypatch):
    with pytest.warns(UserWarning, match="Training in eval mode.*: net. Nothing was changed"):
        discovered = fit(package, cycle=True)
    monkeypatch.setenv("KEEPSTEP", "off")
    torch.testing.assert_close(discovered.state_dict(), fit(package).state_dict(), atol=0, rtol=0)
    with pytest.raises(RecursionError):
        fit(package, cycle=True)


@pytest.mark.parametrize(
    ("value", "wakes"),
    [
        ("all", True),
        ("ALL", True),
        ("1", True),
        (" True", True),
        ("on", True),
        ("trainmode", True),
        (" LossCycleGuard , TRAINMODE", True),
        ("LossCycleGuard", False),
    ],
)
def test_the_variable_sets_what_is_on(package, monkeypatch, value, wakes):
    monkeypatch.setenv("KEEPSTEP", value)
    assert fit(package).net.training == wakes


@pytest.mark.parametrize("value", ["0", "false", " No ", "OFF"])
def test_the_usual_words_for_off(package, monkeypatch, value, recwarn):
    monkeypatch.setenv("KEEPSTEP", value)
    callbacks = package.Trainer(**lightning_runs.QUIET).callbacks
    assert not callbacks and not [w for w in recwarn if "keepstep" in str(w.message)]


def test_under_fabric_the_callback_says_that_it_does_nothing():
    fabric = importlib.import_module("lightning").Fabric(accelerator="cpu", callbacks=[KeepStep()])
    with pytest.warns(UserWarning, match="KeepStep does nothing under Fabric.*Guarded"):
        fabric.setup(toy.Net())


def test_a_set_of_patterns_has_one_order_in_every_process():
    names = {"teacher", "vision", "norm", "head", "stem", "audio", "text"}
    assert TrainMode(keep_eval=names)._requests == TrainMode(keep_eval=sorted(names))._requests


def test_an_unknown_name_lists_the_valid_ones_and_never_breaks_the_trainer(package, monkeypatch, caplog):
    monkeypatch.setenv("KEEPSTEP", "TrainMod,TrainMode")
    with pytest.warns(
        UserWarning,
        match="'TrainMod'.*all, off.*TrainMode, LossCycleGuard, .*HangReport",
    ):
        assert fit(package).net.training
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "keepstep")
        package.Trainer(**lightning_runs.QUIET)
    assert "TrainMod" in caplog.text


def test_an_explicit_callback_wins_also_in_a_reused_list(package, monkeypatch):
    monkeypatch.setenv("KEEPSTEP", "all")
    callbacks = [TrainMode(keep_eval="net.1")]
    for _ in range(3):
        module = fit(package, callbacks)
        assert module.net.training
        assert not module.net[1].training
        assert sum("keepstep" in type(c).__module__ for c in module.trainer.callbacks) == 2


def test_a_single_callback_wins_over_the_bundle_and_the_bundle_over_discovery(package, monkeypatch):
    monkeypatch.setenv("KEEPSTEP", "all")
    assert not fit(package, KeepStep(train_mode=False)).net.training
    assert fit(package, [KeepStep(train_mode=False), TrainMode()]).net.training
    with pytest.raises(keepstep.ConfigurationError, match="TrainMode is set up twice"):
        fit(package, [TrainMode(), TrainMode(keep_eval="net")])


def test_wrong_options_fail_at_construction():
    with pytest.raises(keepstep.ConfigurationError, match="Did you mean 'keep_eval'"):
        KeepStep(train_mode={"keepeval": ["net"]})
    with pytest.raises(keepstep.ConfigurationError, match="train_mode= takes True, False or a dict"):
        KeepStep(train_mode="off")


def test_lightning_cli_builds_callbacks_from_yaml(package, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("fit.yaml").write_text("""
trainer:
  callbacks:
    - class_path: keepstep_lightning.KeepStep
      init_args: {train_mode: {keep_eval: [net.0]}, loss_cycle_guard: false}
    - class_path: keepstep_lightning.TrainMode
      init_args: {keep_eval: [net.1]}
""")
    cli = importlib.import_module(f"{package.__name__}.cli").LightningCLI(
        type(module_for(package)),
        args=["--config", "fit.yaml"],
        run=False,
        trainer_defaults=lightning_runs.QUIET,
        save_config_callback=None,
    )
    cli.trainer.fit(cli.model, toy.loader(2))
    assert [part.training for part in cli.model.net] == [True, False]


def test_a_removed_argument_is_refused_by_name():
    with pytest.raises(TypeError, match="convert_dir"):
        keepstep_lightning.ElasticResume(convert_dir="copies")
    with pytest.raises(keepstep.ConfigurationError, match=r"'convert_dir'\. It has been removed"):
        KeepStep(elastic_resume={"convert_dir": "copies"})


@pytest.mark.parametrize(
    ("callback", "arguments"),
    [("ElasticResume", "{convert_dir: copies}"), ("KeepStep", "{elastic_resume: {convert_dir: copies}}")],
)
def test_lightning_cli_refuses_a_removed_argument_by_name(package, monkeypatch, callback, arguments):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    entry = f"{{class_path: keepstep_lightning.{callback}, init_args: {arguments}}}"
    Path("fit.yaml").write_text(f"trainer: {{callbacks: [{entry}]}}")
    with pytest.raises((argparse.ArgumentError, ValueError), match="'convert_dir'"):
        importlib.import_module(f"{package.__name__}.cli").LightningCLI(
            type(module_for(package)),
            args=["--config", "fit.yaml"],
            run=False,
            parser_kwargs={"exit_on_error": False},
        )


def test_callbacks_pickle_even_in_the_middle_of_a_run(package):
    copies = []

    class Pickling(package.Callback):
        def on_train_end(self, trainer, module):
            copies.extend(pickle.loads(pickle.dumps(c)) for c in trainer.callbacks if c is not self)

    fit(package, [*(getattr(keepstep_lightning, name)() for name in keepstep_lightning.__all__), Pickling()])
    assert len(copies) == len(keepstep_lightning.__all__) + 1
    assert fit(package, copies).net.training


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_installed(fails):
    def installed(module, trainer):
        hooks = [len(m._forward_pre_hooks) + len(m._forward_hooks) for m in module.modules()]
        patches = [
            name
            for owner in (trainer.strategy, module)
            for name in ("training_step", "log")
            if name in vars(owner)
        ]
        return sum(hooks), patches, len(nn.modules.module._global_module_registration_hooks)

    def case():
        module = lightning_runs.Module(toy.Fault("forward", 1, ranks=(0, 1) * fails, error=KeyError))
        trainer = lightning_runs.trainer("ddp", [KeepStep()])
        try:
            trainer.fit(module, toy.loader(2))
        except KeyError:
            return "failed", installed(module, trainer)
        return "finished", installed(module, trainer)

    assert ranks.run(case) == [("failed" if fails else "finished", (0, [], 0))] * 2


SPAWN = """
import lightning, torch
from keepstep_lightning import KeepStep

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = torch.nn.Linear(2, 2).eval(), torch.nn.Module()
        self.loss.model = self

    def training_step(self, x):
        assert self.net.training
        return self.net(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    module = Module()
    before = module.net.bias.clone()
    trainer = lightning.Trainer(strategy="ddp_spawn", devices=2, callbacks=[KeepStep()], **{options})
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(4, 2)))
    assert not torch.equal(module.net.bias, before)
    print("the weights have changed")
"""


@pytest.mark.current
@pytest.mark.full_only
def test_ddp_spawn(monkeypatch, python):
    monkeypatch.delenv("KEEPSTEP")
    Path("spawn.py").write_text(SPAWN.format(options=lightning_runs.QUIET))
    assert "the weights have changed" in python(Path("spawn.py").resolve())
