"""Runs keepstep's faults on NCCL ranks, or on gloo ranks if there is no GPU, and prints a table.

It uses the interpreter that starts it, which needs torch. It installs nothing and needs no network.
"""

import argparse
import importlib.metadata
import itertools
import multiprocessing
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [
    str(ROOT / folder) for folder in ("plugins", "lightning_cb", "transformers_cb", "tests", "examples")
]
# The ranks are forked, so this process must ask about GPUs without starting CUDA.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1", KEEPSTEP="off")

import torch  # noqa: E402

from cases import CASES, verdict  # noqa: E402
from loops import ENGINES, LOOPS, train  # noqa: E402
from placement import Placement  # noqa: E402
from step_time import step_time  # noqa: E402
from support import ranks  # noqa: E402

SECONDS_FOR_A_CASE, SECONDS_IN_ALL = 60, 540
STEP_TIME = "step-time"
STARTED = time.monotonic()


def parse():
    parser = argparse.ArgumentParser(prog="python scripts/gpu_check", description=__doc__)
    for name, choices in (("loops", LOOPS), ("engines", ENGINES), ("cases", [*CASES, STEP_TIME])):
        parser.add_argument(f"--{name}", nargs="+", type=str.lower, choices=choices, default=list(choices))
    parser.add_argument("--ranks", type=int, help="by default one for each GPU, from 2 to 4")
    options = parser.parse_args()
    if options.ranks is not None and options.ranks < 2:
        parser.error("--ranks must be at least 2")
    return options


def survey_gpu():
    properties = torch.cuda.get_device_properties(0)
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{properties.name}, CUDA {torch.version.cuda}, NCCL {nccl}", torch.cuda.mem_get_info(0)[0]


def versions():
    found = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    found += [f"{name} {importlib.metadata.version(name)}" for name in LOOPS if name != "plain"]
    status, commit = subprocess.getstatusoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty")
    return ", ".join([f"keepstep {'(not a clone)' if status else commit}", *found])


def check(placement, job):
    """Returns whether the case passed, a few words for the table, and the ranks' output."""
    seconds = min(SECONDS_FOR_A_CASE, STARTED + SECONDS_IN_ALL - time.monotonic())
    if seconds < 5:
        return False, "not run: out of time", ""
    with tempfile.TemporaryDirectory() as folder:
        is_timing = job[2] == STEP_TIME
        run = partial(step_time, job[1], placement) if is_timing else partial(train, *job, placement, folder)
        outcomes = ranks.outcomes(run, placement.world, deadline=seconds, grace=seconds)
    output = "\n".join(f"--- rank {i}: {o.status}\n{o.output[-5000:]}" for i, o in enumerate(outcomes))
    if is_timing:
        return all(o.status == "ok" for o in outcomes), outcomes[0].value or outcomes[0].status, output
    return *verdict(CASES[job[2]], outcomes), output


def is_worth_running(job):
    loop, _, case = job
    return loop == "plain" or (case in CASES and CASES[case].is_for_trainers)


def results(placement, jobs, at_once):
    """Step times come last, with the machine to themselves."""
    for is_timing, some in itertools.groupby(jobs, lambda job: job[2] == STEP_TIME):
        sys.stdout.flush()  # or the forks would print it again
        with ProcessPoolExecutor(1 if is_timing else at_once, multiprocessing.get_context("fork")) as pool:
            yield from pool.map(partial(check, placement), some)


def main():
    options, gpus = parse(), torch.cuda.device_count()
    placement = Placement(options.ranks or min(max(gpus, 2), 4), gpus)
    at_once = 1
    print(versions())
    if gpus:
        description, free_bytes = ranks.run(survey_gpu, 1)[0]
        at_once = max(1, min(4, (os.cpu_count() or 1) // (2 * placement.world), free_bytes // 2**33))
        sharing = "sharing one GPU" if placement.shares_a_gpu else "one on each GPU"
        print(f"{placement.world} NCCL ranks, {sharing}: {description}")
    else:
        print(f"No GPU: {placement.world} gloo ranks on the CPU. This shows nothing about CUDA or NCCL.")
    print("\n| Loop         | Engine | Case             | Result | Seen")
    print("|--------------|--------|------------------|--------|-----")

    jobs = list(filter(is_worth_running, itertools.product(options.loops, options.engines, options.cases)))
    jobs, failures = sorted(jobs, key=lambda job: job[2] == STEP_TIME), []
    for (loop, engine, case), (passed, seen, output) in zip(
        jobs, results(placement, jobs, at_once), strict=True
    ):
        result = "ok" if passed else "FAILED"
        print(f"| {loop:12} | {engine:6} | {case:16} | {result:6} | {seen}", flush=True)
        failures += [] if passed else [f"== {loop} {engine} {case}\n{output}"]
    seconds = time.monotonic() - STARTED
    print(f"\n{len(jobs) - len(failures)} of {len(jobs)} cases ok, in {seconds:.0f} s.", flush=True)
    if failures:
        sys.exit("\n".join(["\nOutput of the failed cases:", *failures]))


if __name__ == "__main__":
    main()
