"""The demo's model: an ordinary LoRA fine-tune, with ordinary mistakes. It knows nothing of keepstep."""

from pathlib import Path

import lightning
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

PRETRAINED = "distilbert/distilgpt2"


class DistillationLoss(nn.Module):
    """Learns the text while it stays near the teacher. It holds its model, as many losses do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        with torch.no_grad():
            taught = self.model.teacher(ids).logits.log_softmax(-1)
        output = self.model.student(ids, labels=ids)
        drift = functional.kl_div(output.logits.log_softmax(-1), taught, log_target=True, reduction="none")
        return output.loss + 0.1 * drift.sum(-1).mean()


class FineTune(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        lora = LoraConfig(r=8, lora_alpha=32, lora_dropout=0.05, fan_in_fan_out=True, task_type="CAUSAL_LM")
        # from_pretrained returns a model in eval mode, and Lightning leaves it so.
        self.student = get_peft_model(AutoModelForCausalLM.from_pretrained(PRETRAINED), lora)
        self.teacher = AutoModelForCausalLM.from_pretrained(PRETRAINED).requires_grad_(False)
        self.loss = DistillationLoss(self)
        self.losses = []

    def training_step(self, ids):
        loss = self.loss(ids)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, output, *_):
        self.losses.append(float(output["loss"]))

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=4e-3)


def loader(rank, steps, batch_size=4, length=16):
    text = Path(__file__).with_name("demo_text.txt").read_text().replace("\n", " ")
    windows = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text).input_ids).unfold(0, length, 1)
    chosen = torch.randint(len(windows), (steps * batch_size,), generator=torch.Generator().manual_seed(rank))
    return torch.utils.data.DataLoader(windows[chosen], batch_size=batch_size)
