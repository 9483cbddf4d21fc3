"""Fine-tunes distilgpt2 with LoRA on two ranks under ZeRO-3 or DDP: without keepstep, then with it."""

import argparse
import itertools
import logging
import math
import os
import sys
import warnings
from typing import NamedTuple

# Lightning would discover keepstep in the runs that are meant to be without it.
os.environ.update(KEEPSTEP="off", TOKENIZERS_PARALLELISM="false")

import lightning
import transformers
from huggingface_hub import snapshot_download
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.strategies import DeepSpeedStrategy

import on_cpu
from demo_model import PRETRAINED, FineTune, loader
from keepstep_lightning import KeepStep
from launch import ON_GPUS, launch

STEPS = 8
ENGINES = {"zero3": "ZeRO-3", "ddp": "DDP"}
FAULTS = {
    "cycle": "a loss that holds its model",
    "memory": "a long batch that does not fit on rank 1",
    "layerdrop": "LayerDrop",
}
ZERO = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1_000_000,
        "stage3_prefetch_bucket_size": 5_000_000,
        "stage3_max_reuse_distance": 0,
    },
}


class Trained(NamedTuple):
    losses: list[float]
    update: list[float]


def keepstep():
    """The demo's loss is no stock loss, so a split needs this declaration that it is a mean over tokens."""
    return KeepStep(auto_microbatch={"weight": "tokens"})


def strategy(engine):
    if engine == "ddp":
        return "ddp"
    if ON_GPUS:
        return DeepSpeedStrategy(config=ZERO)
    return on_cpu.DeepSpeedOnCPU(2, config=ZERO)


def train(engine, callbacks, faults, long_step):
    """Runs on each rank. Returns its losses, and the change of the trained weights that it holds."""
    warnings.simplefilter("ignore")
    warnings.filterwarnings("default", "keepstep")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.INFO)
    lightning.seed_everything(0, verbose=False)
    model = FineTune(faults)
    trainer = lightning.Trainer(
        accelerator="cuda" if ON_GPUS else "cpu",
        devices=2,
        strategy=strategy(engine),
        callbacks=callbacks,
        enable_progress_bar=any(isinstance(callback, TQDMProgressBar) for callback in callbacks),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    trainer.fit(model, loader(trainer.global_rank, STEPS, long_step))
    return Trained(model.losses, (model.adapters() - model.start).tolist())


def show(endings):
    for rank, ending in enumerate(endings):
        if ending.finished:
            print(f"  rank {rank}: finished")
        else:
            print(f"  rank {rank}: {ending.result.splitlines()[0][:110]}")


def distance(update, expected):
    """Takes each rank's update of two runs. Returns their distance, as a share of the second."""
    found = list(itertools.chain(*update))
    wanted = list(itertools.chain(*expected))
    return math.dist(found, wanted) / math.hypot(*wanted)


def updates(endings):
    return [ending.result.update for ending in endings]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=list(ENGINES), default="zero3")
    engine = parser.parse_args().engine
    if not ON_GPUS:
        on_cpu.import_deepspeed()
    snapshot_download(PRETRAINED, allow_patterns=["config.json", "model.safetensors", "tokenizer*", "*.txt"])
    hardware = "GPUs" if ON_GPUS else "CPU ranks"
    print(f"LoRA on {PRETRAINED}, {ENGINES[engine]}, two {hardware}.")

    for fault, story in FAULTS.items():
        print(f"\nWithout keepstep, {story}:", flush=True)
        if fault == "memory":
            show(launch(train, engine, [], [fault], 1))
        elif fault == "layerdrop":
            # Both ranks may hang, and then no failure tells when to stop waiting.
            show(launch(train, engine, [], [fault], None, limit=15))
        else:
            show(launch(train, engine, [], [fault], None))

    print("\nWith KeepStep, and all of these at once:", flush=True)
    endings = launch(train, engine, [keepstep(), TQDMProgressBar()], list(FAULTS), STEPS - 2)
    show(endings)
    if not all(ending.finished for ending in endings):
        sys.exit("The guarded run failed.")
    first, second = endings
    losses = [(a + b) / 2 for a, b in zip(first.result.losses, second.result.losses, strict=True)]
    print("  loss:", " ".join(f"{loss:.2f}" for loss in losses))

    print("\nThe same with enough memory:", flush=True)
    roomy = launch(train, engine, [keepstep()], ["cycle", "layerdrop"], STEPS - 2)
    show(roomy)
    share = distance(updates(endings), updates(roomy))
    print(f"\nDistance between the two runs' weights, as a share of their update: {share:.0e}")


if __name__ == "__main__":
    main()
