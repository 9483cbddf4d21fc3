import random
import types

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

import keepstep
from keepstep_lightning import AutoMicrobatch, KeepStep
from support import engines, lightning_runs, ranks, releases, toy
from support.lightning_runs import Module, fit

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=["zero2"])
def test_a_failure_anywhere_in_an_accumulation_window_changes_nothing(engine):
    def case():
        options = {"steps": 6, "accumulate_grad_batches": 3}
        faults = [toy.Fault("forward", 0), toy.Fault("backward", 4), toy.Fault("backward", 5, 0, ranks=(0,))]
        guarded = [fit(Module(fault), engine, [KeepStep()], **options) for fault in faults]
        assert [fault.fired for fault in faults] == [ranks.rank() in fault.ranks for fault in faults]
        return guarded, fit(Module(), releases.control_engine(engine), **options)

    divisor = 3 if "zero" in engine else 1  # Lightning and DeepSpeed both divide by the window's length
    for guarded, stock in ranks.run(case):
        toy.assert_same(guarded, stock)
        expected = toy.reference(6, loss=lambda model, x: toy.error(model(x), x) / divisor, accumulate=3)
        toy.assert_same(guarded, expected, "net.")


class Checkpointed(Module):
    def forward(self, x):
        for index, block in enumerate(self.net.blocks):
            x = checkpoint(block, x.requires_grad_(), use_reentrant=bool(index % 2))
        return self.net.head(x)

    def training_step(self, x):
        return toy.error(self(x.clone()), x)


class Compiled(Module):
    def setup(self, stage):
        self.net.head.compile(backend="aot_eager")


@pytest.mark.parametrize(
    ("kind", "engine", "options", "tolerance"),
    [
        (Module, "ddp", lambda: {"gradient_clip_val": 0.1}, 1e-6),
        (Module, "ddp", lambda: {"precision": "bf16-mixed"}, 3e-3),
        (
            Module,
            "ddp",
            lambda: {"plugins": [MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", 64))]},
            1e-3,
        ),
        (Checkpointed, "fsdp1", dict, 1e-6),
        pytest.param(Checkpointed, "zero3", dict, 1e-6, marks=pytest.mark.current),
        (Compiled, "ddp", dict, 1e-6),
    ],
)
def test_trainer_options(kind, engine, options, tolerance):
    results = ranks.run(lambda: fit(kind(toy.Fault("backward", 1)), engine, [AutoMicrobatch()], **options()))
    expected = toy.reference(4, clip=options().get("gradient_clip_val"))
    toy.assert_same(results, expected, "net.", tolerance)


class Logging(Module):
    def __init__(self, fault=None):
        super().__init__(fault)
        self.f1, self.val_f1 = (torchmetrics.F1Score("binary") for _ in range(2))
        self.rows = 0
        self.history = []
        self.predictions = []

    def step(self, x, f1, name):
        self.rows += len(x)
        self.predictions.append(x[:, 0].clone())
        f1(x[:, 0] > 0, x[:, 1] > 0)
        self.log(f"{name}_f1", f1, on_step=True, on_epoch=True)
        self.log(f"{name}_max", x.max(), reduce_fx="max")
        self.log(f"{name}_rows", float(len(x)), reduce_fx="sum", batch_size=len(x))
        output = self(x)
        self.log(f"{name}_loss", toy.error(output, x), on_step=True, on_epoch=True, sync_dist=True)
        return {"loss": toy.error(output, x), "output": output}

    def training_step(self, x):
        return self.step(x, self.f1, "train")

    def validation_step(self, x, index):
        self.fault.now = index
        return self.step(x, self.val_f1, "val")

    test_step = validation_step

    def on_train_batch_end(self, outputs, *_):
        self.history.append((outputs, dict(self.trainer.callback_metrics)))

    on_validation_batch_end = on_test_batch_end = on_train_batch_end


@pytest.mark.parametrize("engine", engines.cases("single", "ddp", "fsdp1", "fsdp2", "zero3"))
@pytest.mark.in_ci(engine=["single", "fsdp2"])
def test_logs_outputs_and_metrics_are_those_of_a_run_that_never_failed(engine):
    def story(fault, callbacks):
        module = Logging(fault)
        trainer = lightning_runs.trainer(engine, callbacks, accumulate_grad_batches=2, val_check_interval=3)
        trainer.fit(module, toy.loader(4), toy.loader(2, size=5))
        assert fault.fired == (fault.place != "nowhere" and ranks.rank() == 0)
        facts = module.history, module.rows, torch.cat(module.predictions), module.weights
        return facts, trainer.global_step, dict(trainer.callback_metrics)

    def case():
        expected = story(toy.Fault(), [])
        for place, times in [("backward", 1), ("backward", toy.UNTIL_SPLIT), ("eval", 1), ("eval", 2)]:
            found = story(toy.Fault(place, 1, ranks=(0,), times=times), [AutoMicrobatch(weight="samples")])
            torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6)

    ranks.run(case, 1 if engine == "single" else 2)


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2", "zero3"))
@pytest.mark.in_ci(engine=["fsdp2", "zero3"])
def test_test_recovers_with_no_fit_before_it(engine):
    def case():
        fault = toy.Fault("eval", 1, times=2)
        found = lightning_runs.trainer(engine, [KeepStep()]).test(
            Logging(fault), toy.loader(2), verbose=False
        )
        torch.testing.assert_close(
            found, lightning_runs.trainer(engine).test(Logging(), toy.loader(2), verbose=False)
        )
        return fault.fired

    assert ranks.run(case) == [False, True]


def test_ddp_ranks_may_still_validate_different_numbers_of_batches():
    class Uneven(Module):
        def validation_step(self, x, index):
            self.fault.now = index
            self(x)

    def case():
        module = Uneven(toy.Fault("eval", 2, times=2))
        lightning_runs.trainer("ddp", [AutoMicrobatch()]).fit(
            module, toy.loader(1), toy.loader(1 + 2 * ranks.rank())
        )
        return module.fault.fired

    assert ranks.run(case) == [False, True]


def test_an_abandoned_attempt_leaves_no_trace_in_random_numbers_or_batch_norm():
    class Noisy(Module):
        def __init__(self, fault):
            super().__init__(fault)
            self.norm = nn.BatchNorm1d(toy.WIDTH)
            random.seed(0)

        def forward(self, x):
            return self.net(nn.functional.dropout(self.norm(x)) * random.random())

    def state(fault):
        fit(module := Noisy(fault), callbacks=[AutoMicrobatch()], accumulate_grad_batches=2)
        return module.state_dict()

    for where in [("forward", 0), ("backward", 1)]:
        torch.testing.assert_close(state(toy.Fault(*where, ranks=(0,))), state(toy.Fault()), atol=0, rtol=0)


def declared():
    return KeepStep(auto_microbatch={"weight": "samples"})


class Limited(Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit
        self.seen = types.SimpleNamespace(sizes=[])  # A retry would put back a list of the module's own.

    def training_step(self, x):
        self.seen.sizes += [len(x)] * torch.is_grad_enabled()
        if len(x) > self.limit and ranks.rank() == ranks.world_size() - 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().training_step(x)


@pytest.mark.parametrize("engine", engines.cases("fsdp2", "zero2"))
@pytest.mark.in_ci(engine=["zero2"])
def test_a_resume_does_not_search_again(engine):
    def case():
        first = lightning_runs.trainer(engine, [declared()])
        first.fit(Limited(2), toy.loader(1))
        first.save_checkpoint("saved")
        lightning_runs.trainer(engine, max_epochs=2).fit(Limited(8), toy.loader(1), ckpt_path="saved")
        module = Limited(2)
        lightning_runs.trainer(engine, [declared()], max_epochs=2).fit(
            module, toy.loader(1), ckpt_path="saved"
        )
        return module.seen.sizes

    assert ranks.run(case) == [[2] * 4] * 2


@pytest.mark.parametrize(
    ("change", "is_damaged"),
    [
        (lambda saved: saved.pop("keepstep"), False),
        (lambda saved: saved["keepstep"]["microbatch"].update(world_size=64), False),
        (lambda saved: saved["keepstep"]["microbatch"].update(device_memory_gib=1), False),
        (lambda saved: saved.update(keepstep="text"), True),
        (lambda saved: saved["keepstep"].update(version=99), True),
        (lambda saved: saved["keepstep"].update(version=torch.ones(2)), True),
        (lambda saved: saved["keepstep"]["microbatch"].update(train=-1), True),
        (
            lambda saved: saved["keepstep"].update(microbatch=[4], tables={3: torch.ones(1)}, loaders=["a"]),
            True,
        ),
    ],
)
def test_an_entry_that_does_not_apply_costs_only_a_search(change, is_damaged, recwarn):
    first = lightning_runs.trainer(callbacks=[declared()])
    first.fit(Limited(4), toy.loader(1))
    first.save_checkpoint("saved")
    change(saved := torch.load("saved", weights_only=True))
    torch.save(saved, "saved")
    module = Limited(4)
    lightning_runs.trainer(callbacks=[declared()], max_epochs=2).fit(module, toy.loader(1), ckpt_path="saved")
    assert module.seen.sizes == [8] * 4 + [4, 4]
    assert sum("entry is damaged" in str(warning.message) for warning in recwarn) == is_damaged


def test_a_static_graph_is_refused():
    errors = ranks.errors(
        lambda: fit(Module(), lightning_runs.strategy("ddp", static_graph=True), [AutoMicrobatch()])
    )
    assert all("UnsupportedError" in error and "static_graph" in error for error in errors)


def test_a_replayed_batch_sees_the_settings_that_it_first_ran_with():
    class Annealed(Module):
        def on_train_batch_start(self, batch, index):
            self.fault.now = index
            self.beta = 1.0 + index

        def training_step(self, x):
            return self.beta * super().training_step(x)

    guarded = fit(
        Annealed(toy.Fault("backward", 3, ranks=(0,))), callbacks=[KeepStep()], accumulate_grad_batches=4
    )
    toy.assert_same([guarded], fit(Annealed(), accumulate_grad_batches=4))


def test_a_list_of_samples_is_not_taken_for_a_list_of_fields():
    class Listed(Module):
        def training_step(self, samples):
            assert all(sample.shape == (toy.WIDTH,) for sample in samples)
            return super().training_step(torch.stack(samples))

    def weights(module, callbacks):
        loader = torch.utils.data.DataLoader(toy.batch(0), 4, collate_fn=list)
        lightning_runs.trainer(callbacks=callbacks).fit(module, loader)
        return module.weights

    fault = toy.Fault("backward", ranks=(0,), times=toy.UNTIL_SPLIT)
    toy.assert_same([weights(Listed(fault), [declared()])], weights(Listed(), []))


class Clipped(Limited):
    def on_after_backward(self):
        for parameter in self.parameters():
            parameter.grad.data.clamp_(-0.01, 0.01)


class OwnBackward(Limited):
    def backward(self, loss):
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


@pytest.mark.parametrize(("kind", "cause"), [(Clipped, "as clipping does"), (OwnBackward, "backward method")])
def test_a_step_that_clips_its_gradients_is_not_split(kind, cause):
    with pytest.raises(keepstep.OutOfMemoryError, match=cause):
        fit(kind(4), callbacks=[declared()])


def test_what_a_split_step_logs_and_adds_up_is_the_whole_batchs():
    class Reporting(Limited):
        def __init__(self, limit):
            super().__init__(limit)
            self.mean = torchmetrics.MeanMetric()
            self.outputs = []
            self.running = torchmetrics.MeanSquaredError()
            self.losses = torchmetrics.CatMetric()

        def training_step(self, x):
            self.mean(loss := super().training_step(x))
            self.outputs.append({"loss": loss.detach(), "rows": x[:, 0]})
            self.log("mean", self.mean, on_epoch=True)
            self.losses.update(loss.detach())
            self.running.update(x[:, 0], x[:, 1])
            self.log("running", self.running.compute())
            self.log_dict({"rmse": loss.sqrt(), "rows": float(len(x))}, on_epoch=True, batch_size=len(x))
            return loss

        def on_after_backward(self):
            self.log("norm", self.net.head.weight.grad.norm())

    def story(limit):
        trainer = lightning_runs.trainer(callbacks=[declared()])
        trainer.fit(module := Reporting(limit), toy.loader(3, size=7))
        return dict(trainer.callback_metrics), module.outputs, module.losses.compute()

    torch.testing.assert_close(story(2), story(7))


def test_a_reported_value_that_a_split_changes_is_named():
    class Reporting(Limited):
        def training_step(self, x):
            self.worst.update(loss := super().training_step(x))
            self.log("spread", x.std())
            return loss

    (module := Reporting(4)).worst = torchmetrics.MaxMetric()
    with pytest.warns(UserWarning, match="the logged 'spread', what it adds to MaxMetric.max_value"):
        toy.assert_same([fit(module, callbacks=[declared()])], toy.reference(4, 1), "net.")


class Predicting(Limited):
    def predict_step(self, x):
        output = self(x)
        if len(x) > self.limit and ranks.rank() == ranks.world_size() - 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return {"output": output, "names": [f"{value:.2f}" for value in x[:, 0]], "best": output.argmax(1)}


@pytest.mark.parametrize("engine", engines.cases("single", "ddp", "fsdp1", "fsdp2", "zero3"))
@pytest.mark.in_ci(engine=["ddp", "fsdp2"])
def test_predict_is_split(engine):
    def predict(limit, *callbacks):
        # Under DDP, a rank may have more to predict than its peer.
        loader = toy.loader(2 + ranks.rank() * (engine == "ddp"))
        return lightning_runs.trainer(engine, callbacks).predict(Predicting(limit), loader)

    for found, expected in ranks.run(lambda: (predict(3, KeepStep()), predict(8)), 1 + (engine != "single")):
        assert [each.pop("names") for each in found] == [each.pop("names") for each in expected]
        torch.testing.assert_close(found, expected)


def test_the_last_error_names_the_last_checkpoint():
    saver = ModelCheckpoint("saved", every_n_train_steps=2)
    with pytest.raises(keepstep.OutOfMemoryError, match=r"The last checkpoint: .*step=2\.ckpt"):
        fit(
            Module(toy.Fault("forward", 3, ranks=(0,), times=99)),
            callbacks=[KeepStep(), saver],
            enable_checkpointing=True,
        )
