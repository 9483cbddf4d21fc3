"""Each remedy's time and peak memory, and the time of a proof, as ratios to a step with no remedy."""

import statistics
import sys
from contextlib import contextmanager

import harness
import peft
import transformers

from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._step.splitting.proof import Proof
from keepstep.loop import Guarded
from support import losses
from support.faults import Memory

LAYERS, ROWS, LENGTH, ROUNDS = 8, 8, 64, 3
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
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "use_cache": False}
    config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=LAYERS, **sizes)
    return peft.get_peft_model(
        transformers.LlamaForCausalLM(config), peft.LoraConfig(target_modules="all-linear")
    )


@contextmanager
def timing_proofs(times):
    prove = Proof.prove
    Proof.prove = lambda *args, **kwargs: times.append(harness.seconds(lambda: prove(*args, **kwargs)))
    try:
        yield
    finally:
        Proof.prove = prove


def measure(engine):
    harness.keep_freed_memory()
    model, optimizer = harness.wrap(
        engine, build(), (transformers.models.llama.modeling_llama.LlamaDecoderLayer,)
    )
    batch, times, proofs = losses.batch(0, rows=ROWS, length=LENGTH), {name: [] for name in REMEDIES}, []

    def step(name):
        size, guard._recomputing.count, guard._offloading.is_on = REMEDIES[name]
        vars(guard.splitting.sizes["train"]).update(value=size, batch=ROWS)
        guarded.backward(lambda b: model(b["ids"], attention_mask=b["mask"], labels=b["labels"]).loss, batch)
        guarded.step()

    def peak(name):
        with Memory() as memory:
            step(name)
        return memory.peak

    with Guarded(model, optimizer, auto_microbatch={"grow_after": 10**6}) as guarded, timing_proofs(proofs):
        guard = guarded._session.find(AutoMicrobatch)
        for _ in range(ROUNDS):
            guard.splitting._findings.clear()
            for name in REMEDIES:
                step(name)  # the first of its kind makes the proof, and the engine learns its order
                times[name].append(harness.seconds(step, name))
        peaks = {name: peak(name) for name in REMEDIES}
    found = {n: (harness.paired_ratio(times[n], times["none"]), peaks[n] / peaks["none"]) for n in REMEDIES}
    return found, statistics.median(proofs) / statistics.median(times["none"])


if __name__ == "__main__":
    for engine in sys.argv[1:] or harness.ENGINES:
        found, proof = harness.on_ranks(measure, engine)
        print(f"{engine}: a proof takes {proof:.1f} steps")
        for name, (time, memory) in found.items():
            print(f"  {name:16}time x{time:.2f}   peak activations x{memory:.2f}", flush=True)
