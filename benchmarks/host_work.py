"""The CPU time that keepstep's own code takes on the main thread. This is what a GPU user pays."""

import statistics
import sys
import time

import harness
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

from keepstep.loop import Guarded


def per_collective():
    """Microseconds that observing adds to issuing one all-gather, inside an attempt."""
    model, optimizer = harness.wrap("ddp", harness.Stack(1, 8))
    alone = dist.new_group(backend="fake")  # returns at once, as NCCL does to the host
    output, source, found = torch.zeros(128), torch.zeros(64), {False: [], True: []}

    def issue(is_observed):
        start = time.thread_time()
        works = [alone._allgather_base(output, source) for _ in range(200)]
        found[is_observed].append((time.thread_time() - start) / 200 * 1e6)
        works[-1].wait()

    with Guarded(model, optimizer) as guarded:
        for _ in range(30):
            guarded._stage.team.attempt(lambda: issue(True))
            with harness.unobserved(guarded):
                issue(False)
    return statistics.median(a - b for a, b in zip(found[True], found[False], strict=True))


def per_batch(engine, modules, steps):
    """Milliseconds in `backward` and `step` outside the model, its backward and the optimizer."""
    stack = harness.Stack(modules // 2, 4)
    for index in range(0, len(stack.blocks), 20):
        stack.blocks[index].__class__ = Unit
    model, optimizer = harness.wrap(engine, stack, (Unit,))
    inside, found = [], []

    def timed(function):
        def call(*args):
            start = time.thread_time()
            result = function(*args)
            inside.append(time.thread_time() - start)
            return result

        return call

    with Guarded(model, optimizer) as guarded:
        guarded._backward = timed(guarded._backward)
        for _ in range(steps):
            inside.clear()
            start = time.thread_time()
            guarded.backward(timed(model), torch.ones(2, 4))
            found.append((time.thread_time() - start - sum(inside)) * 1e3)
            guarded.step()
    return statistics.median(found[-5:])


class Unit(harness.Block):
    pass


if __name__ == "__main__":
    print(f"per collective: {harness.on_ranks(per_collective):.1f} us")
    print("engine  ms per batch at 100 modules, after 10 and 100 steps, and at 1,000 modules")
    for engine in sys.argv[1:] or harness.ENGINES[:3]:
        found = [harness.on_ranks(per_batch, engine, *size) for size in [(100, 10), (100, 100), (1000, 10)]]
        print(f"{engine:8}" + "".join(f"{value:<8.2f}" for value in found), flush=True)
