"""What AutoMicrobatch costs: exchanges on a healthy step, the time of a recovery, and host memory."""

import ctypes
import statistics
import sys

import harness
import torch

from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep.loop import Guarded
from memory_limit import return_large_blocks
from support import ranks

ROWS = 512


def fail_once(block):
    """At the very end of backward on rank 1, so that a whole step is lost."""
    armed = []

    def fail(_):
        if armed and armed.pop() and ranks.rank() == 1:
            raise torch.OutOfMemoryError

    block.linear.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
    return armed


def exchanges(engine, blocks):
    model, optimizer = harness.wrap(engine, harness.Stack(blocks, 8))
    with Guarded(model, optimizer, lockstep=False) as guarded:
        coordinator, counts = guarded._session.coordinator, []
        for _ in range(6):
            harness.guarded_step(guarded, model, optimizer, torch.ones(4, 8))
            counts.append(coordinator.log.vote.account.count)
    return counts[-1] - counts[-2]


def recovery(engine):
    stack, batch = harness.Stack(), torch.randn(ROWS, 256)
    armed, (model, optimizer) = fail_once(stack.blocks[0]), harness.wrap(engine, stack)
    healthy, failing = [], []
    with Guarded(model, optimizer, lockstep=False) as guarded:
        ladder = guarded._session.find(AutoMicrobatch)._ladder
        for _ in range(5):
            ladder.paces.clear()  # Each failure is then answered by a retry, as a run's first is.
            healthy.append(
                min(harness.seconds(harness.guarded_step, guarded, model, optimizer, batch) for _ in range(4))
            )
            armed.append(True)
            failing.append(harness.seconds(harness.guarded_step, guarded, model, optimizer, batch))
    return statistics.median(a / b - 1 for a, b in zip(failing, healthy, strict=True))


def memory_after(engine, fails):
    return_large_blocks()
    stack, batch = harness.Stack(), torch.randn(ROWS, 256)
    armed, (model, optimizer) = fail_once(stack.blocks[0]), harness.wrap(engine, stack)
    with Guarded(model, optimizer, lockstep=False) as guarded:
        armed.append(fails)
        for _ in range(4):
            harness.guarded_step(guarded, model, optimizer, batch)
        ctypes.CDLL(None).malloc_trim(0)
        return harness.megabytes("RssAnon")


def growth(engine):
    model, optimizer = harness.wrap(engine, harness.Stack(2, 8))
    with Guarded(model, optimizer, lockstep=False) as guarded:
        for step in range(2000):
            if step == 1000:
                before = harness.megabytes("RssAnon")
            harness.guarded_step(guarded, model, optimizer, torch.ones(4, 8))
        return harness.megabytes("RssAnon") / before


if __name__ == "__main__":
    print("engine  exchanges at 2, 20 blocks  recovery, in steps  memory after it  memory over 1,000 steps")
    for engine in sys.argv[1:] or harness.ENGINES:
        counts = [harness.on_ranks(exchanges, engine, blocks) for blocks in (2, 20)]
        after = harness.on_ranks(memory_after, engine, True) / harness.on_ranks(memory_after, engine, False)
        steps, grown = harness.on_ranks(recovery, engine), harness.on_ranks(growth, engine)
        print(f"{engine:8}{counts!s:27}{steps:<20.2f}{after:<17.3f}{grown:.3f}", flush=True)
