"""Measures the remedies for real out-of-memory errors of one GPU, under the transformers Trainer.

Each workload trains with enough memory and without keepstep, and then with `KeepStep()` and a share of the
memory that its steps took. It needs torch, transformers and peft, and about 30 GB on the GPU.
"""

import argparse
import gc
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = [str(ROOT / folder) for folder in ("plugins", "transformers_cb")]
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic matrix products need it.

import peft  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402

from keepstep_transformers import KeepStep  # noqa: E402

WIDTH = 1024
# The limit begins with the second step. All later ones run with the remedies, which ease only after ten.
TIMED_STEPS = 8
COMPARED_STEPS = 3


class ContrastiveTrainer(hf.Trainer):
    """Its loss couples the samples, so it cannot be split."""

    def compute_loss(self, model, inputs, **_):
        pooled = model.model(input_ids=inputs["input_ids"]).last_hidden_state.mean(1)
        return (pooled @ pooled.T / 100).logsumexp(1).mean()


class Workload(NamedTuple):
    room: float  # as a share of what a step takes with no remedy
    rows: int
    tokens: int
    words: int = 2000
    layers: int = 16
    is_checkpointed: bool = True
    has_lora: bool = False
    dropout: float = 0.0
    trainer: type = hf.Trainer


WORKLOADS = {
    "enough": Workload(2.0, rows=8, tokens=1024, is_checkpointed=False, dropout=0.1),
    "recompute": Workload(0.6, rows=8, tokens=1024, is_checkpointed=False, dropout=0.1),
    "head": Workload(0.35, rows=1, tokens=8192, words=128256),
    "head-tight": Workload(0.2, rows=1, tokens=8192, words=128256),
    "head-lora": Workload(0.3, rows=1, tokens=8192, words=128256, has_lora=True),
    "split": Workload(0.6, rows=32, tokens=1024),
    "offload": Workload(0.85, rows=32, tokens=1024, layers=32, trainer=ContrastiveTrainer),
}


class Meter(hf.TrainerCallback):
    """Times each step. After the first, it allows only `room` more bytes than are held between steps."""

    def __init__(self, room):
        self.room = room
        self.seconds = []
        self.start = None
        self.held = None
        self.peak = None

    def on_step_begin(self, *_, **__):
        torch.cuda.synchronize()
        self.start = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)
        if state.global_step == 1:
            torch.cuda.empty_cache()
            self.held = torch.cuda.memory_allocated()
            if self.room:
                allowed = torch.cuda.memory_reserved() + self.room
                torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        if state.global_step == 2:
            torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, *_, **__):
        self.peak = torch.cuda.max_memory_allocated() - self.held
        torch.cuda.set_per_process_memory_fraction(1.0)


class Run(NamedTuple):
    update: torch.Tensor
    peak: int  # bytes above what is held between steps
    second_step: float  # seconds, with the recovery
    later_step: float
    metrics: dict[str, int]


def build(workload):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=workload.words,
        hidden_size=WIDTH,
        intermediate_size=2816,
        num_hidden_layers=workload.layers,
        num_attention_heads=16,
        max_position_embeddings=workload.tokens,
        attention_dropout=workload.dropout,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = hf.LlamaForCausalLM(config)
    if workload.has_lora:
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return model


def dataset(workload, steps):
    """Rows differ in how many labels they have, so that a wrong weighting shows."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(workload.words, (workload.rows * steps, workload.tokens), generator=generator)
    prompts = torch.randint(workload.tokens // 2, (len(ids), 1), generator=generator)
    labels = ids.masked_fill(torch.arange(workload.tokens) < prompts, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


def trained_weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def train(workload, steps, is_bf16, room):
    gc.collect()
    torch.cuda.empty_cache()
    model = build(workload)
    start = trained_weights(model)
    meter = Meter(room)
    callbacks = [meter]
    if room:
        callbacks.append(KeepStep())
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=workload.rows,
            max_steps=steps,
            optim="sgd",
            learning_rate=0.1,
            gradient_checkpointing=workload.is_checkpointed,
            bf16=is_bf16,
            logging_steps=steps,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = workload.trainer(
            model, arguments, train_dataset=dataset(workload, steps), callbacks=callbacks
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    metrics = {}
    for entry in trainer.state.log_history:
        metrics |= {name: int(value) for name, value in entry.items() if name.startswith("keepstep/")}
    later_step = statistics.median(meter.seconds[2:])
    return Run(trained_weights(model) - start, meter.peak, meter.seconds[1], later_step, metrics)


def without_and_with_a_limit(workload, steps, is_bf16):
    roomy = train(workload, steps, is_bf16, room=None)
    return roomy, train(workload, steps, is_bf16, room=workload.room * roomy.peak)


def report_costs(workload):
    torch.use_deterministic_algorithms(False)
    roomy, tight = without_and_with_a_limit(workload, TIMED_STEPS, is_bf16=True)
    logits = 4 * workload.rows * workload.tokens * workload.words
    print(f"  {tight.metrics}")
    print(f"  peak x{tight.peak / roomy.peak:.2f}, or {tight.peak / logits:.2f} copies of the logits")
    print(f"  time x{tight.later_step / roomy.later_step:.2f} of {roomy.later_step * 1e3:.0f} ms")
    print(f"  the step with the recovery took {tight.second_step:.1f} s")


def report_distance(workload, is_bf16):
    """With the default kernels, two runs without keepstep would differ too."""
    torch.use_deterministic_algorithms(True)
    roomy, tight = without_and_with_a_limit(workload, COMPARED_STEPS, is_bf16)
    distance = (tight.update - roomy.update).norm() / roomy.update.norm()
    print(f"  bf16={is_bf16}: weights off by {distance:.0e} of the update, with {tight.metrics}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    names = parser.parse_args().workloads
    if torch.cuda.device_count() != 1:
        sys.exit("This benchmark needs one GPU. Choose one with CUDA_VISIBLE_DEVICES.")
    logging.disable(logging.WARNING)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {hf.__version__}")
    for name in names:
        print(name, flush=True)
        report_costs(WORKLOADS[name])
        report_distance(WORKLOADS[name], is_bf16=False)
        report_distance(WORKLOADS[name], is_bf16=True)


if __name__ == "__main__":
    main()
