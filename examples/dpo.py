"""TRL's DPOTrainer on distilgpt2 under FSDP2, with a reference model that is sharded too.

torchrun --standalone --nproc-per-node 2 examples/dpo.py

Rank 1 has room for one pair. The batch is split, and TRL's metrics count each pair once.
"""

import argparse
import os
import tempfile

import torch
import transformers
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import transformers_on_cpu
from keepstep_transformers import KeepStep

PRETRAINED = "distilbert/distilgpt2"
PREFERENCES = {
    "prompt": [
        "The job hangs, so",
        "One rank ran out of memory, so",
        "The loss is NaN, so",
        "A rank died, so",
    ],
    "chosen": [
        " look at each stack.",
        " redo the batch in parts.",
        " find the first bad batch.",
        " read dmesg.",
    ],
    "rejected": [" wait all night.", " skip it and say nothing.", " hope.", " restart from the first step."],
}


def have_room_for_one_pair(block, inputs):
    if torch.is_grad_enabled() and len(inputs[0]) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory. (raised by the example)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="?", type=int, default=3)
    steps = parser.parse_args().steps
    cpu_arguments = transformers_on_cpu.arguments()
    if cpu_arguments:
        transformers_on_cpu.allow_fsdp()
    with tempfile.TemporaryDirectory() as folder:
        arguments = DPOConfig(
            folder,
            fsdp=True,
            fsdp_config={"version": 2},
            per_device_train_batch_size=2,
            logging_steps=1,
            max_steps=steps,
            learning_rate=1e-5,
            optim="adamw_torch",
            activation_checkpointing=False,
            save_strategy="no",
            report_to=[],
            **cpu_arguments,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
        reference = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
        if os.environ["RANK"] == "1":
            model.transformer.h[3].mlp.register_forward_pre_hook(have_room_for_one_pair)
        rows = Dataset.from_dict(PREFERENCES)
        trainer = DPOTrainer(model, reference, arguments, train_dataset=rows, callbacks=[KeepStep()])
        trainer.train()
