"""Measures each remedy's time and peak memory, as ratios to a step with no remedy.

With TEST_DEVICE=simulated it reads that device's counters. Otherwise it takes the time on CPU ranks.
"""

import argparse
import importlib
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# The simulated device must be loaded before torch.
if os.environ.get("TEST_DEVICE") == "simulated":
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
    simcuda = importlib.import_module("support.simcuda")
    simcuda.stay_forkable()

import harness
import peft
import torch
import transformers

from keepstep._step import Plan
from keepstep.loop import Guarded
from support import devices

LAYERS = 8
ROUNDS = 3


class Workload(NamedTuple):
    words: int
    rows: int
    tokens: int
    plans: dict[str, Plan]
    is_checkpointed: bool = False
    has_lora: bool = True


HEAD_PLANS = {
    "none": Plan(),
    "head in 8 chunks": Plan(head_chunks=8),
    "head in 64 chunks": Plan(head_chunks=64),
}
LONG_ROW = Workload(words=32000, rows=1, tokens=1024, plans=HEAD_PLANS, is_checkpointed=True)
WORKLOADS = {
    "many rows": Workload(
        words=1024,
        rows=8,
        tokens=256,
        plans={
            "none": Plan(),
            "recompute half": Plan(recomputed_blocks=LAYERS // 2),
            "recompute all": Plan(recomputed_blocks=LAYERS),
            "split in 2": Plan(microbatch_size=4),
            "split in 4": Plan(microbatch_size=2),
            "offload": Plan(offloads_activations=True),
        },
    ),
    "one long row": LONG_ROW,
    "one long row, all weights train": LONG_ROW._replace(has_lora=False),
}


def build(workload):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "use_cache": False}
    config = transformers.LlamaConfig(vocab_size=workload.words, num_hidden_layers=LAYERS, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if workload.is_checkpointed:
        model.activation_checkpointing_enable()
    if workload.has_lora:
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return model


@contextmanager
def job(engine, workload):
    """Gives a function that brings the engine to rest under a plan, and one that makes a step."""
    harness.keep_freed_memory()
    units = (transformers.models.llama.modeling_llama.LlamaDecoderLayer,)
    model, optimizer = harness.wrap(engine, build(workload), units)
    ids = torch.randint(workload.words, (workload.rows, workload.tokens))
    labels = ids.masked_fill(torch.arange(workload.tokens) < torch.arange(workload.rows)[:, None], -100)
    batch = {"input_ids": ids.to(devices.own()), "labels": labels.to(devices.own())}

    def step():
        guarded.backward(lambda part: model(**part).loss, batch)
        guarded.step()
        if devices.IS_SIMULATED:
            torch.cuda.synchronize()

    def settle(plan):
        ladder.plans["train"] = plan._replace(batch_size=workload.rows)
        step()
        if engine == "zero3" and not devices.IS_SIMULATED:  # It records its order of modules anew.
            for _ in range(5):
                step()

    with Guarded(model, optimizer, auto_microbatch={"grow_after": 10**6}) as guarded:
        ladder = guarded._session._loop.ladder
        yield settle, step


def times(engine, workload):
    found = {name: [] for name in workload.plans}
    with job(engine, workload) as (settle, step):
        for _ in range(ROUNDS):
            for name, plan in workload.plans.items():
                settle(plan)
                found[name].append(harness.seconds(step))
    return {name: f"time x{harness.paired_ratio(own, found['none']):.2f}" for name, own in found.items()}


def peaks(engine, workload):
    """Counts only the memory above what is in use between two steps."""
    on_device = {}
    pinned = {}
    with job(engine, workload) as (settle, step):
        for name, plan in workload.plans.items():
            settle(plan)
            before = simcuda.statistics()
            simcuda.reset_peaks()
            step()
            after = simcuda.statistics()
            on_device[name] = after["peak"] - before["allocated"]
            pinned[name] = after["pinned_peak"] - before["pinned"]
    logits = 4 * workload.rows * workload.tokens * workload.words
    found = {}
    for name, peak in on_device.items():
        found[name] = f"peak x{peak / on_device['none']:.2f}, or {peak / logits:.2f} copies of the logits"
        if workload.plans[name].offloads_activations:
            found[name] += f"; pins {pinned[name] / (on_device['none'] - peak):.2f} of what it frees"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=harness.ENGINES)
    measure = times
    if devices.IS_SIMULATED:
        measure = peaks
    for engine in parser.parse_args().engines:
        for title, workload in WORKLOADS.items():
            print(f"{engine}, {title}")
            for name, figures in harness.on_ranks(measure, engine, workload).items():
                print(f"  {name:20}{figures}", flush=True)


if __name__ == "__main__":
    main()
