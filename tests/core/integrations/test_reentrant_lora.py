"""LoRA behind frozen embeddings gets no gradient through a reentrant checkpoint."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2ForSequenceClassification

import keepstep
from keepstep_lightning import KeepStep
from support import lightning_runs, ranks, toy


class Lora(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 32, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16}
        model = GPT2ForSequenceClassification(GPT2Config(pad_token_id=31, **sizes))
        self.net = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", fan_in_fan_out=True))

    def training_step(self, x):
        return self.net((x.abs() * 4).long(), labels=(x[:, 0] > 0).long()).loss


def test_the_error_names_the_adapters_and_a_cure_that_runs_as_printed():
    def stopped():
        module = Lora()
        module.net.gradient_checkpointing_enable({"use_reentrant": True})
        module.net.disable_input_require_grads()
        with pytest.raises(keepstep.NoGradientError, match=r"h\.0\.attn\.c_attn\.lora_A") as raised:
            lightning_runs.fit(module, "ddp", [KeepStep()])
        return re.search(r"transformers model: (.*\))", str(raised.value))[1]

    def weights(cure, callbacks):
        torch.manual_seed(0)
        module = Lora()
        if cure:
            eval(f"module.net.{cure}")
        return lightning_runs.fit(module, "ddp", callbacks)

    cure = ranks.run(stopped)[0]
    toy.assert_same(ranks.run(lambda: weights(cure, [KeepStep()])), ranks.run(lambda: weights(None, []))[0])
