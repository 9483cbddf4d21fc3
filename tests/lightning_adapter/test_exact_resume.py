"""A resumed run ends with the weights of an unbroken one, dropout and random transforms included."""

import contextlib
import itertools
import os
import random
import signal

import lightning
import numpy
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from keepstep_lightning import ExactResume, KeepStep
from support import engines, lightning_runs, noisy_data, placed_data, ranks, releases, toy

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


def guard_for(kind):
    return KeepStep(exact_resume=noisy_data.declaration(kind))


def fit(engine, kind, callbacks, resume=None, module=Module, validates=True, **options):
    lightning_runs.let_fsdp1_save_on_cpu()
    module = module()
    options = {"max_epochs": 3, "num_sanity_val_steps": 1} | options
    noisy_data.seed(100 * bool(resume))
    trainer = lightning_runs.trainer(engine, callbacks, **options)
    validation = DataLoader(toy.batch(9), 4) if validates else None
    trainer.fit(module, noisy_data.loader(kind), validation, ckpt_path=resume)
    return module.weights, trainer


@pytest.mark.parametrize("kind", noisy_data.KINDS)
@pytest.mark.parametrize("interval", [None, 1.0, 2])
@pytest.mark.in_ci(kind=["shuffled", "stateful_stream"], interval=[1.0])
@pytest.mark.oldest(kind=["shuffled", "stateful_stream"], interval=[1.0, 2])
def test_from_every_hook_that_saves(kind, interval, caplog):
    def case():
        options = {"validates": bool(interval), "val_check_interval": interval}
        saver = Saver(HOOKS)
        unbroken, _ = fit("ddp", kind, [saver, KeepStep()], **options)
        resumed = {path: fit("ddp", kind, [guard_for(kind)], path, **options)[0] for path in saver.paths}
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
    call = dice.randrange(36)
    victim = dice.randrange(world)
    kind = dice.choice(noisy_data.KINDS)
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
        # Importing Composer installs a handler that exits at once. Lightning's own waits for the batch's end.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with pytest.raises(SystemExit):
            callbacks = [OnExceptionCheckpoint(".", "last"), KeepStep()]
            fit(engine, kind, callbacks, module=Preempted, enable_checkpointing=True, **options)

    def unbroken_and_resumed():
        unbroken, _ = fit(engine, kind, [], **options)
        return noisy_data.differing(
            {kind: fit(engine, kind, [guard_for(kind)], "last.ckpt", **options)[0]}, unbroken
        )

    ranks.run(preempted, world)
    assert ranks.run(unbroken_and_resumed, world) == [[]] * world


@pytest.mark.oldest
def test_a_run_that_max_steps_has_ended_goes_on_in_its_epoch():
    def case():
        unbroken, _ = fit("ddp", "distributed", [], max_steps=12)
        fit("ddp", "distributed", [ExactResume()], max_steps=7)[1].save_checkpoint("cut")
        resumed = {"guarded": fit("ddp", "distributed", [ExactResume()], "cut", max_steps=12)[0]}
        resumed["bare"] = fit("ddp", "distributed", [], "cut", max_steps=12)[0]
        return noisy_data.differing(resumed, unbroken)

    assert ranks.run(case) == [["bare"]] * 2


@pytest.mark.oldest
def test_a_resumed_run_can_be_resumed_again_in_the_same_epoch():
    def case():
        first = Saver(HOOKS[:1])
        unbroken, _ = fit("single", "shuffled", [first, KeepStep()])
        second = Saver(HOOKS[:1])
        fit("single", "shuffled", [second, KeepStep()], first.paths[6])
        return noisy_data.differing(
            {"": fit("single", "shuffled", [KeepStep()], second.paths[0])[0]}, unbroken
        )

    assert ranks.run(case, 1) == [[]]


@pytest.mark.oldest
@pytest.mark.parametrize("limit", [{}, {"max_steps": 14}])
def test_a_scheduler_steps_once_in_each_epoch(limit):
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = toy.sgd(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def case():
        saver = Saver(HOOKS)
        unbroken, _ = fit("single", "shuffled", [saver, KeepStep()], module=Scheduled, **limit)
        resumed = {
            path: fit("single", "shuffled", [KeepStep()], path, Scheduled, **limit)[0] for path in saver.paths
        }
        return noisy_data.differing(resumed, unbroken)

    assert ranks.run(case, 1) == [[]]


@pytest.mark.oldest
def test_the_epoch_after_a_save_in_the_last_batch_has_its_hook_and_its_seeds():
    class Warming(Module):
        def on_train_epoch_start(self):
            self.weight = 1 / (1 + self.current_epoch)

        def training_step(self, x):
            return self.weight * super().training_step(x)

    def case():
        options = {"module": Warming, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}
        saver = Saver(HOOKS[:1])
        unbroken, _ = fit("single", "shuffled", [saver, KeepStep()], **options)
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

    saver = Saver(HOOKS)
    count_steps([saver, KeepStep()])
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

    saver = Saver(HOOKS[:1])
    trainer = lightning_runs.trainer("single", [saver, KeepStep()])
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
        pytest.param(
            "hook",
            "Lightning does not call on_train_epoch_start again",
            marks=releases.needs("lightning", "2.5", "restart stages"),
        ),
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
        saver = Saver(HOOKS[:1])
        fit("single", kind, [saver, *guards], max_epochs=2, **options)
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


class Counting(lightning_runs.Module):
    """Trains on numbered rows. `build` makes its loader from the step count."""

    def __init__(self, build):
        super().__init__()
        self.build = build
        self.seen = []

    def train_dataloader(self):
        return self.build(self.trainer.global_step)

    def training_step(self, rows):
        self.seen += rows.tolist()
        return super().training_step(toy.batch(0))


def rows_seen(build, callbacks, resume=None, **options):
    module = Counting(build)
    lightning_runs.trainer("single", callbacks, **options).fit(module, ckpt_path=resume)
    return module.seen


def assert_same_rows(guarded, bare):
    """Lightning 2.4 alone counts the saved batch again, and so may give the epoch one batch too many."""
    if releases.is_before("lightning", "2.5") and len(bare) == len(guarded) + 1:
        bare = bare[:-1]
    assert bare and guarded == bare


@pytest.mark.parametrize("kind", placed_data.LOADERS)
@pytest.mark.parametrize("done", [5, 12])
def test_a_resume_loses_no_row_that_lightning_alone_trains_on(kind, done):
    build = placed_data.LOADERS[kind]
    saver = Saver(HOOKS[:1])
    rows_seen(build, [saver, KeepStep()], max_steps=done + 1)
    bare = rows_seen(build, [], saver.paths[done - 1])
    assert_same_rows(rows_seen(build, [KeepStep()], saver.paths[done - 1]), bare)


@pytest.mark.parametrize("last", [[], [50, 51]])
def test_nor_does_a_stream_that_is_placed_at_the_second_of_two_equal_passes(last):
    rows = placed_data.passes(2) + last

    def build(start):
        return DataLoader(placed_data.Stream(rows[start:]))

    saver = Saver(HOOKS[:1])
    rows_seen(build, [saver, KeepStep()], max_steps=13)
    bare = rows_seen(build, [], saver.paths[11])
    assert_same_rows(rows_seen(build, [KeepStep()], saver.paths[11]), bare)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("kind", ["finite", "with a length", "endless"])
@pytest.mark.in_ci(engine=["ddp"])
def test_a_declared_stream_that_is_saved_in_its_second_pass_ends_on_the_weights_of_one_process(engine, kind):
    def data(step, rank):
        return toy.batch(step % 4, rank)

    def weights(callbacks, resume=None):
        batches = [data(step, ranks.rank()) for step in range(12)]
        streams = {
            "finite": placed_data.Stream(batches),
            "with a length": placed_data.SizedStream(batches, 0),
            "endless": placed_data.Stream(itertools.cycle(batches)),
        }
        module = lightning_runs.Module()
        trainer = lightning_runs.trainer(engine, callbacks, max_steps=12 if kind == "endless" else -1)
        trainer.fit(module, DataLoader(streams[kind], None), ckpt_path=resume)
        return module.weights

    def case():
        saver = Saver(HOOKS[:1])
        weights([saver, KeepStep()])
        return weights([guard_for("stream")], saver.paths[5])

    toy.assert_same(ranks.run(case), toy.reference(12, data=data), prefix="net.")


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2", "zero3"))
@pytest.mark.parametrize("kind", ["generator", "cut stream", "cut sampler"])
@pytest.mark.in_ci(engine=["ddp"])
def test_a_placed_loader_that_begins_with_the_saved_batches_ends_on_the_weights_of_one_process(engine, kind):
    def data(step, rank):
        return toy.batch(step % 4, rank)

    def weights(start, callbacks, resume=None, **options):
        batches = [data(step, ranks.rank()) for step in range(placed_data.ROWS)]
        loaders = {
            "generator": DataLoader(placed_data.Stream(iter(batches[start:])), None),
            "cut stream": DataLoader(placed_data.Stream(batches[: len(batches) - start]), None),
            "cut sampler": DataLoader(batches, None, sampler=placed_data.UntilStep(range(4), start)),
        }
        module = lightning_runs.Module()
        lightning_runs.trainer(engine, callbacks, **options).fit(module, loaders[kind], ckpt_path=resume)
        return module.weights

    def case():
        saver = Saver(HOOKS[:1])
        weights(0, [saver, KeepStep()], max_steps=9)
        return weights(8, [KeepStep()], saver.paths[7])

    toy.assert_same(ranks.run(case), toy.reference(placed_data.ROWS, data=data), prefix="net.")


@pytest.mark.parametrize("is_placed", [False, True])
def test_torchdatas_sampler_ends_on_the_weights_of_one_process_with_or_without_a_state(is_placed):
    def weights(callbacks, resume=None):
        batches = [toy.batch(step, ranks.rank()) for step in range(8)]
        sampler = StatefulDistributedSampler(batches, 1, 0, shuffle=False)
        if resume and is_placed:
            sampler.load_state_dict({"yielded": 3})
        module = lightning_runs.Module()
        loader = DataLoader(batches, None, sampler=sampler)
        lightning_runs.trainer("ddp", callbacks).fit(module, loader, ckpt_path=resume)
        return module.weights

    def case():
        saver = Saver(HOOKS[:1])
        weights([saver, KeepStep()])
        return weights([KeepStep()], saver.paths[2])

    toy.assert_same(ranks.run(case), toy.reference(8), prefix="net.")


def test_a_stream_with_a_length_and_random_transforms_that_is_saved_before_a_validation():
    class Noisy(placed_data.SizedStream):
        def __iter__(self):
            return (row + torch.randn(toy.WIDTH) for row in self.rows)

    def weights(callbacks, resume=None):
        module = Module()
        noisy_data.seed(100 * bool(resume))
        trainer = lightning_runs.trainer("single", callbacks, max_epochs=1, val_check_interval=4)
        trainer.fit(
            module, DataLoader(Noisy(toy.batch(0, size=24), 0), 2), DataLoader(toy.batch(9)), ckpt_path=resume
        )
        return module.weights

    saver = Saver(HOOKS[:1])
    unbroken = weights([saver, KeepStep()])
    toy.assert_same([weights([guard_for("stream")], saver.paths[3])], unbroken, tolerance=0)


def test_a_run_on_new_data_can_itself_be_resumed_exactly():
    def stream(first):
        return lambda _: DataLoader(placed_data.Stream(range(first, first + 30)))

    first = Saver(HOOKS[:1])
    rows_seen(stream(0), [first, KeepStep()], max_steps=5)
    second = Saver(HOOKS[:1])
    rows_seen(stream(100), [second, KeepStep()], first.paths[3])
    assert rows_seen(stream(100), [guard_for("stream")], second.paths[11]) == list(range(112, 130))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_may_be_declared_after_a_resume_that_has_skipped_nothing(workers):
    def build(_):
        sampler = placed_data.UntilStep(RandomSampler(range(placed_data.ROWS)), 0)
        return DataLoader(range(placed_data.ROWS), sampler=sampler, num_workers=workers)

    first = Saver(HOOKS[:1])
    rows_seen(build, [first, KeepStep()], max_steps=5)
    second = Saver(HOOKS[:1])
    seen = rows_seen(build, [second, KeepStep()], first.paths[3])
    assert len(seen) == 26
    assert rows_seen(build, [ExactResume(same_data=True)], second.paths[11]) == seen[12:]


def test_a_stream_of_random_batches_that_is_cut_by_the_step_gives_them_all():
    def build(start):
        return DataLoader(placed_data.Stream(random.random() for _ in range(start, 12)))

    saver = Saver(HOOKS[:1])
    unbroken = rows_seen(build, [saver, KeepStep()])
    # Lightning makes the first one as it opens the loader, from the random state that the script has set.
    assert rows_seen(build, [KeepStep()], saver.paths[4])[1:] == unbroken[6:]


@pytest.mark.parametrize("engine", ["single", "ddp"])
@pytest.mark.parametrize("kind", placed_data.SEEDED_LOADERS)
@pytest.mark.in_ci(engine=["single"])
def test_a_loader_that_is_placed_by_seeding_as_before_ends_on_the_weights_of_an_unbroken_run(engine, kind):
    class Placed(Module):
        def train_dataloader(self):
            return placed_data.SEEDED_LOADERS[kind](self.trainer.global_step)

        def val_dataloader(self):
            return DataLoader(toy.batch(9), 4, num_workers=1, persistent_workers=True)

        def training_step(self, row):
            return super().training_step(toy.batch(int(row)))

    def weights(callbacks, resume=None):
        module = Placed()
        noisy_data.seed()
        trainer = lightning_runs.trainer(engine, callbacks, num_sanity_val_steps=1, max_steps=9)
        trainer.fit(module, ckpt_path=resume)
        return module.weights

    def case():
        saver = Saver(HOOKS[:1])
        unbroken = weights([saver, KeepStep()])
        return noisy_data.differing({kind: weights([KeepStep()], saver.paths[4])}, unbroken)

    assert not any(ranks.run(case, 1 if engine == "single" else 2))


@pytest.mark.parametrize("kind", placed_data.ORDERS_WITHOUT_STATE)
def test_a_stateful_loader_whose_state_lacks_the_order(kind):
    def build(_):
        return StatefulDataLoader(range(placed_data.ROWS), **placed_data.ORDERS_WITHOUT_STATE[kind]())

    saver = Saver(HOOKS[:1])
    unbroken = rows_seen(build, [saver, KeepStep()], max_epochs=2)
    for done in (5, 35):
        assert rows_seen(build, [KeepStep()], saver.paths[done - 1], max_epochs=2) == unbroken[done:]


def test_a_stateful_loaders_sampler_is_asked_for_its_order_no_more_often_than_without_keepstep():
    def build(_):
        dice = random.Random(0)
        sampler = placed_data.Shuffled(lambda: dice.sample(range(placed_data.ROWS), placed_data.ROWS))
        return StatefulDataLoader(range(placed_data.ROWS), sampler=sampler)

    saver = Saver(HOOKS[:1])
    unbroken = rows_seen(build, [saver, KeepStep()])
    assert (
        rows_seen(build, [KeepStep()], saver.paths[4]) == rows_seen(build, [], saver.paths[4]) == unbroken[5:]
    )


def test_a_stateful_loader_with_an_endless_sampler_is_not_read_again():
    class Endless:
        def __iter__(self):
            return itertools.count()

    def build(_):
        return StatefulDataLoader(range(99), sampler=Endless(), collate_fn=collate)

    def collate(rows):
        loaded.extend(rows)
        return torch.tensor(rows)

    loaded = []
    saver = Saver(HOOKS[:1])
    rows_seen(build, [saver, KeepStep()], max_steps=6)
    loaded.clear()
    assert rows_seen(build, [KeepStep()], saver.paths[4], max_steps=9) == [5, 6, 7, 8]
    assert min(loaded) > 4


@pytest.mark.parametrize("kind", ["shuffled", "stream", "stateful", "stateful_stream"])
@pytest.mark.parametrize("when", ["on_train_start", "after an error there", "after a fit with nothing to do"])
@pytest.mark.oldest(kind=["shuffled"])
def test_a_save_before_a_resumed_run_has_come_to_its_place_keeps_that_place(kind, when):
    def weights(resume=None, callbacks=()):
        return fit("single", kind, [*callbacks, guard_for(kind)], resume, validates=False)

    def case():
        saver = Saver(HOOKS[:1])
        unbroken, _ = weights(callbacks=[saver])
        resumed = {}
        for done in (5, 7):
            if when == "on_train_start":
                saving = LambdaCallback(on_train_start=lambda trainer, _: trainer.save_checkpoint("again"))
                weights(saver.paths[done - 1], [saving])
            elif when == "after an error there":
                failing = LambdaCallback(on_train_start=lambda *_: 1 / 0)
                callbacks = [failing, OnExceptionCheckpoint(".", "failed"), guard_for(kind)]
                with pytest.raises(ZeroDivisionError):
                    fit(
                        "single",
                        kind,
                        callbacks,
                        saver.paths[done - 1],
                        validates=False,
                        enable_checkpointing=True,
                    )
                os.replace("failed.ckpt", "again")
            else:
                trainer = lightning_runs.trainer("single", [guard_for(kind)], max_steps=done)
                trainer.fit(Module(), noisy_data.loader(kind), ckpt_path=saver.paths[done - 1])
                trainer.save_checkpoint("again")
            resumed[done] = weights("again")[0]
        return noisy_data.differing(resumed, unbroken)

    assert ranks.run(case, 1) == [[]]


def test_a_stateful_loader_gets_lightnings_state_from_a_checkpoint_with_no_bookmark():
    def build(_):
        return StatefulDataLoader(range(9))

    saver = Saver(HOOKS[:1])
    rows_seen(build, [saver])
    assert rows_seen(build, [KeepStep()], saver.paths[3]) == [4, 5, 6, 7, 8]


@releases.needs("lightning", "2.5", "restart stages")
def test_another_cause_does_not_hide_that_a_stream_starts_over(caplog):
    def build(_):
        return DataLoader(placed_data.Stream(range(9)))

    saver = Saver(HOOKS[:1])
    rows_seen(build, [saver, KeepStep()])
    hook = LambdaCallback(on_train_epoch_start=lambda *_: None)
    assert rows_seen(build, [hook, KeepStep()], saver.paths[4]) == list(range(9))
    assert caplog.text.count("on_train_epoch_start again") == caplog.text.count("No batch is skipped") == 1


def test_a_declaration_holds_under_a_datamodule_that_saves_something_else():
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(placed_data.Stream(range(9)))

        def state_dict(self):
            return {"vocabulary": 9}

        def load_state_dict(self, state):
            self.vocabulary = state["vocabulary"]

    def rows(callbacks, resume=None):
        module = Counting(None)
        lightning_runs.trainer("single", callbacks).fit(module, datamodule=Data(), ckpt_path=resume)
        return module.seen

    saver = Saver(HOOKS[:1])
    rows([saver, KeepStep()])
    assert rows([ExactResume(same_data=True)], saver.paths[4]) == [5, 6, 7, 8]


def test_a_queue_is_not_opened_before_the_checkpoint_is_read():
    class Scheduled(Counting):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # which opens the loader
            return super().configure_optimizers()

    def case():
        for start, resume in ((0, None), (5, "saved")):
            module = Scheduled(lambda _, start=start: placed_data.LOADERS["queue with a worker"](start))
            saving = LambdaCallback(
                on_train_batch_end=lambda t, *_: t.global_step == 5 and t.save_checkpoint("saved")
            )
            lightning_runs.let_fsdp1_save_on_cpu()
            lightning_runs.trainer("fsdp1", [saving, KeepStep()], max_steps=99).fit(module, ckpt_path=resume)
        return module.seen

    assert ranks.run(case) == [list(range(5, 30))] * 2


class Remembering(placed_data.Stream):
    place = asked = 0

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            yield self.rows[self.place - 1]

    def state_dict(self):
        self.asked += 1
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.filterwarnings("error:keepstep")
def test_a_run_that_saves_nothing_asks_for_its_loaders_state_only_when_it_ends():
    class CannotSave(Remembering):
        def state_dict(self):
            super().state_dict()
            raise NotImplementedError

    stream = CannotSave(range(9))
    assert rows_seen(lambda _: StatefulDataLoader(stream), [KeepStep()]) == list(range(9))
    assert stream.asked == 1


def test_a_save_after_the_fit_keeps_the_batch_that_lightning_had_in_hand():
    def build(_):
        return StatefulDataLoader(Remembering(range(9)))

    trainer = lightning_runs.trainer("single", [KeepStep()], max_steps=4)
    trainer.fit(Counting(build))
    trainer.save_checkpoint("saved")
    assert rows_seen(build, [KeepStep()], "saved", max_epochs=2) == [4, 5, 6, 7, 8]


def test_a_batch_in_hand_that_cannot_be_stored_is_lost_as_without_keepstep(caplog):
    def build(_):
        return StatefulDataLoader(Remembering(range(9)), collate_fn=numpy.array)

    saver = Saver(HOOKS[:1])
    rows_seen(build, [saver, KeepStep()])
    assert (
        rows_seen(build, [KeepStep()], saver.paths[3]) == rows_seen(build, [], saver.paths[3]) == [5, 6, 7, 8]
    )
    assert "state is past a batch that was not trained on" in caplog.text


def test_a_loader_whose_state_the_user_has_taken_out_starts_anew():
    def build(_):
        return StatefulDataLoader(Remembering(range(9)))

    def forget(trainer, module, checkpoint):
        del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    saver = Saver(HOOKS[:1])
    rows_seen(build, [saver, KeepStep()])
    callbacks = [LambdaCallback(on_load_checkpoint=forget), KeepStep()]
    assert rows_seen(build, callbacks, saver.paths[3]) == list(range(9))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_rank_that_had_run_out_stays_so(kind):
    def case():
        seen = []
        for resume in (None, "on_train_batch_end-4-step5"):
            stream = placed_data.Stream if kind is DataLoader else Remembering
            module = Counting(lambda _, stream=stream: kind(stream(range(3 + 5 * ranks.rank()))))
            callbacks = (
                [KeepStep(exact_resume={"same_data": kind is DataLoader})]
                if resume
                else [Saver(HOOKS[:1]), KeepStep()]
            )
            lightning_runs.trainer("ddp", callbacks).fit(module, ckpt_path=resume)
            seen.append(module.seen)
        return seen[1]

    assert ranks.run(case) == [[], [5, 6, 7]]


def test_an_equal_index_field_does_not_pass_new_data_off_as_the_old(caplog):
    class Indexed(Counting):
        def training_step(self, batch):
            return super().training_step(batch[1])

    def rows(version, callbacks, resume=None):
        data = torch.utils.data.StackDataset(noisy_data.Rows(toy.batch(version, size=20)), range(20))
        module = Indexed(lambda _: DataLoader(data, 2, num_workers=1, persistent_workers=True))
        lightning_runs.trainer("single", callbacks, max_epochs=2).fit(module, ckpt_path=resume)
        return module.seen

    saver = Saver(HOOKS[:1])
    rows(0, [saver, KeepStep()])
    assert rows(1, [KeepStep()], saver.paths[13]) == rows(1, [], saver.paths[13])[:12] == list(range(12))
    assert "No batch is skipped" in caplog.text


@pytest.mark.parametrize("is_persistent", [False, True])
def test_data_that_is_declared_the_same_keeps_its_place_whatever_its_transforms_draw(is_persistent, caplog):
    class Unseeded:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return index + random.SystemRandom().random() / 2

    def rows(callbacks, resume=None):
        torch.manual_seed(0)
        workers = {"num_workers": int(is_persistent), "persistent_workers": is_persistent}
        seen = rows_seen(
            lambda _: DataLoader(Unseeded(), 2, True, **workers), callbacks, resume, max_epochs=3
        )
        return list(map(int, seen))

    saver = Saver(HOOKS[:1])
    unbroken = rows([saver, KeepStep()])
    assert rows([KeepStep()], saver.paths[13]) != unbroken[28:]
    assert 'KeepStep(exact_resume={"same_data": True})' in caplog.text
    for done in (3, 10, 14):
        assert (
            rows([KeepStep(exact_resume={"same_data": True})], saver.paths[done - 1]) == unbroken[2 * done :]
        )


@pytest.mark.current
@pytest.mark.parametrize("kind", ["pairs", "padded", "streamed"])
def test_batches_from_a_tokenizer(kind):
    from support import transformers_runs

    tokenizer = transformers_runs.tokenizer()
    words = [f"w{number}" for number in range(4, 24)]

    class Encoded(Counting):
        def training_step(self, batch):
            assert kind == "padded" or batch.word_ids(0)[0] == 0
            return super().training_step(batch.input_ids[:, 0])

    def build(_):
        if kind == "pairs":
            return DataLoader(words, collate_fn=lambda rows: tokenizer(rows, rows, return_tensors="pt"))
        if kind == "streamed":
            return StatefulDataLoader(
                Remembering(words), collate_fn=lambda rows: tokenizer(rows, return_tensors="pt")
            )
        rows = Remembering([dict(tokenizer(word)) for word in words])
        return StatefulDataLoader(rows, collate_fn=lambda rows: tokenizer.pad(rows, return_tensors="pt"))

    saver = Saver(HOOKS[:1])
    lightning_runs.trainer("single", [saver, KeepStep()]).fit(Encoded(build))
    for done in (2, 7, 12, 13):
        lightning_runs.trainer("single", [KeepStep()]).fit(
            module := Encoded(build), ckpt_path=saver.paths[done - 1]
        )
        assert module.seen == list(range(4 + done, 24))


class Combining(Module):
    """The shorter loader starts over, with another shuffle, in the middle of each epoch."""

    def train_dataloader(self):
        return [DataLoader(toy.batch(step, size=size), 4, shuffle=True) for step, size in ((0, 56), (1, 16))]

    def training_step(self, batches):
        return super().training_step(torch.cat(batches))


@pytest.mark.parametrize("reload_every", [0, 1])
def test_loaders_that_cycle_or_are_reloaded(reload_every):
    def weights(callbacks, resume=None):
        module = Combining()
        noisy_data.seed(100 * bool(resume))
        options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": reload_every}
        lightning_runs.trainer("single", callbacks, **options).fit(module, ckpt_path=resume)
        return module.weights

    saver = Saver(HOOKS[:1])
    unbroken = weights([saver, KeepStep()])
    resumed = {done: weights([KeepStep()], saver.paths[done - 1]) for done in (4, 5, 8, 11, 14, 26)}
    assert noisy_data.differing(resumed, unbroken) == []


class Shuffling(RandomSampler):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": Shuffling(range(40))}], ids=["stock", "own"]
)
def test_a_stateful_loader_whose_sampler_lightning_has_wrapped(order):
    def rows(callbacks, resume=None):
        torch.manual_seed(0)
        module = Counting(lambda _: StatefulDataLoader(range(40), batch_size=2, **order))
        trainer = lightning_runs.trainer("ddp", callbacks, max_epochs=2, use_distributed_sampler=True)
        trainer.fit(module, ckpt_path=resume)
        return module.seen

    def case():
        saver = Saver(HOOKS[:1])
        unbroken = rows([saver, KeepStep()])
        for done in (3, 10, 14):
            assert rows([KeepStep()], saver.paths[done - 1]) == unbroken[2 * done :], done

    ranks.run(case)


def test_a_stateful_loader_with_a_wrapped_sampler_whose_state_the_user_has_taken_out_starts_anew():
    def forget(trainer, module, checkpoint):
        del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]

    def rows(callbacks, resume=None):
        module = Counting(
            lambda _: StatefulDataLoader(range(40), sampler=Shuffling(range(40), generator=seeded()))
        )
        trainer = lightning_runs.trainer("ddp", callbacks, use_distributed_sampler=True)
        trainer.fit(module, ckpt_path=resume)
        return module.seen

    def seeded():
        return torch.Generator().manual_seed(0)

    def case():
        saver = Saver(HOOKS[:1])
        rows([saver, KeepStep()])
        forgetting = LambdaCallback(on_load_checkpoint=forget)
        assert_same_rows(rows([forgetting, KeepStep()], saver.paths[4]), rows([forgetting], saver.paths[4]))

    ranks.run(case)
