"""A pretrained model starts in eval, and generate() is usually preceded by eval()."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model

from keepstep.loop import Guarded
from keepstep_lightning import TrainMode
from support import lightning_runs, ranks


class Lora(lightning_runs.Module):
    def __init__(self):
        super().__init__()
        config = GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2, n_positions=16, eos_token_id=None)
        self.teacher = GPT2LMHeadModel(config).eval().requires_grad_(False)
        student = GPT2LMHeadModel(config).eval()
        student.gradient_checkpointing_enable()
        self.net = get_peft_model(student, LoraConfig(lora_dropout=0.1, fan_in_fan_out=True))
        self.seen = []
        dropout = self.net.transformer.h[0].attn.c_attn.lora_dropout["default"]
        dropout.register_forward_hook(self.note)

    def note(self, dropout, *_):
        if torch.is_grad_enabled():
            self.seen.append((dropout.training, self.teacher.training))

    def training_step(self, x, index):
        ids = (x.abs() * 4).long()
        if index == 1:
            self.net.eval()
            self.net.generate(ids, max_new_tokens=2, min_new_tokens=2)
        return self.net(ids, labels=ids).loss


def modes(engine, *callbacks):
    module = Lora()
    lightning_runs.fit(module, engine, callbacks, steps=3)
    return module.seen


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_dropout_and_checkpointing_are_on_at_every_step(engine):
    recomputed = [(True, False)] * 2
    assert ranks.run(lambda: modes(engine, TrainMode())) == [recomputed * 3] * 2


def test_control_both_are_silently_off():
    # No step is recomputed, and the new LoRA dropout is lost at the first generate().
    assert ranks.run(lambda: modes("zero3")) == [[(True, False), (False, False), (False, False)]] * 2


def test_a_pretrained_encoder_that_is_left_in_eval_wakes_again():
    model = torch.nn.Module()
    model.encoder = GPT2Model(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))
    model.head = torch.nn.Linear(8, 2)
    with Guarded(model) as guarded:
        for _ in range(2):
            guarded.backward(lambda _: sum(each.sum() for each in model.parameters()), torch.zeros(1))
            assert model.encoder.training
            model.encoder.eval()


def test_the_parts_of_a_pretrained_model_wake_unless_they_are_singled_out(tmp_path):
    GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)).save_pretrained(tmp_path)
    model = torch.nn.Module()
    model.taken_out = GPT2LMHeadModel.from_pretrained(tmp_path).transformer.h[0]
    model.asleep = GPT2LMHeadModel.from_pretrained(tmp_path)
    model.awake = GPT2LMHeadModel.from_pretrained(tmp_path).train()
    model.awake.transformer.h[0].eval()
    with Guarded(model) as guarded:
        guarded.backward(lambda _: sum(each.sum() for each in model.parameters()), torch.zeros(1))
    in_eval = {module for module in model.modules() if not module.training}
    assert in_eval == set(model.awake.transformer.h[0].modules())
    assert not model.asleep.use_kernels


def test_kernels_that_were_chosen_for_training_stay_on(tmp_path):
    from kernels import Mode

    GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2)).save_pretrained(tmp_path)
    model = GPT2LMHeadModel.from_pretrained(tmp_path)
    model.set_use_kernels(True, mode=Mode.TRAINING)
    with Guarded(model) as guarded:
        guarded.backward(lambda _: sum(each.sum() for each in model.parameters()), torch.zeros(1))
    assert model.training and model.use_kernels
