"""Compares LayerDrop under Lockstep with running every layer and discarding what is dropped."""

import argparse
import random

import harness
import torch

from keepstep.loop import Guarded
from memory_limit import return_large_blocks
from support import ranks

ROWS = 512
WARM_UP = 8
STEPS = 20
ONLY_LOCKSTEP = {
    "train_mode": False,
    "loss_cycle_guard": False,
    "auto_microbatch": False,
    "parameter_guard": False,
    "hang_report": False,
}


class Dropping(harness.Stack):
    def __init__(self, rate, discards):
        super().__init__()
        self.rate = rate
        self.discards = discards
        self.random = random.Random(ranks.rank())

    def forward(self, x):
        for block in self.blocks:
            if self.random.random() >= self.rate:
                x = block(x)
            elif self.discards:
                # The block stays tied to the loss, or the ranks' backward passes would differ.
                x = x + 0 * block(x)
        return x.square().mean()


def time_ratio(engine, rate):
    batch = torch.randn(ROWS, 256)
    discarding = harness.wrap(engine, Dropping(rate, discards=True))
    skipping = harness.wrap(engine, Dropping(rate, discards=False))
    discarding_times = []
    skipping_times = []
    with Guarded(*skipping, **ONLY_LOCKSTEP) as guarded:
        for _ in range(WARM_UP + STEPS):
            with harness.unobserved(guarded):
                discarding_times.append(harness.seconds(harness.plain_step, *discarding, batch))
            skipping_times.append(harness.seconds(harness.guarded_step, guarded, *skipping, batch))
    return harness.paired_ratio(skipping_times[WARM_UP:], discarding_times[WARM_UP:])


def peak_megabytes(engine, rate, discards):
    return_large_blocks()
    batch = torch.randn(ROWS, 256)
    model, optimizer = harness.wrap(engine, Dropping(rate, discards))
    with Guarded(model, optimizer, **ONLY_LOCKSTEP, lockstep=not discards) as guarded:
        start = harness.megabytes()
        harness.reset_peak()
        for _ in range(WARM_UP):
            harness.guarded_step(guarded, model, optimizer, batch)
        return harness.megabytes("VmHWM") - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=harness.ENGINES)
    engines = parser.parse_args().engines
    print("engine  rate  time   peak memory")
    for engine in engines:
        for rate in (0.1, 0.5):
            discarding_peak = harness.on_ranks(peak_megabytes, engine, rate, True)
            skipping_peak = harness.on_ranks(peak_megabytes, engine, rate, False)
            time = harness.on_ranks(time_ratio, engine, rate)
            print(f"{engine:8}{rate:<6}{time:<7.2f}{skipping_peak / discarding_peak:.2f}", flush=True)


if __name__ == "__main__":
    main()
