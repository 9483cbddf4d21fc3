"""TrainMode and LossCycleGuard."""

import pytest
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn

from keepstep_transformers import KeepStep
from support import ranks
from support import transformers_recipes as recipes
from support import transformers_runs as runs


class Distilling(nn.Module):
    _no_split_modules = ("LlamaDecoderLayer",)

    def __init__(self):
        super().__init__()
        self.student = hf.AutoModelForCausalLM.from_pretrained("student")
        self.reference = hf.AutoModelForCausalLM.from_pretrained("reference").requires_grad_(False)
        self.config = self.student.config

    def forward(self, input_ids, labels):
        assert self.student.training
        return {"loss": (self.student(input_ids).logits - self.reference(input_ids).logits).square().mean()}


@pytest.mark.parametrize("engine", runs.ENGINES)
def test_a_pretrained_student_trains_and_its_frozen_reference_stays_in_eval(engine):
    def case(engine, callbacks):
        (trainer := runs.trainer(engine, callbacks, Distilling, max_steps=2)).train()
        return runs.weights(trainer)

    def save(dropout):
        runs.language_model().save_pretrained("student")
        runs.language_model(1, attention_dropout=dropout).save_pretrained("reference")

    save(0.0)
    (expected,) = ranks.run(lambda: case(None, []), 1)
    save(0.9)
    for found in ranks.run(lambda: case(engine, [KeepStep()])):
        runs.assert_alike(found, expected)


class HeldLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model


def cyclic():
    model = runs.language_model()
    model.criterion = HeldLoss(model)
    return model


@pytest.mark.parametrize("engine", runs.ENGINES)
def test_a_model_whose_loss_holds_it(engine):
    def case(engine, *arguments):
        (trainer := runs.trainer(engine, *arguments)).train()
        return runs.weights(trainer)

    (expected,) = ranks.run(lambda: case(None), 1)
    for found in ranks.run(lambda: case(engine, [KeepStep()], cyclic)):
        runs.assert_alike(found, expected)


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False))


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2", "zero3"])
def test_a_sentence_transformer_in_pefts_shell(engine):
    def case(engine, *callbacks):
        (trainer := recipes.similarity(engine, callbacks, adapt=with_lora)).train()
        return {name: weight for name, weight in runs.weights(trainer).items() if "lora" in name}, runs.logs(
            trainer
        )

    (expected,) = ranks.run(lambda: case(None), 1)
    for found in ranks.run(lambda: case(engine, KeepStep())):
        runs.assert_alike(found, expected)


def test_control_without_keepstep_both_recurse_for_ever():
    def case():
        for build in (
            lambda: runs.trainer("ddp", [], cyclic),
            lambda: recipes.similarity("ddp", [], adapt=with_lora),
        ):
            with pytest.raises(RecursionError):
                build().train()

    ranks.run(case)
