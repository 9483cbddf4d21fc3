"""LayerDrop under Lockstep, against running every layer and discarding what is dropped."""

import random
import sys

import harness
import torch

from keepstep.loop import Guarded
from memory_limit import return_large_blocks
from support import ranks

ROWS, WARM_UP, STEPS = 512, 8, 20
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
        self.rate, self.discards, self.random = rate, discards, random.Random(ranks.rank())

    def forward(self, x):
        for block in self.blocks:
            if self.random.random() >= self.rate:
                x = block(x)
            elif self.discards:
                x = x + 0 * block(x)  # tied to the loss, or the ranks' backward passes would differ
        return x.square().mean()


def time_ratio(engine, rate):
    batch, times = torch.randn(ROWS, 256), ([], [])
    stock, ours = (harness.wrap(engine, Dropping(rate, discards)) for discards in (True, False))
    with Guarded(*ours, **ONLY_LOCKSTEP) as guarded:
        for _ in range(WARM_UP + STEPS):
            with harness.unobserved(guarded):
                times[0].append(harness.seconds(harness.plain_step, *stock, batch))
            times[1].append(harness.seconds(harness.guarded_step, guarded, *ours, batch))
    return harness.paired_ratio(times[1][WARM_UP:], times[0][WARM_UP:])


def peak_megabytes(engine, rate, discards):
    return_large_blocks()
    batch, (model, optimizer) = torch.randn(ROWS, 256), harness.wrap(engine, Dropping(rate, discards))
    with Guarded(model, optimizer, **ONLY_LOCKSTEP, lockstep=not discards) as guarded:
        start = harness.megabytes()
        harness.reset_peak()
        for _ in range(WARM_UP):
            harness.guarded_step(guarded, model, optimizer, batch)
        return harness.megabytes("VmHWM") - start


if __name__ == "__main__":
    print("engine  rate  time   peak memory")
    for engine in sys.argv[1:] or harness.ENGINES:
        for rate in (0.1, 0.5):
            stock, ours = (
                harness.on_ranks(peak_megabytes, engine, rate, discards) for discards in (True, False)
            )
            print(
                f"{engine:8}{rate:<6}{harness.on_ranks(time_ratio, engine, rate):<7.2f}{ours / stock:.2f}",
                flush=True,
            )
