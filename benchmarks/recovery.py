"""Measures what AutoMicrobatch costs: exchanges on a healthy step, a recovery's time, and host memory."""

import argparse
import ctypes
import statistics
from functools import partial

import harness
import torch

from keepstep.loop import Guarded
from memory_limit import return_large_blocks
from support import ranks

ROWS = 512


def add_fault(stack):
    """Returns a function after whose call rank 1 runs out of memory once.

    That happens at the very end of backward, so that a whole step is lost.
    """
    pending = []

    def fail(_):
        if pending:
            pending.pop()
            if ranks.rank() == 1:
                raise torch.OutOfMemoryError

    def watch(module, inputs, output):
        output.register_hook(fail)

    def arm():
        pending.append(True)

    stack.blocks[0].linear.register_forward_hook(watch)
    return arm


def exchanges(engine, blocks):
    """Returns the number of votes in a healthy step."""
    model, optimizer = harness.wrap(engine, harness.Stack(blocks, 8))
    with Guarded(model, optimizer, lockstep=False) as guarded:
        coordinator = guarded._session.ranks.coordinator
        counts = []
        for _ in range(6):
            harness.guarded_step(guarded, model, optimizer, torch.ones(4, 8))
            counts.append(coordinator.log.vote_count())
    return counts[-1] - counts[-2]


def recovery(engine):
    """Returns the time that a failure adds, in healthy steps."""
    stack = harness.Stack()
    batch = torch.randn(ROWS, 256)
    arm_fault = add_fault(stack)
    model, optimizer = harness.wrap(engine, stack)
    added = []
    with Guarded(model, optimizer, lockstep=False) as guarded:
        ladder = guarded._session._loop.ladder
        step = partial(harness.guarded_step, guarded, model, optimizer, batch)
        for _ in range(5):
            ladder.paces.clear()  # Each failure is then answered by a retry, as a run's first is.
            healthy = min(harness.seconds(step) for _ in range(4))
            arm_fault()
            added.append(harness.seconds(step) / healthy - 1)
    return statistics.median(added)


def memory_after(engine, fails):
    """Returns the private megabytes after four steps, of which the first may fail."""
    return_large_blocks()
    stack = harness.Stack()
    batch = torch.randn(ROWS, 256)
    arm_fault = add_fault(stack)
    model, optimizer = harness.wrap(engine, stack)
    with Guarded(model, optimizer, lockstep=False) as guarded:
        if fails:
            arm_fault()
        for _ in range(4):
            harness.guarded_step(guarded, model, optimizer, batch)
        ctypes.CDLL(None).malloc_trim(0)
        return harness.megabytes("RssAnon")


def growth(engine):
    """Returns the private memory after 2,000 healthy steps, as a ratio to that after 1,000."""
    model, optimizer = harness.wrap(engine, harness.Stack(2, 8))
    with Guarded(model, optimizer, lockstep=False) as guarded:
        for step in range(2000):
            if step == 1000:
                before = harness.megabytes("RssAnon")
            harness.guarded_step(guarded, model, optimizer, torch.ones(4, 8))
        return harness.megabytes("RssAnon") / before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=harness.ENGINES)
    engines = parser.parse_args().engines
    print("engine  exchanges at 2, 20 blocks  recovery, in steps  memory after it  memory over 1,000 steps")
    for engine in engines:
        counts = [harness.on_ranks(exchanges, engine, blocks) for blocks in (2, 20)]
        after = harness.on_ranks(memory_after, engine, True) / harness.on_ranks(memory_after, engine, False)
        steps = harness.on_ranks(recovery, engine)
        grown = harness.on_ranks(growth, engine)
        print(f"{engine:8}{counts!s:27}{steps:<20.2f}{after:<17.3f}{grown:.3f}", flush=True)


if __name__ == "__main__":
    main()
