"""`evaluate` and `predict` give what one process with enough memory gives."""

import pytest
import torch
import transformers as hf

from keepstep_transformers import KeepStep
from support import divergent_models, ranks, releases
from support import transformers_recipes as recipes
from support import transformers_runs as runs

SHARDED = ["fsdp1", "fsdp2", "zero3"]


def results(trainer, rows):
    predicted = trainer.predict(rows)
    return predicted.predictions, predicted.label_ids, predicted.metrics["test_loss"]


@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_predicting_with_no_training_before(engine):
    def case(engine, *callbacks):
        trainer = runs.trainer(engine, callbacks)
        runs.RowLimit(trainer, 2 if callbacks else 8, phase="evaluation")
        return results(trainer, runs.token_rows(16)), runs.metrics(trainer)

    ((expected, _),) = ranks.run(lambda: case(None), 1)
    for found, metrics in ranks.run(lambda: case(engine, KeepStep())):
        runs.assert_alike(found, expected)
        assert metrics == {"retries": 2, "eval_microbatch_size": 2}


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("rows", [15, 11, 12])
def test_predicting_without_even_batches(engine, rows):
    def case(engine):
        trainer = runs.trainer(engine, [KeepStep()], accelerator_config={"even_batches": False})
        return results(trainer, runs.token_rows(rows))[:2]

    (expected,) = ranks.run(lambda: case(None), 1)
    for found in ranks.run(lambda: case(engine)):
        runs.assert_alike(found, expected)


@pytest.mark.parametrize("engine", [None, *runs.ENGINES])
@pytest.mark.parametrize(
    ("recipe", "rows"),
    [
        ("accumulating", 2),
        ("sft", 2),
        pytest.param("dpo", 4, marks=releases.needs("trl", "0.29", "metrics that a split batch can give")),
        ("similarity", 2),
    ],
)
def test_evaluating_within_training(engine, recipe, rows):
    def run(*callbacks):
        trainer = getattr(recipes, recipe)(engine, callbacks, eval_strategy="steps", eval_steps=2)
        limit = runs.RowLimit(trainer, rows if callbacks else 100, phase="evaluation")
        trainer.train()
        return (runs.weights(trainer), runs.logs(trainer)), limit.failures

    results = ranks.run(lambda: (run(KeepStep()), run()), 2 if engine else 1)
    for (found, _), (expected, _) in results:
        runs.assert_alike(found, expected)
    assert results[-1][0][1]


def generating(engine, callbacks=(), **options):
    """Its first input token tells the model when to stop."""
    torch.manual_seed(0)
    config = divergent_models.SEQ2SEQ | {
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
        "use_cache": True,
    }
    # accelerate's FSDP2 cannot shard the tied embeddings of an encoder and a decoder.
    model = hf.BartForConditionalGeneration(hf.BartConfig(**config, tie_word_embeddings=False))
    seen = {}

    def note(_, __, inputs):
        seen.update(lengths=inputs["input_ids"][:, 0] - 3, steps=0)

    def end(_, __, logits):
        seen["steps"] += 1
        logits = logits.clone()
        logits[..., 2] = torch.where(seen["lengths"] == seen["steps"], 9.0, -9.0)[:, None]
        return logits

    model.model.encoder.register_forward_pre_hook(note, with_kwargs=True)
    model.lm_head.register_forward_hook(end)
    args = runs.arguments(
        engine, hf.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=30, **options
    )
    return hf.Seq2SeqTrainer(model, args, callbacks=list(callbacks))


@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
@pytest.mark.parametrize("rows", [4, 2])
def test_generating_to_different_lengths(engine, rows):
    def case(engine, *callbacks):
        trainer = generating(engine, callbacks, per_device_eval_batch_size=4, max_steps=1, learning_rate=0.0)
        runs.RowLimit(trainer, rows if callbacks else 8, phase="evaluation")
        lengths = [1, 2, 3, 4, 5, 3, 22, 2]
        data = [{"input_ids": torch.tensor([3 + n, 5, 6]), "labels": torch.tensor([7, n])} for n in lengths]
        if engine == "fsdp2":  # only training teaches it of `generate`
            trainer.train_dataset = data
            trainer.train()
        return results(trainer, data), runs.weights(trainer)

    (expected,) = ranks.run(lambda: case(None), 1)
    for found in ranks.run(lambda: case(engine, KeepStep())):
        runs.assert_alike(found, expected)
