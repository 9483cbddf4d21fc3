"""The CPU time that keepstep's own code takes on the main thread. This is what a GPU user pays."""

import statistics
import sys
import time

import harness
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

from keepstep.loop import Guarded

SAMPLES = 32


def per_collective():
    """Microseconds that observing adds to issuing one all-gather inside an attempt: least and median."""
    model, optimizer = harness.wrap("ddp", harness.Stack(1, 8))
    alone = dist.new_group(backend="fake")  # returns at once, as NCCL does to the host
    output, source, found = torch.zeros(128), torch.zeros(64), {False: [], True: []}

    def issue(is_observed):
        start = time.thread_time()
        for _ in range(200):
            alone._allgather_base(output, source)
        found[is_observed].append((time.thread_time() - start) / 200 * 1e6)

    with Guarded(model, optimizer) as guarded:
        for _ in range(400):
            guarded._session.coordinator.attempt(lambda: issue(True))
            with harness.unobserved(guarded):
                issue(False)
    return [pick(found[True]) - pick(found[False]) for pick in (min, statistics.median)]


def per_batch(engine, modules, steps):
    """Milliseconds in `backward` outside the model and its backward pass: least and median, after `steps`."""
    stack = harness.Stack(modules // 2, 4)
    for index in range(0, len(stack.blocks), 20):
        stack.blocks[index].__class__ = Unit
    model, optimizer = harness.wrap(engine, stack, (Unit,))
    inside, found, losses = [], [], []

    def timed(function):
        def call(*args):
            start = time.thread_time()
            result = function(*args)
            _tidy_heap()
            inside.append(time.thread_time() - start)
            return result

        return call

    @timed
    def forward(batch):
        losses.append(model(batch))  # freeing its graph is the model's cost, so that waits
        return losses[-1]

    owner = type(model) if model is optimizer else torch.Tensor
    owner.backward = timed(owner.backward)
    with Guarded(model, optimizer) as guarded:
        for _ in range(steps + SAMPLES):
            inside.clear()
            losses.clear()
            _tidy_heap()
            start = time.thread_time()
            guarded.backward(forward, torch.ones(2, 4))
            found.append((time.thread_time() - start - sum(inside)) * 1e3)
            guarded.step()
    return min(found[steps:]), statistics.median(found[steps:])


def _tidy_heap():
    """glibc merges the small blocks that the model has freed at the next large request, whoever makes it."""
    bytearray(2**13)


class Unit(harness.Block):
    pass


if __name__ == "__main__":
    print("per collective: least {:.1f} us, median {:.1f} us".format(*harness.on_ranks(per_collective)))
    print(
        "engine  ms per batch, least (median), at 100 modules, after 10 and 100 steps, and at 1,000 modules"
    )
    for engine in sys.argv[1:] or harness.ENGINES:
        found = [harness.on_ranks(per_batch, engine, *size) for size in [(100, 10), (100, 100), (1000, 10)]]
        print(
            f"{engine:8}" + "".join(f"{least:.2f} ({median:.2f})   " for least, median in found), flush=True
        )
