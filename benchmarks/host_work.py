"""Measures the CPU time that keepstep's own code takes on the main thread. This is what a GPU user pays."""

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
CALLS_IN_A_SAMPLE = 200
SECONDS_BETWEEN_ALARMS = 1e-4


class Unit(harness.Block):
    """A block that the engine shards by itself."""


def per_collective():
    """Returns the microseconds that are added to issuing one all-gather inside an attempt.

    It gives the least and the median, for keepstep and for a Python kernel that does nothing.
    """
    model, optimizer = harness.wrap("ddp", harness.Stack(1, 8))
    # This backend returns at once, as NCCL does to the host.
    group = dist.new_group(backend="fake")
    output = torch.zeros(128)
    source = torch.zeros(64)
    microseconds = collections.defaultdict(list)

    def issue(arm):
        start = time.thread_time()
        for _ in range(CALLS_IN_A_SAMPLE):
            group._allgather_base(output, source)
        microseconds[arm].append((time.thread_time() - start) / CALLS_IN_A_SAMPLE * 1e6)

    with Guarded(model, optimizer) as guarded:
        for _ in range(400):
            guarded._session.ranks.coordinator.attempt(lambda: issue("keepstep"))
            with harness.unobserved(guarded):
                issue("bare")
                with empty_kernel():
                    issue("an empty kernel")
    bare = microseconds.pop("bare")
    added = {}
    for arm, times in microseconds.items():
        added[arm] = (min(times) - min(bare), statistics.median(times) - statistics.median(bare))
    return added


@contextlib.contextmanager
def empty_kernel():
    """Sends each all-gather through Python and does nothing more. No observer can cost less."""
    redispatch = torch.ops.c10d._allgather_base_.default._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys, *args):
        return redispatch(keys & below, *args)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.impl("_allgather_base_", kernel, "BackendSelect", with_keyset=True)
        yield


class Profile:
    """Samples the main thread's CPU time outside the model, by keepstep's innermost function."""

    def __init__(self):
        self.seconds = collections.Counter()
        self._is_on = False
        self._last = 0.0

    def __enter__(self):
        self._is_on = True
        signal.signal(signal.SIGALRM, self._sample)
        self._arm()

    def __exit__(self, *_):
        self._is_on = False
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _arm(self):
        """Sets one alarm at a time, because a sample can take longer than the interval."""
        self._last = time.thread_time()
        if self._is_on:
            signal.setitimer(signal.ITIMER_REAL, SECONDS_BETWEEN_ALARMS)

    def _sample(self, _, innermost):
        spent = time.thread_time() - self._last
        frames = list(outwards(innermost))
        is_in_model = any(frame.f_code.co_name == "timed_call" for frame in frames)
        if not is_in_model:
            self.seconds[keepsteps_function(frames)] += spent
        self._arm()


def keepsteps_function(frames):
    """Names the innermost function of keepstep. `read_all` has many callers, so its time is theirs."""
    for frame in frames:
        if package(frame) == "keepstep" and frame.f_code.co_name != "read_all":
            return frame.f_code.co_qualname.partition(".<")[0]
    return "elsewhere"


def hot_spots(engine):
    """Returns the costliest functions of a batch at 1,000 modules, with their shares."""
    profile = Profile()
    per_batch(engine, 1000, 10, profile)
    total = profile.seconds.total()
    return [(name, spent / total) for name, spent in profile.seconds.most_common(12)]


def per_batch(engine, modules, warm_up, profile=None):
    """Returns the least and the median milliseconds in `Guarded.backward` that are not the model's own."""
    stack = harness.Stack(modules // 2, 4)
    for index in range(0, len(stack.blocks), 20):
        stack.blocks[index].__class__ = Unit
    model, optimizer = harness.wrap(engine, stack, (Unit,))
    seconds_in_model = []
    milliseconds = []
    losses = []

    def timed(function):
        def timed_call(*args):
            start = time.thread_time()
            result = function(*args)
            tidy_heap()
            seconds_in_model.append(time.thread_time() - start)
            return result

        return timed_call

    @timed
    def forward(batch):
        # Freeing the graph is the model's cost, so the loss is kept until the clock has stopped.
        losses.append(model(batch))
        return losses[-1]

    if model is optimizer:
        type(model).backward = timed(type(model).backward)
    else:
        torch.Tensor.backward = timed(torch.Tensor.backward)

    with Guarded(model, optimizer) as guarded:
        for step in range(warm_up + SAMPLES):
            profiling = contextlib.nullcontext()
            if profile is not None and step >= warm_up:
                profiling = profile
            seconds_in_model.clear()
            losses.clear()
            tidy_heap()
            start = time.thread_time()
            with profiling:
                guarded.backward(forward, torch.ones(2, 4))
            milliseconds.append((time.thread_time() - start - sum(seconds_in_model)) * 1e3)
            guarded.step()
    return min(milliseconds[warm_up:]), statistics.median(milliseconds[warm_up:])


def tidy_heap():
    """glibc merges the small blocks that the model has freed at the next large request, whoever makes it."""
    bytearray(2**13)


def print_profiles(engines):
    for engine in engines:
        shares = [f"{name} {share:.0%}" for name, share in harness.on_ranks(hot_spots, engine)]
        print(f"{engine}: {', '.join(shares)}", flush=True)


def print_times(engines):
    for arm, (least, median) in harness.on_ranks(per_collective).items():
        print(f"per collective, {arm}: least {least:.1f} us, median {median:.1f} us")
    print(
        "engine  ms per batch, least (median), at 100 modules, after 10 and 100 steps, and at 1,000 modules"
    )
    for engine in engines:
        line = f"{engine:8}"
        for modules, warm_up in [(100, 10), (100, 100), (1000, 10)]:
            least, median = harness.on_ranks(per_batch, engine, modules, warm_up)
            line += f"{least:.2f} ({median:.2f})   "
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=harness.ENGINES)
    parser.add_argument("--profile", action="store_true", help="where a batch's time goes")
    options = parser.parse_args()
    if options.profile:
        print_profiles(options.engines)
    else:
        print_times(options.engines)


if __name__ == "__main__":
    main()
