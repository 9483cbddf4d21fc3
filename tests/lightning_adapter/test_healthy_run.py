"""A healthy run is the same with and without keepstep: its hooks, what they see, and its warnings."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, StochasticWeightAveraging
from lightning.pytorch.core import hooks
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn

from keepstep_lightning import KeepStep
from support import engines, lightning_runs, ranks, releases, toy, traces

MODULE_HOOKS = [
    name for kind in (hooks.ModelHooks, hooks.CheckpointHooks) for name in vars(kind) if name[0] != "_"
]
MODULE_HOOKS += ["on_before_batch_transfer", "on_after_batch_transfer", "setup", "teardown", "backward"]
MODULE_HOOKS += ["training_step", "validation_step", "optimizer_step", "optimizer_zero_grad"]
MODULE_HOOKS += ["configure_gradient_clipping", "lr_scheduler_step"]
MODULE_HOOKS.remove("configure_sharded_model")
CALLBACK_HOOKS = [name for name in vars(lightning.Callback) if name.startswith(("on_", "setup", "teardown"))]


class Job(lightning_runs.Module):
    def training_step(self, x):
        loss = toy.error(nn.functional.dropout(self(x)), x)
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss, "first": x[0]}

    def validation_step(self, x):
        self.log("val", toy.error(self(x), x), sync_dist=True)
        return x

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]


class SometimesNoLoss(Job):
    def training_step(self, x):
        output = super().training_step(x)
        return output if self.fault.now in (2, 4) else None


class NeverALoss(Job):
    def training_step(self, x):
        super().training_step(x)


class NoValidation(Job):
    validation_step = None


class Lazy(Job):
    def __init__(self):
        super().__init__()
        self.net.head = nn.Sequential(nn.LazyLinear(toy.WIDTH), nn.LazyBatchNorm1d())


class OwnBackward(Job):
    def backward(self, loss):
        parameters = list(self.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient


class SecondOrder(Job):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3)


def trace_of(kind, engine, callbacks, steps=5, **options):
    trace = []

    def recording(name, hook):
        def recorded(owner, *args, **kwargs):
            shown = [] if "checkpoint" in name else [arg for arg in args if not callable(arg)]
            metrics = traces.seen(trainer.callback_metrics) if "batch" in name or "back" in name else None
            trace.append(
                (
                    name,
                    traces.seen(shown),
                    metrics,
                    trainer.global_step,
                    traces.model_state(module, trainer.optimizers),
                )
            )
            return hook(owner, *args, **kwargs)

        recorded.__signature__ = inspect.signature(hook)
        return recorded

    def with_recording(base, names):
        found = {name: recording(name, hook) for name in names if (hook := getattr(base, name))}
        return type(base.__name__, (base,), found)()

    module = with_recording(kind, MODULE_HOOKS)
    traces.record_module_hooks(module.net, trace)
    options = {"max_epochs": 2, "num_sanity_val_steps": 1} | options
    trainer = lightning_runs.trainer(
        engine, [with_recording(lightning.Callback, CALLBACK_HOOKS), *callbacks], **options
    )
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer.fit(module, toy.loader(steps), toy.loader(2) if kind.validation_step else None)
    return [
        *trace,
        ("weights", traces.seen(module.weights)),
        ("warnings", {str(each.message) for each in said}),
    ]


def assert_unchanged(kind, engine, others=(), **options):
    """In fresh processes, because Lightning gives some warnings only once."""
    bare, guarded = (
        ranks.run(
            lambda ours=ours: trace_of(kind, engine, [*others, *ours], **options), 1 + (engine != "single")
        )
        for ours in ([], [KeepStep()])
    )
    for rank in range(len(bare)):
        traces.assert_same_trace(guarded[rank], bare[rank])


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("engine", engines.cases("single", "ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
@pytest.mark.in_ci(accumulate=[2], engine=["single", "ddp", "fsdp2", "zero2"])
def test_every_hook_sees_the_same_in_the_same_order(engine, accumulate):
    if accumulate > 1 and releases.control_engine(engine) != engine:
        pytest.skip("Without keepstep, this DeepSpeed drops gradients.")
    assert_unchanged(Job, engine, accumulate_grad_batches=accumulate)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SometimesNoLoss, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
        (NeverALoss, {"steps": 6}),
        (NoValidation, {}),
        (Lazy, {}),
        (OwnBackward, {}),
        (SecondOrder, {}),
        (Job, {"gradient_clip_val": 0.1, "val_check_interval": 2}),
    ],
)
def test_less_usual_jobs_on_one_process(kind, options):
    assert_unchanged(kind, "single", **options)


def test_weight_averaging_which_skips_backward_in_its_last_epoch():
    def weights(callbacks):
        module = lightning_runs.Module()
        module.net.head = nn.Sequential(module.net.head, nn.BatchNorm1d(toy.WIDTH))
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1)
        lightning_runs.fit(module, callbacks=[averaging, *callbacks], max_epochs=3)
        return module.state_dict()

    toy.assert_same([weights([KeepStep()])], weights([]), tolerance=0)


class CopiesTrainer(lightning_runs.Module):
    def training_step(self, x):
        self.copy_trainer()
        self.log("loss", loss := super().training_step(x), sync_dist=True)
        return loss

    def copy_trainer(self, *_):
        twin = copy.deepcopy(self.trainer)
        assert twin.strategy.training_step.__self__ is twin.strategy is not self.trainer.strategy
        assert b"keepstep." not in pickle.dumps(self.trainer.strategy.model).replace(b"keepstep._config", b"")

    on_fit_start = on_train_epoch_end = on_train_batch_end = copy_trainer


@pytest.mark.parametrize(("engine", "variable"), [("single", ""), ("single", "all"), ("ddp", "all")])
def test_a_running_trainer_can_be_copied(engine, variable, monkeypatch):
    monkeypatch.setenv("KEEPSTEP", variable)
    world = 1 + (engine == "ddp")
    weights = ranks.run(lambda: lightning_runs.fit(CopiesTrainer(), engine, steps=2), world)
    toy.assert_same(weights, toy.reference(2, world), prefix="net.")


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has none")


@needs_torchscript
def test_a_model_can_be_scripted_in_the_run_and_a_copy_of_it_afterwards():
    class Exporting(lightning_runs.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(toy.WIDTH, toy.WIDTH))
            self.exported = []

        def on_train_batch_end(self, *_):
            self.exported = [torch.jit.script(self.net), copy.deepcopy(self.net)]

    def case():
        lightning_runs.fit(module := Exporting(), "ddp", [KeepStep()], steps=2)
        (scripted, twin) = module.exported
        x = toy.batch(0)
        return torch.equal(scripted(x), torch.jit.script(twin)(x)), len(twin._forward_pre_hooks)

    assert ranks.run(case) == [(True, 0)] * 2


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.full((toy.WIDTH,), 0.5))

    def forward(self, x):
        return (x * self.scale).unsqueeze(0)  # one sequence of length one for each sample


@pytest.mark.parametrize("engine", engines.cases("ddp", "zero2"))
@needs_torchscript
@pytest.mark.in_ci(engine=["ddp"])
def test_a_model_with_a_scripted_part(engine):
    def weights(callbacks):
        module = lightning_runs.Module(toy.Fault("backward", 1) if callbacks else None)
        layer = nn.TransformerEncoderLayer(toy.WIDTH, 2, toy.WIDTH, dropout=0.0)
        encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        module.net.head = torch.jit.script(nn.Sequential(Scaled(), encoder, nn.Flatten(0, 1)))
        return lightning_runs.fit(module, engine, callbacks, steps=3, accumulate_grad_batches=2)

    guarded = ranks.run(lambda: weights([KeepStep(hang_report={"check_drift_every": 1})]))
    toy.assert_same(guarded, ranks.run(lambda: weights([]))[0])


class Averaging(lightning_runs.Module):
    def __init__(self, fault=None):
        super().__init__(fault)
        self.register_buffer("average", torch.zeros(toy.WIDTH))
        self.updates = 0

    def on_before_zero_grad(self, _):
        self.updates += 1
        self.average.lerp_(self.net.head.bias.detach(), 0.5)
        self.log("updates", float(self.updates), sync_dist=True)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_the_zero_grad_hook_takes_effect_once_for_a_batch_that_is_redone(place):
    def case(fault, callbacks):
        lightning_runs.fit(module := Averaging(fault), "ddp", callbacks)
        return module.weights | {"average": module.average, "updates": torch.tensor(module.updates)}

    redone = ranks.run(lambda: case(toy.Fault(place, step=1), [KeepStep()]))
    toy.assert_same(redone, ranks.run(lambda: case(None, []))[0])


class Limited(lightning_runs.Module):
    batch_size = 2
    lr = 0.05

    def train_dataloader(self):
        return toy.loader(40, self.batch_size)

    def test_dataloader(self):
        return self.train_dataloader()

    def training_step(self, x):
        if len(x) > 4 and ranks.rank() == ranks.world_size() - 1:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
        return super().training_step(x)

    def test_step(self, x):
        self.training_step(x)


@pytest.mark.parametrize("method", ["fit", "test"])
def test_the_batch_size_finder_still_finds_the_limit(method):
    trainer = lightning_runs.trainer(callbacks=[BatchSizeFinder(max_trials=5), KeepStep()])
    getattr(trainer, method)(module := Limited())
    assert module.batch_size == 4


def test_the_learning_rate_finder_recovers_from_one_ranks_out_of_memory():
    def losses(kind, callbacks):
        module = kind()
        module.lr = 0.05
        tuner = Tuner(lightning_runs.trainer("ddp", callbacks))
        return tuner.lr_find(module, toy.loader(12), num_training=12, min_lr=1e-3, max_lr=0.1).results["loss"]

    expected = ranks.run(lambda: losses(lightning_runs.Module, []))[0]
    assert (
        ranks.run(lambda: losses(Limited, [KeepStep(auto_microbatch={"weight": "samples"})]))
        == [pytest.approx(expected, abs=1e-5)] * 2
    )


def test_an_error_in_the_learning_rate_finder_is_named_on_every_rank():
    def case():
        module = Limited(toy.Fault("forward", step=2, error=ValueError, message="bad sample"))
        Tuner(lightning_runs.trainer("ddp", [KeepStep()])).lr_find(module, num_training=5)

    assert all(
        error.startswith("ValueError: rank 1 raised ValueError: bad sample") for error in ranks.errors(case)
    )


def test_a_lockstep_that_is_refused_leaves_nothing_behind():
    class Reading(lightning_runs.Module):
        def configure_optimizers(self):
            self.lengths = [self.trainer.estimated_stepping_batches]
            return super().configure_optimizers()

        def on_train_start(self):
            self.lengths.append(self.trainer.num_training_batches)
            assert not self.allow_zero_length_dataloader_with_multiple_devices
            raise SystemExit

    def case():
        trainer = lightning_runs.trainer(DDPStrategy(static_graph=True), [KeepStep()])
        with pytest.warns(UserWarning, match="Lockstep is off"), pytest.raises(SystemExit):
            trainer.fit(module := Reading(), toy.loader(4 - 2 * ranks.rank()))
        return module.lengths

    assert ranks.run(case) == [[4, 4], [2, 2]]


def test_a_hang_report_does_not_advise_a_lockstep_that_was_refused():
    def case():
        strategy = DDPStrategy(static_graph=True)
        lightning_runs.fit(lightning_runs.Module(), strategy, [KeepStep()], steps=4 - 2 * ranks.rank())

    assert all(e.startswith("HangError: Ranks disagree") and "Lockstep" not in e for e in ranks.errors(case))


def test_the_last_epoch_of_weight_averaging_has_no_batch_more_than_the_data():
    class Normalizing(lightning_runs.Module):
        def __init__(self):
            super().__init__()
            self.net.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH), self.net.head)
            self.validations = []

        def validation_step(self, x):
            self.validations.append(float(self(x).sum()))

    def run(*callbacks):
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1, device="cpu")
        module = Normalizing()
        trainer = lightning_runs.trainer("ddp", [averaging, *callbacks], max_epochs=3)
        trainer.fit(module, toy.loader(4), toy.loader(1))
        return module.state_dict(), module.validations, trainer.global_step

    for bare, guarded in ranks.run(lambda: (run(), run(KeepStep()))):
        torch.testing.assert_close(guarded, bare, atol=0, rtol=0)


def test_weight_averaging_ends_on_the_weights_of_one_process():
    def run(engine, loader, *callbacks):
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1, device="cpu")
        module = lightning_runs.Module()
        # With statistics in the model there is a last epoch to renew them. These steer nothing.
        module.net.norm = nn.BatchNorm1d(toy.WIDTH, affine=False)
        lightning_runs.trainer(engine, [averaging, *callbacks], max_epochs=3).fit(module, loader)
        return {name: each.detach() for name, each in module.named_parameters()}

    both_ranks = [torch.cat([toy.batch(step, rank) for rank in range(2)]) for step in range(4)]
    expected = run("single", torch.utils.data.DataLoader(both_ranks, batch_size=None))
    toy.assert_same(ranks.run(lambda: run("ddp", toy.loader(4), KeepStep())), expected)


@pytest.mark.parametrize("engine", engines.cases("fsdp2", "fsdp1", "zero3"))
@pytest.mark.in_ci(engine=["fsdp2"])
def test_tied_weights_after_a_sanity_check(engine):
    class Tied(lightning_runs.Module):
        def __init__(self):
            super().__init__()
            self.net.blocks.insert(0, nn.Linear(toy.WIDTH, toy.WIDTH))
            self.net.head.weight = self.net.blocks[0].weight

        def validation_step(self, x):
            self(x)

    def case():
        module = Tied()
        trainer = lightning_runs.trainer(engine, [KeepStep()], num_sanity_val_steps=2)
        trainer.fit(module, toy.loader(3), toy.loader(2))
        return module.weights

    toy.assert_same(ranks.run(case), toy.reference(3, model=Tied().net), "net.")


def test_a_deleted_trainers_model_is_freed():
    def case():
        module = lightning_runs.Module()
        lightning_runs.fit(module, "ddp", [KeepStep()])
        layer = weakref.ref(module.net.head)
        del module
        gc.collect()
        return layer() is None

    assert ranks.run(case) == [True, True]
