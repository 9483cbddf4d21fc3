"""Stock transformers models from tiny configs, with a different seed on each rank."""

import pytest
import torch
import transformers as hf

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, routes, toy
from support.divergent_models import bart, built, llava, lora_bart, opt, switch, wav2vec2, whisper

STEPS = 4


def train(engine, build, loss=lambda model, wrapped, batch: wrapped(**batch).loss, **guards):
    model, batch, units = built(build)
    wrapped, optimizer = engines.wrap(engine, model, units, routes.decaying_sgd)
    with Guarded(wrapped, optimizer, **guards) as guarded:
        for step in range(STEPS):
            guarded.backward(lambda inputs: loss(model, wrapped, inputs), batch(step, ranks.rank()))
            guarded.step()
    return engines.full_weights(wrapped)


def expected(engine, build, loss=lambda model, inputs: model(**inputs).loss):
    model, batch, units = built(build)
    return routes.reference(engine, model, STEPS, units=units, loss=loss, data=batch)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
@pytest.mark.in_ci(engine=["fsdp2"])
def test_the_weights_are_those_of_one_process(engine):
    builds = [bart, lora_bart, whisper, opt, switch, llava]
    references = [expected(engine, build) for build in builds]  # first, so that the ranks inherit the imports
    results = ranks.run(lambda: [train(engine, build) for build in builds], deadline=120)
    for reference, weights in zip(references, zip(*results, strict=True), strict=True):
        toy.assert_same(weights, reference)


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
@pytest.mark.in_ci(engine=["fsdp2"])
def test_generating_to_different_lengths_inside_a_step(engine):
    def loss(model, wrapped, inputs):
        length = 1 + int(inputs["input_ids"][0, 0]) % 8
        text = model.eval().generate(
            inputs["input_ids"],
            max_new_tokens=length,
            min_new_tokens=length,
            synced_gpus=wrapped is not model or hasattr(model, "unshard"),
        )
        model.train()
        return wrapped(input_ids=text, labels=text).loss

    reference = expected(engine, opt, lambda model, inputs: loss(model, model, inputs))
    toy.assert_same(ranks.run(lambda: train(engine, opt, loss)), reference)


def test_a_model_with_its_own_workaround_is_unchanged():
    def case():
        return train("fsdp2", wav2vec2), train("fsdp2", wav2vec2, **engines.UNCONNECTED)

    for guarded, stock in ranks.run(case):
        toy.assert_same([guarded], stock)


def test_a_batch_encoding_is_split_with_token_weights_under_lora():
    def gradient(limit):
        model, batch, _ = built(lora_bart)
        model.get_base_model().model.encoder.layerdrop = model.get_base_model().model.decoder.layerdrop = 0.0
        inputs = hf.BatchEncoding(batch(0, 0))
        inputs["labels"] = inputs["labels"].masked_fill(
            torch.tensor([[False] * 6, [False] + [True] * 5]), -100
        )

        def loss(part):
            if len(part.input_ids) > limit:
                raise torch.OutOfMemoryError
            return model(**part).loss

        with Guarded(model, auto_microbatch={"weight": keepstep.TokenCount()}) as guarded:
            guarded.backward(loss, inputs)
        return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]

    torch.testing.assert_close(gradient(1), gradient(2), atol=1e-6, rtol=0)
