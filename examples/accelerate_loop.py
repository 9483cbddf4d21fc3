"""A script in the style of transformers' run_clm_no_trainer.py, which fine-tunes distilgpt2.

accelerate launch --multi_gpu --num_processes 2 examples/accelerate_loop.py

With no GPU, set ACCELERATE_USE_CPU=1, and the same command starts two CPU ranks.
The last rank has room for two rows. The lines that differ from the stock script are marked.
"""

import argparse
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

from keepstep.loop import Guarded

PRETRAINED = "distilbert/distilgpt2"
LENGTH = 8


def load_rows(count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = tokenizer(Path(__file__).with_name("demo_text.txt").read_text())["input_ids"]
    rows = torch.tensor((tokens * count)[: count * LENGTH]).view(count, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def have_room_for_two_rows(block, inputs):
    if torch.is_grad_enabled() and len(inputs[0]) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory. (raised by the example)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--save", help="a folder for the checkpoint")
    parser.add_argument("--resume", help="a folder that --save has written")
    arguments = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED).train()
    model.transformer.wte.requires_grad_(False)
    if accelerator.is_last_process:
        model.transformer.h[-1].register_forward_pre_hook(have_room_for_two_rows)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-5)
    scheduler = transformers.get_scheduler("linear", optimizer, num_warmup_steps=0, num_training_steps=100)
    loader = DataLoader(load_rows(arguments.rows), batch_size=4, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if arguments.resume:
        accelerator.load_state(arguments.resume)

    with Guarded(model, optimizer, accelerator=accelerator) as guarded:  # new
        for batch in guarded.batches(loader, epoch=0):  # was: for batch in loader
            with accelerator.accumulate(model):
                outputs = guarded.backward(lambda batch: model(**batch), batch)  # was: forward and backward
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            accelerator.print(f"loss {accelerator.reduce(outputs.loss, 'mean'):.3f}")
        if arguments.save:
            accelerator.save_state(arguments.save)
    accelerator.end_training()
