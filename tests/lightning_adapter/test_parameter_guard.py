import re

import pytest
import torch
from torch import nn

import keepstep
from keepstep_lightning import KeepStep, ParameterGuard
from support import engines, lightning_runs, ranks, toy
from support.lightning_runs import Module, fit

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3")


def growing(engine, callbacks, epochs=1, resume=None):
    toy.with_positions((module := Module()).net)
    trainer = lightning_runs.trainer(engine, callbacks, max_epochs=epochs)
    trainer.fit(
        module, torch.utils.data.DataLoader([toy.growing_batch(s) for s in range(3)], None), ckpt_path=resume
    )
    return trainer, module


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("callback", [ParameterGuard, KeepStep])
@pytest.mark.in_ci(callback=[ParameterGuard], engine=["fsdp1", "fsdp2", "zero3"])
def test_a_frozen_table_regrows_on_one_rank_and_is_saved_and_loaded(engine, callback):
    def case():
        lightning_runs.let_fsdp1_save_on_cpu()
        trainer, module = growing(engine, [callback()])
        trainer.save_checkpoint("saved")
        for callbacks in ([], [callback()]):
            _, resumed = growing(engine, callbacks, resume="saved")
            toy.assert_same([engines.full_weights(resumed.trainer.strategy.model)], module.weights)
        if engine == "zero3":  # only here does each rank save a file of its own
            assert len(resumed.net.blocks[1].up[0].table) == [0, 6][ranks.rank()]
        return module.weights

    expected = toy.reference(3, model=toy.with_positions(toy.Net()), data=toy.growing_batch)
    expected["blocks.1.up.0.table"] = toy.Positions().table
    toy.assert_same(ranks.run(case), expected, "net.")


@pytest.mark.current
def test_control_regrowing_crashes_zero3():
    error = ranks.outcomes(lambda: growing("zero3", []), grace=0)[1].error
    assert error.startswith("AttributeError") and "ds_" in error, error


class Changing(Module):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.net.head.spare = nn.Parameter(torch.ones(3))
        self.net.head.register_forward_pre_hook(self.on_call)

    def on_call(self, head, _):
        if self.fault.now == 2:
            self.change(head)


@pytest.mark.parametrize(
    "change",
    [
        lambda head: setattr(head, "new", nn.Parameter(torch.ones(1))),
        lambda head: setattr(head, "new", nn.Linear(1, 1)),
    ],
)
def test_adding_one_raises_too_but_not_on_one_device(change):
    assert all(
        "adds" in error and "net.head.new" in error
        for error in ranks.errors(lambda: fit(Changing(change), "fsdp2", [ParameterGuard()]))
    )
    fit(Changing(change), callbacks=[ParameterGuard()])


@pytest.mark.parametrize("engine", engines.cases("zero2", "zero3"))
@pytest.mark.parametrize("renames", [False, True])
@pytest.mark.in_ci(engine=["zero3"])
def test_a_removed_or_renamed_parameter_is_reported_and_leaves_nothing_stale(engine, renames):
    def change(head):
        if renames:
            head.other = head.spare
        del head.spare

    def case():
        module = Changing(change)
        trainer = lightning_runs.trainer(engine, [KeepStep()])
        spare = module.net.head.spare
        with pytest.warns(
            UserWarning, match="net.head.spare " + ("is now net.head.other" if renames else "was removed")
        ):
            trainer.fit(module, toy.loader(5))
        assert (spare.numel(), getattr(spare, "ds_active_sub_modules", set())) == (
            3 * (engine == "zero2"),
            set(),
        )
        assert trainer.strategy.model.param_names[spare].endswith("other") == renames
        trainer.save_checkpoint("saved")
        if not renames:
            lightning_runs.trainer(engine, [KeepStep()]).fit(Module(), toy.loader(5), ckpt_path="saved")
        return {name: value for name, value in module.weights.items() if "other" not in name}

    toy.assert_same(ranks.run(case), toy.reference(5), "net.")


@pytest.mark.current
def test_kept_parameters_are_whole_between_steps_and_train_the_same():
    class Peeking(Module):
        def on_train_batch_end(self, *_):
            assert (
                self.net.head.weight.shape == (toy.WIDTH, toy.WIDTH)
                and self.net.blocks[0].up.weight.numel() == 0
            )
            assert torch.equal(self.net.head.weight, engines.full_weights(self)["net.head.weight"])

    def case():
        guard = KeepStep(parameter_guard={"keep_unsharded": ["net.head", "*.2.up.bias"]})
        return fit(Peeking(), "zero3", [guard], accumulate_grad_batches=2), fit(
            Module(), "zero3", accumulate_grad_batches=2
        )

    for kept, stock in ranks.run(case):
        toy.assert_same([kept], stock, tolerance=0)


def test_a_name_that_matches_nothing():
    with pytest.raises(keepstep.ConfigurationError, match=r"Did you mean 'net\.head\.weight'"):
        fit(Module(), callbacks=[ParameterGuard(keep_unsharded="net.haed.weight")])


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2", "zero3"))
def test_inserting_a_trainable_layer_raises(engine):
    class Inserting(Module):
        def on_train_batch_start(self, batch, index):
            if index == 2:
                self.net.blocks.insert(0, toy.Net().blocks[0])

    for error in ranks.errors(lambda: fit(Inserting(), engine, [KeepStep()])):
        assert "ParameterError: ModuleList adds net.blocks.0" in error


class Thawing(Module):
    def __init__(self):
        super().__init__()
        self.net.head.requires_grad_(False)

    def on_train_batch_start(self, batch, index):
        self.net.head.requires_grad_(index >= 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def test_thawing_what_ddp_never_took_raises():
    for error in ranks.errors(lambda: fit(Thawing(), "ddp", [KeepStep()])):
        assert re.search(r"ParameterError: .* its own copy: net.head.weight", error)


@pytest.mark.current
def test_thawing_what_zero_never_took_warns():
    def case():
        with pytest.warns(UserWarning, match="do not train: net.head.weight"):
            fit(Thawing(), "zero2", [KeepStep()])

    ranks.run(case)


@pytest.mark.parametrize("engine", engines.cases("ddp", "zero2", "zero3"))
def test_what_is_frozen_only_when_training_starts_trains_once_it_thaws(engine):
    class Gradual(Module):
        def on_train_start(self):
            self.net.blocks[1].requires_grad_(False)

        def on_train_batch_start(self, batch, index):
            self.net.blocks[1].requires_grad_(index >= 2)

    results = ranks.run(lambda: fit(Gradual(), engine, [KeepStep()]))
    toy.assert_same(results, toy.freezing_reference(toy.Net(), lambda step: step >= 2, 4), "net.")
