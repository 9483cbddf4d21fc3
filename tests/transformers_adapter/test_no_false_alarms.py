"""Healthy runs of real models pass every check in silence, and are unchanged."""

import warnings
from pathlib import Path

import peft
import pytest
import torch

from keepstep._distributed import late
from keepstep_transformers import KeepStep
from support import ranks
from support import transformers_recipes as recipes
from support import transformers_runs as runs


def lora():
    return peft.get_peft_model(runs.language_model(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))


def partly_frozen():
    model = runs.language_model()
    for frozen in (model.model.embed_tokens, model.model.layers[0]):
        frozen.requires_grad_(False)
    return model


@pytest.mark.parametrize("engine", runs.ENGINES)
@pytest.mark.parametrize("model", [lora, partly_frozen])
@pytest.mark.parametrize("bf16", [False, True])
def test_with_frozen_parts_and_mixed_precision(engine, model, bf16, caplog, monkeypatch):
    monkeypatch.setattr(late, "runs_ahead", lambda _: True)
    options = {"max_steps": 9, "optim": "adamw_torch", "bf16": bf16, "rows": runs.token_rows(44)}
    options |= {"save_strategy": "steps", "save_steps": 8, "fsdp_config": {"use_orig_params": True}}

    def train(callbacks):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            (trainer := runs.trainer(engine, callbacks, model, **options)).train()
        said = [str(each.message) for each in seen] + caplog.messages
        return runs.weights(trainer), [each for each in said if each.startswith("keepstep")]

    for (weights, said), (expected, _) in ranks.run(lambda: (train([KeepStep()]), train([]))):
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)
        assert said == []


def test_a_trainer_that_saves_empty_weights_itself_still_writes_deepspeeds_checkpoint():
    def case():
        with warnings.catch_warnings(record=True) as seen:
            recipes.sentences("zero3", [KeepStep()], save_strategy="steps", max_steps=1).train()
        return any("this trainer saves holds empty tensors" in str(each.message) for each in seen)

    assert ranks.run(case) == [True, True]
    assert Path("out/checkpoint-1/latest").exists()
