"""A resumed run ends with the weights of an unbroken one, dropout and random transforms included."""

import contextlib
import random
import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from keepstep_lightning import ExactResume, KeepStep
from support import engines, lightning_runs, noisy_data, ranks, toy

HOOKS = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"]


class Module(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        self.net = noisy_data.net()

    def validation_step(self, x):
        self(x)


class Saver(lightning.Callback):
    def __init__(self, hooks):
        self.paths = []
        for hook in hooks:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.save(trainer, hook))

    def save(self, trainer, hook):
        if not trainer.sanity_checking and trainer.current_epoch < 2:
            self.paths.append(f"{hook}-{len(self.paths)}-step{trainer.global_step}")
            trainer.save_checkpoint(self.paths[-1])


def fit(engine, kind, callbacks, resume=None, module=Module, validates=True, **options):
    lightning_runs.let_fsdp1_save_on_cpu()
    module, options = module(), {"max_epochs": 3, "num_sanity_val_steps": 1} | options
    noisy_data.seed(100 * bool(resume))
    trainer = lightning_runs.trainer(engine, callbacks, **options)
    validation = DataLoader(toy.batch(9), 4) if validates else None
    trainer.fit(module, noisy_data.loader(kind), validation, ckpt_path=resume)
    return module.weights, trainer


@pytest.mark.parametrize("kind", noisy_data.KINDS)
@pytest.mark.parametrize("interval", [None, 1.0, 2])
@pytest.mark.in_ci(kind=["shuffled", "stateful_stream"], interval=[1.0])
def test_from_every_hook_that_saves(kind, interval, caplog):
    def case():
        options = {"validates": bool(interval), "val_check_interval": interval}
        unbroken, _ = fit("ddp", kind, [saver := Saver(HOOKS), KeepStep()], **options)
        resumed = {path: fit("ddp", kind, [KeepStep()], path, **options)[0] for path in saver.paths}
        return noisy_data.differing(resumed, unbroken), caplog.text

    for differing, said in ranks.run(case):
        assert differing == [] and "ExactResume" not in said


@pytest.mark.parametrize(
    "engine", engines.cases("single", "ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")
)
@pytest.mark.parametrize("moment", range(4))
@pytest.mark.in_ci(engine=["fsdp2", "zero3"], moment=[0])
def test_sigterm_at_a_random_moment(engine, moment):
    world = 1 if engine == "single" else 2
    dice = random.Random(f"{engine}{moment}")
    call, victim, kind = dice.randrange(36), dice.randrange(world), dice.choice(noisy_data.KINDS)
    options = {"accumulate_grad_batches": 2 if engine in ("ddp", "fsdp1", "fsdp2") else 1}

    class Preempted(Module):
        def on_train_start(self):
            calls = iter(range(999))

            def signal_once(*_):
                if (next(calls), ranks.rank()) == (call, victim):
                    signal.raise_signal(signal.SIGTERM)

            for block in self.net.blocks:
                block.register_forward_hook(signal_once)

    def preempted():
        with pytest.raises(SystemExit):
            callbacks = [OnExceptionCheckpoint(".", "last"), KeepStep()]
            fit(engine, kind, callbacks, module=Preempted, enable_checkpointing=True, **options)

    def unbroken_and_resumed():
        unbroken, _ = fit(engine, kind, [], **options)
        return noisy_data.differing(
            {kind: fit(engine, kind, [KeepStep()], "last.ckpt", **options)[0]}, unbroken
        )

    ranks.run(preempted, world)
    assert ranks.run(unbroken_and_resumed, world) == [[]] * world


def test_a_run_that_max_steps_has_ended_goes_on_in_its_epoch():
    def case():
        unbroken, _ = fit("ddp", "distributed", [], max_steps=12)
        fit("ddp", "distributed", [ExactResume()], max_steps=7)[1].save_checkpoint("cut")
        resumed = {"guarded": fit("ddp", "distributed", [ExactResume()], "cut", max_steps=12)[0]}
        resumed["bare"] = fit("ddp", "distributed", [], "cut", max_steps=12)[0]
        return noisy_data.differing(resumed, unbroken)

    assert ranks.run(case) == [["bare"]] * 2


def test_a_resumed_run_can_be_resumed_again_in_the_same_epoch():
    def case():
        unbroken, _ = fit("single", "shuffled", [first := Saver(HOOKS[:1]), KeepStep()])
        fit("single", "shuffled", [second := Saver(HOOKS[:1]), KeepStep()], first.paths[6])
        return noisy_data.differing(
            {"": fit("single", "shuffled", [KeepStep()], second.paths[0])[0]}, unbroken
        )

    assert ranks.run(case, 1) == [[]]


def test_the_epoch_after_a_save_in_the_last_batch_has_its_hook_and_its_seeds():
    class Warming(Module):
        def on_train_epoch_start(self):
            self.weight = 1 / (1 + self.current_epoch)

        def training_step(self, x):
            return self.weight * super().training_step(x)

    def case():
        options = {"module": Warming, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}
        unbroken, _ = fit("single", "shuffled", [saver := Saver(HOOKS[:1]), KeepStep()], **options)
        resumed = {n: fit("single", "shuffled", [KeepStep()], saver.paths[n], **options)[0] for n in (4, 9)}
        return noisy_data.differing(resumed, unbroken)

    assert ranks.run(case, 1) == [[]]


@pytest.mark.current
def test_a_hugging_face_stream_starts_its_later_epochs_at_the_beginning():
    import datasets

    def count_steps(callbacks, resume=None):
        rows = datasets.Dataset.from_dict({"x": toy.batch(0, size=12).tolist()}).to_iterable_dataset()
        loader = StatefulDataLoader(rows, 4, collate_fn=lambda each: torch.tensor([row["x"] for row in each]))
        trainer = lightning_runs.trainer("single", callbacks, max_epochs=3)
        trainer.fit(lightning_runs.Module(), loader, ckpt_path=resume)
        return trainer.global_step

    count_steps([saver := Saver(HOOKS), KeepStep()])
    assert [count_steps([KeepStep()], path) for path in saver.paths] == [9] * 8


def test_a_datamodule_that_keeps_its_own_place_is_not_skipped_twice():
    class Rows(lightning.LightningDataModule):
        start = 0

        def train_dataloader(self):
            return DataLoader(noisy_data.Stream(toy.batch(0, size=24)[4 * self.start :]), 4)

        def state_dict(self):
            return {"start": self.trainer.global_step}

        def load_state_dict(self, state):
            self.start = state["start"]

    trainer = lightning_runs.trainer("single", [saver := Saver(HOOKS[:1]), KeepStep()])
    trainer.fit(lightning_runs.Module(), datamodule=Rows())
    trainer = lightning_runs.trainer("single", [KeepStep()])
    trainer.fit(lightning_runs.Module(), datamodule=Rows(), ckpt_path=saver.paths[1])
    assert trainer.global_step == 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("unguarded", "the checkpoint has no record of the random state"),
        ("damaged", "its record of the random state is damaged"),
        ("ranks", "it was saved on 2 ranks, and not 1"),
        ("window", "it was saved between the batches of one optimizer step"),
        ("hook", "Lightning does not call on_train_epoch_start again"),
        ("persistent", "the loader has given another batch than before"),
        ("loader", "the loader's length, its batch size or the kind of device has changed"),
    ],
)
def test_where_it_cannot_be_exact_it_says_so_once(change, cause, caplog):
    def case():
        kind = "persistent" if change == "persistent" else "shuffled"
        options = {"accumulate_grad_batches": 3 if change == "window" else 1}
        hooks = [LambdaCallback(on_train_epoch_start=lambda *_: None)] * (change == "hook")
        guards = [] if change == "unguarded" else [KeepStep()]
        fit("single", kind, [saver := Saver(HOOKS[:1]), *guards], max_epochs=2, **options)
        checkpoint = torch.load(saver.paths[6], weights_only=True)
        with contextlib.suppress(KeyError):
            bookmarks = checkpoint["keepstep"]["bookmarks"]
            bookmarks[:] = {"damaged": ["x"], "ranks": bookmarks * 2}.get(change, bookmarks)
        torch.save(checkpoint, "changed")
        _, trainer = fit(
            "single", "stream" if change == "loader" else kind, [KeepStep(), *hooks], "changed", **options
        )
        return trainer.current_epoch, caplog.text

    ((epochs, said),) = ranks.run(case, 1)
    assert epochs == 3 and said.count("may differ from an unbroken one") == 1 and cause in said, said
