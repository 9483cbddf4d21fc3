"""What the benchmarks share: the workload, forked ranks pinned to cores, and paired timing.

A benchmark imports this module first, because it sets the path and the threads before torch is loaded.
"""

import ctypes
import os
import signal
import statistics
import sys
import time
from pathlib import Path

os.environ.update(
    OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", KEEPSTEP="off", TOKENIZERS_PARALLELISM="false"
)
sys.path += [
    str(Path(__file__).resolve().parent.parent / folder) for folder in ("tests", "examples", "scripts")
]

import contextlib
import logging

import torch
from torch import nn

import on_cpu
from support import devices, engines, ranks

with contextlib.suppress(ImportError):
    if not devices.IS_SIMULATED:
        on_cpu.import_deepspeed()
    # `deepspeed.initialize` would otherwise import this again on each rank.
    import torch._inductor.compile_fx
logging.disable(logging.WARNING)

DEADLINE = 1800
ENGINES = ["ddp", "fsdp1", "fsdp2", "zero3"]
# These are DeepSpeed's defaults, but with buckets that suit a model of a few million parameters.
ZERO = {
    "reduce_bucket_size": 10**6,
    "stage3_prefetch_bucket_size": 10**6,
    "allgather_bucket_size": 10**7,
    "stage3_param_persistence_threshold": 10**4,
    "stage3_max_reuse_distance": 10**9,
}
# These come from <sys/prctl.h> and <malloc.h>.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


class Block(nn.Module):
    _fsdp_wrap = True

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Stack(nn.Module):
    def __init__(self, blocks=24, width=256):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def wrap(engine, model, units=(Block,), **options):
    """Returns the wrapped model and its optimizer. Under DeepSpeed, the engine is both."""
    if engine.startswith("zero"):
        options |= ZERO
    return engines.wrap(engine, model, units, optimizer=sgd, **options)


def sgd(parameters):
    return torch.optim.SGD([parameter for parameter in parameters if parameter.requires_grad], lr=1e-6)


def plain_step(model, optimizer, batch):
    loss = model(batch)
    if model is optimizer:
        model.backward(loss)
    else:
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def guarded_step(guarded, model, optimizer, batch):
    guarded.backward(model, batch)
    optimizer.step()
    optimizer.zero_grad()


def seconds(function, *arguments):
    """Times a call that all ranks start together."""
    torch.distributed.barrier()
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def paired_ratio(times, baseline):
    """Compares each time with its neighbour in the baseline, so that a drift of the machine cancels."""
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))


def megabytes(field="VmRSS"):
    status = Path("/proc/self/status").read_text()
    kilobytes = status.partition(f"{field}:")[2].split()[0]
    return int(kilobytes) / 1024


def keep_freed_memory():
    """Makes glibc keep what is freed, as a GPU's allocator does.

    Page faults would otherwise differ by tens of percent between equal jobs.
    """
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def reset_peak():
    """Makes `megabytes("VmHWM")` count from now."""
    Path("/proc/self/clear_refs").write_text("5")


def on_ranks(function, *arguments, world=2):
    """Runs the function on forked ranks, each pinned to a core, and returns rank 0's result."""

    def pinned():
        # The parent may itself be a forked job, which can be killed before it has ended its ranks.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[ranks.rank() % len(cores)]})
        # gloo's threads share the rank's core, and would otherwise preempt it at every wake-up.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return function(*arguments)

    return ranks.run(pinned, world, deadline=DEADLINE)[0]


@contextlib.contextmanager
def unobserved(guarded):
    """Takes keepstep's kernels off the collectives, so that an unguarded step pays nothing."""
    interceptor = guarded._session.ranks.coordinator.interceptor
    checks = interceptor.before
    interceptor.uninstall()
    try:
        yield
    finally:
        interceptor.install()
        interceptor.before = checks
