"""Unmodified models whose ranks take different paths, and streams of uneven length."""

import datasets
import pytest
import transformers as hf
from torch.utils.data import DataLoader

from keepstep_transformers import KeepStep
from support import divergent_models, ranks, routes, toy
from support import transformers_recipes as recipes
from support import transformers_runs as runs

STEPS = 3


class Seeded(hf.Trainer):
    """Each rank draws the numbers that one process draws for its batch."""

    def get_train_dataloader(self):
        return DataLoader(range(STEPS), None)

    def get_batch_samples(self, steps, count, device):
        return [self.batch(next(steps), ranks.rank())], None

    def create_optimizer(self, model=None):
        self.optimizer = routes.decaying_sgd((model or self.model).parameters())
        return self.optimizer


# accelerate's FSDP2 cannot shard the tied embeddings of an encoder and a decoder.
PAIRS = [
    (name, engine) for name in ("bart", "m2m100", "whisper", "llava", "switch") for engine in runs.ENGINES
]
PAIRS = [pair for pair in PAIRS if pair not in [("bart", "fsdp2"), ("switch", "fsdp2")]]


@pytest.mark.parametrize(("name", "engine"), PAIRS)
def test_the_weights_are_those_of_one_process(engine, name):
    def case():
        model, batch, _ = divergent_models.built(getattr(divergent_models, name))
        args = runs.arguments(
            engine, max_grad_norm=0, lr_scheduler_type="constant", ddp_find_unused_parameters=False
        )
        trainer = Seeded(model, args, callbacks=[KeepStep()])
        trainer.batch = batch
        trainer.train()
        # ZeRO-1 reduces every parameter, and FSDP1 each unit as a whole.
        assert runs.metrics(trainer).get("divergent_passes") or engine in ("zero1", "fsdp1")
        return runs.weights(trainer)

    model, batch, units = divergent_models.built(getattr(divergent_models, name))
    options = {"units": units, "loss": lambda model, inputs: model(**inputs).loss, "data": batch}
    toy.assert_same(ranks.run(case), routes.reference(engine, model, STEPS, **options))


SHARES = [range(5), range(5, 16)]  # two batches and six, the last of each short


def windows():
    """The rows of each optimizer step, over both ranks."""
    return [[row for own in SHARES for row in own[start : start + 4]] for start in range(0, 12, 4)]


def sharded(rows):
    """A stream of which accelerate gives each rank one shard."""
    parts = [[rows[n] for n in own] for own in SHARES]
    return datasets.IterableDataset.from_generator(
        lambda parts: iter(parts[0]) if len(parts) == 1 else iter(rows), gen_kwargs={"parts": parts}
    )


class ByWindow:
    def get_train_dataloader(self):
        rows = [self.train_dataset[n] for n in range(16)]
        return DataLoader(rows, batch_sampler=windows(), collate_fn=self.data_collator)


STREAMING = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 2,
}
STREAMING |= {
    "accelerator_config": {"dispatch_batches": False},
    "include_num_input_tokens_seen": "non_padding",
}


def plain(rows):
    return [
        {name: value.tolist() for name, value in row.items()} | {"attention_mask": [1] * 10} for row in rows
    ]


@pytest.mark.parametrize("engine", runs.ENGINES)
@pytest.mark.parametrize("recipe", ["trainer", "sft"])
def test_uneven_streams_train_on_each_sample_once(engine, recipe):
    build = runs.trainer if recipe == "trainer" else recipes.sft
    rows = plain(runs.token_rows(16))

    def outcome(trainer):
        trainer.train()
        wanted = ("loss", "grad_norm", "num_tokens", "num_input_tokens_seen")
        return runs.weights(trainer), [
            {k: v for k, v in each.items() if k in wanted} for each in runs.logs(trainer)
        ]

    def alone():
        trainer = build(
            None, [], rows=datasets.Dataset.from_list(rows), include_num_input_tokens_seen="non_padding"
        )
        trainer.get_train_dataloader = ByWindow.get_train_dataloader.__get__(trainer)
        return outcome(trainer)

    (expected,) = ranks.run(alone, 1)
    for found in ranks.run(lambda: outcome(build(engine, [KeepStep()], rows=sharded(rows), **STREAMING))):
        runs.assert_alike(found, expected)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero3"])
def test_uneven_streams_predict_each_sample_once(engine):
    rows = plain(runs.token_rows(16))
    order = [row for start in range(0, 12, 2) for own in SHARES for row in own[start : start + 2]]
    (expected,) = ranks.run(lambda: runs.trainer(None).predict([rows[n] for n in order])[:2], 1)
    for found in ranks.run(
        lambda: runs.trainer(engine, [KeepStep()], **STREAMING).predict(sharded(rows))[:2]
    ):
        runs.assert_alike(found, expected)


def test_control_without_keepstep_uneven_streams_do_not_finish():
    def case():
        runs.trainer("ddp", rows=sharded(plain(runs.token_rows(16))), **STREAMING).train()

    assert {outcome.status for outcome in ranks.outcomes(case, deadline=4, grace=1)} != {"ok"}


def test_an_adapter_that_is_off_for_the_reference_pass_counts_as_trained():
    for outcome in ranks.outcomes(lambda: recipes.dpo_with_lora("fsdp2", [KeepStep()], max_steps=1).train()):
        assert outcome.status == "ok" and "no gradient" not in outcome.output, outcome
