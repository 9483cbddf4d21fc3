"""The CPU time that keepstep's own code takes on the main thread. This is what a GPU user pays."""

import argparse
import collections
import contextlib
import signal
import statistics
import time

import harness
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

from keepstep._frames import outwards, package
from keepstep.loop import Guarded

SAMPLES = 32


def per_collective():
    """Microseconds added to issuing one all-gather inside an attempt, least and median.

    By keepstep, and by a Python kernel that does nothing.
    """
    model, optimizer = harness.wrap("ddp", harness.Stack(1, 8))
    alone = dist.new_group(backend="fake")  # returns at once, as NCCL does to the host
    output, source, found = torch.zeros(128), torch.zeros(64), collections.defaultdict(list)

    def issue(arm):
        start = time.thread_time()
        for _ in range(200):
            alone._allgather_base(output, source)
        found[arm].append((time.thread_time() - start) / 200 * 1e6)

    with Guarded(model, optimizer) as guarded:
        for _ in range(400):
            guarded._session.coordinator.attempt(lambda: issue("keepstep"))
            with harness.unobserved(guarded):
                issue("bare")
                with empty_kernel():
                    issue("an empty kernel")
    bare = found.pop("bare")
    return {arm: [pick(us) - pick(bare) for pick in (min, statistics.median)] for arm, us in found.items()}


@contextlib.contextmanager
def empty_kernel():
    redispatch = torch.ops.c10d._allgather_base_.default._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.impl(
            "_allgather_base_",
            lambda keys, *args: redispatch(keys & below, *args),
            "BackendSelect",
            with_keyset=True,
        )
        yield


class Profile(collections.Counter):
    """Samples the main thread's CPU time by keepstep's innermost function, outside the model."""

    def __enter__(self):
        self._is_on = True
        signal.signal(signal.SIGALRM, self._sample)
        self._arm()

    def __exit__(self, *_):
        self._is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _arm(self):
        """One alarm at a time, as a sample can take longer than the interval."""
        self._last = time.thread_time()
        signal.setitimer(signal.ITIMER_REAL, 1e-4 * self._is_on)

    def _sample(self, _, innermost):
        spent, frames = time.thread_time() - self._last, list(outwards(innermost))
        if not any(frame.f_code.co_name == "timed_call" for frame in frames):
            own = (f for f in frames if package(f) == "keepstep" and f.f_code.co_name != "read_all")
            self[next((f.f_code.co_qualname.partition(".<")[0] for f in own), "elsewhere")] += spent
        self._arm()


def hot_spots(engine):
    """The costliest functions of a batch at 1,000 modules, with their shares."""
    per_batch(engine, 1000, 10, profile := Profile())
    return [(name, spent / profile.total()) for name, spent in profile.most_common(12)]


def per_batch(engine, modules, steps, profile=None):
    """Milliseconds in `backward` outside the model and its backward pass: least and median, after `steps`."""
    stack = harness.Stack(modules // 2, 4)
    for index in range(0, len(stack.blocks), 20):
        stack.blocks[index].__class__ = Unit
    model, optimizer = harness.wrap(engine, stack, (Unit,))
    inside, found, losses = [], [], []

    def timed(function):
        def timed_call(*args):
            start = time.thread_time()
            result = function(*args)
            _tidy_heap()
            inside.append(time.thread_time() - start)
            return result

        return timed_call

    @timed
    def forward(batch):
        losses.append(model(batch))  # freeing its graph is the model's cost, so that waits
        return losses[-1]

    owner = type(model) if model is optimizer else torch.Tensor
    owner.backward = timed(owner.backward)
    with Guarded(model, optimizer) as guarded:
        for step in range(steps + SAMPLES):
            inside.clear()
            losses.clear()
            _tidy_heap()
            start = time.thread_time()
            with profile if profile is not None and step >= steps else contextlib.nullcontext():
                guarded.backward(forward, torch.ones(2, 4))
            found.append((time.thread_time() - start - sum(inside)) * 1e3)
            guarded.step()
    return min(found[steps:]), statistics.median(found[steps:])


def _tidy_heap():
    """glibc merges the small blocks that the model has freed at the next large request, whoever makes it."""
    bytearray(2**13)


class Unit(harness.Block):
    pass


def print_profiles(engines):
    for engine in engines:
        shares = (f"{name} {share:.0%}" for name, share in harness.on_ranks(hot_spots, engine))
        print(f"{engine}: {', '.join(shares)}", flush=True)


def print_times(engines):
    for arm, (least, median) in harness.on_ranks(per_collective).items():
        print(f"per collective, {arm}: least {least:.1f} us, median {median:.1f} us")
    print(
        "engine  ms per batch, least (median), at 100 modules, after 10 and 100 steps, and at 1,000 modules"
    )
    for engine in engines:
        found = [harness.on_ranks(per_batch, engine, *size) for size in [(100, 10), (100, 100), (1000, 10)]]
        print(
            f"{engine:8}" + "".join(f"{least:.2f} ({median:.2f})   " for least, median in found), flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=harness.ENGINES)
    parser.add_argument("--profile", action="store_true", help="where a batch's time goes")
    options = parser.parse_args()
    (print_profiles if options.profile else print_times)(options.engines)
