"""The demo's model: an ordinary LoRA fine-tune, with ordinary mistakes. It knows nothing of keepstep."""

import contextlib
import random
import types
from pathlib import Path

import lightning
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from memory_limit import headroom

PRETRAINED = "distilbert/distilgpt2"
# With dropout, a split batch would draw other masks, and two runs could not be compared.
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
LENGTH = 16
LONG_LENGTH = 192
# Rank 1 has this much left for the long batch, as if another process had taken the rest.
HEADROOM_MB = 1000


class DistillationLoss(nn.Module):
    """Learns the text while it stays near the teacher. It holds its model, as many losses do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, labels):
        with torch.no_grad():
            taught = self.model.teacher(ids).logits.log_softmax(-1)
        output = self.model.student(ids, labels=labels)
        drift = functional.kl_div(output.logits.log_softmax(-1), taught, log_target=True, reduction="none")
        is_predicted = labels[:, 1:] != -100
        return output.loss + 0.1 * drift.sum(-1)[:, :-1][is_predicted].mean()


class LayerDrop(nn.ModuleList):
    """Skips the last block at random in training. Each rank draws for itself."""

    def __iter__(self):
        blocks = list(super().__iter__())
        if self.training and random.random() < 0.25:
            blocks.pop()
        return iter(blocks)


class FineTune(lightning.LightningModule):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults
        self.limit = contextlib.ExitStack()
        lora = LoraConfig(r=8, lora_alpha=32, fan_in_fan_out=True, task_type="CAUSAL_LM")
        # from_pretrained returns a model in eval mode, and Lightning leaves it so.
        self.student = get_peft_model(AutoModelForCausalLM.from_pretrained(PRETRAINED, **NO_DROPOUT), lora)
        self.teacher = AutoModelForCausalLM.from_pretrained(PRETRAINED).requires_grad_(False)
        if "layerdrop" in faults:
            blocks = self.student.base_model.model.transformer.h
            self.student.base_model.model.transformer.h = LayerDrop(blocks)
        if "cycle" in faults:
            self.loss = DistillationLoss(self)
        else:
            self.loss = DistillationLoss(types.SimpleNamespace(student=self.student, teacher=self.teacher))
        self.losses = []
        self.start = None

    def on_train_start(self):
        random.seed(self.global_rank)
        self.start = self.adapters()

    def adapters(self):
        """Returns what this rank holds of the weights that train. Under ZeRO-3 that is its shard."""
        shares = [getattr(p, "ds_tensor", p) for p in self.parameters() if p.requires_grad]
        return torch.cat([share.detach().flatten().cpu() for share in shares])

    def training_step(self, batch):
        loss = self.loss(**batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_start(self, batch, _):
        if "memory" in self.faults and batch["ids"].shape[1] > LENGTH and self.global_rank == 1:
            self.limit.enter_context(headroom(HEADROOM_MB, self.device))

    def on_train_batch_end(self, output, *_):
        self.limit.close()
        self.losses.append(float(output["loss"]))

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=4e-3)


def loader(rank, steps, long_step, batch_size=4):
    """Gives short excerpts of the text, and at `long_step` long ones. Each starts with an unlearnt prompt."""
    text = Path(__file__).with_name("demo_text.txt").read_text().replace("\n", " ")
    ids = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(f"{text} {text}").input_ids)
    generator = torch.Generator().manual_seed(rank)
    batches = []
    for step in range(steps):
        length = LENGTH
        if step == long_step:
            length = LONG_LENGTH
        excerpts = ids.unfold(0, length, 1)
        rows = excerpts[torch.randint(len(excerpts), (batch_size,), generator=generator)]
        prompts = torch.randint(length - 4, (batch_size, 1), generator=generator)
        batches.append({"ids": rows, "labels": rows.masked_fill(torch.arange(length) < prompts, -100)})
    return torch.utils.data.DataLoader(batches, batch_size=None)
