"""Each remedy's time and peak memory, and the time of a proof, as ratios to a step with no remedy."""

import sys
from contextlib import contextmanager

import harness
import peft
import torch
import transformers

from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._patching import wrapped
from keepstep._step.splitting.proof import Proof
from keepstep.loop import Guarded
from support import losses
from support.faults import Memory

LAYERS, ROWS, ROUNDS = 8, 8, 3
SHORT, LONG = 64, 256  # tokens in a row
# The microbatch size, the recomputed blocks, and whether activations go to the host.
REMEDIES = {
    "none": (None, 0, False),
    "split in 2": (ROWS // 2, 0, False),
    "split in 4": (ROWS // 4, 0, False),
    "recompute half": (None, LAYERS // 2, False),
    "recompute all": (None, LAYERS, False),
    "and offload": (None, LAYERS, True),
}


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "use_cache": False}
    config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=LAYERS, **sizes)
    return peft.get_peft_model(
        transformers.LlamaForCausalLM(config), peft.LoraConfig(target_modules="all-linear")
    )


@contextmanager
def job(engine, length):
    """The guard, a function that runs a step with a remedy, and one that times it once it has settled."""
    harness.keep_freed_memory()
    model, optimizer = harness.wrap(
        engine, build(), (transformers.models.llama.modeling_llama.LlamaDecoderLayer,)
    )
    batch = losses.batch(0, rows=ROWS, length=length)

    def step(name):
        size, guard._recomputing.count, guard._offloading.is_on = REMEDIES[name]
        vars(guard.splitting.sizes["train"]).update(value=size, batch=ROWS)
        guarded.backward(lambda b: model(b["ids"], attention_mask=b["mask"], labels=b["labels"]).loss, batch)
        guarded.step()

    def settled_seconds(name):
        for _ in range(6 if engine == "zero3" else 1):  # ZeRO-3 records its order of modules anew
            step(name)
        return harness.seconds(step, name)

    with Guarded(model, optimizer, auto_microbatch={"grow_after": 10**6}) as guarded:
        guard = guarded._session.find(AutoMicrobatch)
        guard.splitting.end = lambda _: None  # so that no later proof falls due in a timed step
        yield guard, step, settled_seconds


def remedies(engine):
    times, peaks = {name: [] for name in REMEDIES}, {}
    with job(engine, LONG) as (_, step, settled_seconds):
        for name in [*REMEDIES] * ROUNDS:
            times[name].append(settled_seconds(name))
        for name in REMEDIES:
            with Memory() as memory:
                step(name)
            peaks[name] = memory.peak
    return {n: (harness.paired_ratio(times[n], times["none"]), peaks[n] / peaks["none"]) for n in REMEDIES}


def proof(engine, length):
    steps, proofs = [], []

    def timed(prove, *args, **kwargs):
        proofs.append(harness.seconds(lambda: prove(*args, **kwargs)))

    with job(engine, length) as (guard, step, settled_seconds), wrapped(Proof, "prove", timed):
        for _ in range(ROUNDS):
            steps.append(settled_seconds("none"))
            guard.splitting._findings.clear()
            step("split in 2")
    return harness.paired_ratio(proofs, steps)


if __name__ == "__main__":
    for engine in sys.argv[1:] or harness.ENGINES:
        short, long = (harness.on_ranks(proof, engine, length) for length in (SHORT, LONG))
        print(f"{engine}: a proof takes {long:.1f} steps at {LONG} tokens, and {short:.1f} at {SHORT}")
        for name, (time, memory) in harness.on_ranks(remedies, engine).items():
            print(f"  {name:16}time x{time:.2f}   peak activations x{memory:.2f}", flush=True)
