"""A resumed run ends with the weights of an unbroken one, with dropout and a collator that masks."""

import signal
from pathlib import Path

import pytest
import torch
import transformers as hf
from torchdata.stateful_dataloader import StatefulDataLoader

from keepstep_transformers import KeepStep
from support import noisy_data, placed_data, ranks, releases
from support import transformers_runs as runs


def masking(rows):
    batch = hf.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"].masked_fill(torch.rand(batch["labels"].shape) < 0.2, 1)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(runs.token_rows(96))


class Stateful(hf.Trainer):
    def get_train_dataloader(self):
        rows = self.train_dataset[ranks.rank() :: 2]
        return StatefulDataLoader(rows, 4, shuffle=True, collate_fn=self.data_collator)


KINDS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 2},
    "workers": {"dataloader_num_workers": 1},
    "unseeded_sampler": {"accelerator_config": {"use_seedable_sampler": False}},
    "by_length": {"train_sampling_strategy": "group_by_length"},
    "evaluating": {"eval_strategy": "steps", "eval_steps": 2},
    "stream": {"rows": Stream()},
    "stateful": {"kind": Stateful},
}


def train(engine, callbacks, resume=None, **options):
    options = {
        "rows": runs.token_rows(48),
        "max_steps": 9,
        "save_strategy": "steps",
        "save_steps": 1,
    } | options
    options |= {"output_dir": "again", "save_strategy": "no"} if resume else {}
    trainer = runs.trainer(engine, callbacks, lambda: runs.language_model(attention_dropout=0.2), **options)
    trainer.data_collator = masking
    noisy_data.seed(100 * bool(resume))
    trainer.train(resume and str(resume))
    return runs.weights(trainer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.oldest(kind=["plain", "accumulating", "stream"])
def test_from_every_step(kind, caplog, pytestconfig):
    def case():
        unbroken = train("ddp", [KeepStep()], **KINDS[kind])
        steps = [1, 2, 3, 4, 5, 6, 7, 8]
        steps = steps if pytestconfig.getoption("--full") else [5, 6, 7]
        resumed = {n: train("ddp", [KeepStep()], f"out/checkpoint-{n}", **KINDS[kind]) for n in steps}
        resumed["bare"] = train("ddp", [], "out/checkpoint-5", **KINDS[kind])
        return noisy_data.differing(resumed, unbroken), caplog.text

    for differing, said in ranks.run(case):
        assert differing == ["bare"] and "ExactResume" not in said


def test_an_evaluation_that_is_left_out_is_told_of(caplog):
    def case():
        options = {"eval_strategy": "epoch", "max_steps": 7, "save_steps": 6}
        train(None, [KeepStep()], **options), train(None, [KeepStep()], "out/checkpoint-6", **options)
        return caplog.text.count("leaves out the evaluation that was due")

    assert ranks.run(case, 1) == [1]


@pytest.mark.parametrize("engine", runs.ENGINES)
@pytest.mark.parametrize("call", [2, 7])
@releases.needs("transformers", "5.0", "enable_jit_checkpoint")
def test_sigterm_saves_just_in_time(engine, call):
    options = {
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
        "max_steps": 6,
        "optim": "adamw_torch",
    }

    class Preempting(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            calls = iter(range(999))

            def signal_once(*_):
                if (next(calls), ranks.rank()) == (call, 1):
                    signal.raise_signal(signal.SIGTERM)

            model.lm_head.register_forward_hook(signal_once)

    def unbroken_and_resumed():
        (checkpoint,) = Path("out").glob("checkpoint-*")
        resumed = train(engine, [KeepStep()], checkpoint, **options)
        return checkpoint.name, noisy_data.differing({"": resumed}, train(engine, [], **options))

    ranks.run(lambda: train(engine, [KeepStep(), Preempting()], enable_jit_checkpoint=True, **options))
    assert ranks.run(unbroken_and_resumed) == [(f"checkpoint-{call // 2 + 1}", [])] * 2


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, x):
        self.seen += x.tolist()
        return {"loss": super().forward(x[None] / 100).square().mean()}


def rows_seen(loader, callbacks, resume=None, kind=hf.Trainer, **options):
    options = {"save_strategy": "no" if resume else "steps", "save_steps": 6, "max_steps": 12} | options
    trainer = runs.trainer(None, callbacks, Counting, kind, **options)
    loader.collate_fn = lambda rows: {"x": torch.tensor(rows)}
    trainer.get_train_dataloader = lambda: loader
    trainer.train(resume)
    return trainer.model.seen


@pytest.mark.parametrize("kind", ["placed stream", "placed sampler", "queue", "new rows", "shorter stream"])
@pytest.mark.parametrize("ignore_data_skip", [False, True])
def test_a_resume_trains_on_the_rows_that_the_trainer_alone_does(kind, ignore_data_skip):
    def case():
        build = placed_data.LOADERS[kind]
        rows_seen(build(0), [KeepStep()])
        return [
            rows_seen(build(6), callbacks, "out/checkpoint-6", ignore_data_skip=ignore_data_skip)
            for callbacks in ([], [KeepStep()])
        ]

    ((bare, guarded),) = ranks.run(case, 1)
    assert bare and guarded == bare


class Remembering(placed_data.Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            yield self.rows[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize(
    "how", ["argument", pytest.param("method", marks=releases.needs("transformers", "5.25", "it")), "patch"]
)
def test_a_stateful_loader_is_left_alone_if_the_user_has_turned_the_skip_off(how, monkeypatch):
    class Unskipping(hf.Trainer):
        def get_resumed_dataloader(self, loader, _):
            return loader

    def case():
        rows_seen(StatefulDataLoader(Remembering(range(30))), [KeepStep()])
        if how == "patch":
            monkeypatch.setattr(hf.trainer, "skip_first_batches", lambda loader, _: loader)
        options = {"argument": {"ignore_data_skip": True}, "method": {"kind": Unskipping}}.get(how, {})
        return rows_seen(
            StatefulDataLoader(Remembering(range(30))), [KeepStep()], "out/checkpoint-6", **options
        )

    assert ranks.run(case, 1) == [list(range(6))]


def test_a_save_of_the_model_alone_has_no_bookmark():
    def case():
        rows_seen(StatefulDataLoader(Remembering(range(30))), [KeepStep()], save_only_model=True)
        return torch.load("out/checkpoint-6/keepstep.pt").get("keepstep", {})

    (entry,) = ranks.run(case, 1)
    assert "bookmarks" not in entry
