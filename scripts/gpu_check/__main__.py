"""Runs keepstep's faults on NCCL ranks, or on gloo ranks if there is no GPU, and prints a table.

It uses the interpreter that starts it, which needs torch. It installs nothing and needs no network.
"""

import argparse
import contextlib
import importlib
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
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("plugins", "lightning_cb", "transformers_cb", "examples")]
# The ranks are forked, so this process must ask about GPUs without starting CUDA.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1", KEEPSTEP="off")
if "--simulated" in sys.argv:
    # The device must be loaded before torch, which the other arguments' choices need.
    sys.path.append(str(ROOT / "tests"))
    importlib.import_module("support.simcuda")

import torch  # noqa: E402

import jobs  # noqa: E402
from cases import CASES, case_under, first_sentence, verdict  # noqa: E402
from loops import LOOPS, train  # noqa: E402
from placement import Placement  # noqa: E402
from processes import run_ranks  # noqa: E402
from step_time import step_time  # noqa: E402
from wrapping import ENGINES, ZERO_STAGES, import_deepspeed  # noqa: E402

SECONDS_FOR_A_CASE = 60
SECONDS_FOR_A_TIMING = 120  # Ranks that share a GPU reduce their gradients through a socket.
SECONDS_IN_ALL = 540
STARTED = time.monotonic()
LIBRARIES = ["lightning", "transformers", "accelerate"]


class Result(NamedTuple):
    """One row of the table: whether it has passed, a few words on what was seen, and each rank's outcome."""

    has_passed: bool
    seen: str
    outcomes: list


def parse():
    parser = argparse.ArgumentParser("python scripts/gpu_check", description=__doc__, allow_abbrev=False)
    cases = [*CASES, jobs.STEP_TIME]
    # With ZeRO's cases too, a run would not end within its time.
    torch_engines = [engine for engine in ENGINES if engine not in ZERO_STAGES]
    parser.add_argument("--loops", nargs="+", type=str.lower, choices=LOOPS, default=LOOPS)
    parser.add_argument("--engines", nargs="+", type=str.lower, choices=ENGINES, default=torch_engines)
    parser.add_argument("--cases", nargs="+", type=str.lower, choices=cases, default=cases)
    parser.add_argument("--ranks", type=int, help="by default one for each GPU, from 2 to 4")
    parser.add_argument("--simulated", action="store_true", help="use the tests' simulated CUDA device")
    options = parser.parse_args()
    if options.ranks is not None and options.ranks < 2:
        parser.error("--ranks must be at least 2")
    return options


def versions():
    status, commit = subprocess.getstatusoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty")
    if status:
        commit = "(not a clone)"
    found = [f"keepstep {commit}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in LIBRARIES:
        if sys.modules.get(name):
            found.append(f"{name} {sys.modules[name].__version__}")
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found.append(f"DeepSpeed {importlib.metadata.version('deepspeed')}")
    return ", ".join(found)


def survey_gpu():
    properties = torch.cuda.get_device_properties(0)
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{properties.name}, CUDA {torch.version.cuda}, NCCL {nccl}", torch.cuda.mem_get_info(0)[0]


def survey(placement):
    """Returns a line that says what the ranks run on, and how many cases fit there at once."""
    world = placement.world
    if placement.is_simulated:
        return f"No GPU: {world} ranks on a simulated CUDA device. This runs CUDA's branches, and no more.", 1
    if not placement.gpus:
        return f"No GPU: {world} gloo ranks on the CPU. This shows nothing about CUDA or NCCL.", 1
    (outcome,) = run_ranks(survey_gpu, 1, SECONDS_FOR_A_CASE)
    if outcome.status != "ok":
        sys.exit(f"{outcome.output}\nCUDA could not be started: {outcome.status} {outcome.error}")
    description, free_bytes = outcome.value
    # A case needs two cores for each rank, and 8 GiB of the GPU.
    at_once = max(1, min(4, multiprocessing.cpu_count() // (2 * world), free_bytes // 2**33))
    if placement.shares_a_gpu:
        return f"{world} NCCL ranks, sharing one GPU: {description}", at_once
    return f"{world} NCCL ranks, one on each GPU: {description}", at_once


def seconds_left(limit=SECONDS_FOR_A_CASE):
    return min(limit, STARTED + SECONDS_IN_ALL - time.monotonic())


def check(placement, job):
    if seconds_left() < 5:
        return Result(False, "not run: out of time. Narrow the check with --loops", [])
    if job.is_timing:
        seconds = seconds_left(SECONDS_FOR_A_TIMING)
        outcomes = run_ranks(partial(step_time, job.engine, placement), placement.world, seconds)
        seen = outcomes[0].value
        if outcomes[0].status != "ok":
            seen = f"{outcomes[0].status} {first_sentence(outcomes[0].error)}"
        return Result(all(outcome.status == "ok" for outcome in outcomes), seen, outcomes)

    case = case_under(job.engine, job.case)
    with tempfile.TemporaryDirectory() as folder:
        on_a_rank = partial(train, job.loop, job.engine, case, placement, folder)
        outcomes = run_ranks(on_a_rank, placement.world, seconds_left())
        has_passed, seen = verdict(case, outcomes)
        if has_passed and case.resumes:
            outcomes = run_ranks(partial(on_a_rank, is_resumed=True), placement.world, seconds_left())
            has_passed, seen = verdict(case, outcomes)
    return Result(has_passed, seen, outcomes)


def results(placement, to_run, at_once):
    for is_timing, some in itertools.groupby(to_run, lambda job: job.is_timing):
        if is_timing:
            at_once = 1  # Step times need the machine to themselves.
        sys.stdout.flush()  # The forks would otherwise print it again.
        with ProcessPoolExecutor(at_once, multiprocessing.get_context("fork")) as pool:
            yield from pool.map(partial(check, placement), some)


def print_table(placement, to_run, at_once):
    """Runs the jobs, and returns the ranks' output for each that has failed."""
    print("\n| Loop         | Engine | Case             | Result | Seen")
    print("|--------------|--------|------------------|--------|-----")
    failures = []
    for job, result in zip(to_run, results(placement, to_run, at_once), strict=True):
        word = "ok"
        if not result.has_passed:
            word = "FAILED"
            lines = [f"== {' '.join(job)}"]
            for rank, outcome in enumerate(result.outcomes):
                lines.append(f"--- rank {rank}: {outcome.status}\n{outcome.output[-5000:]}")
            failures.append("\n".join(lines))
        print(f"| {job.loop:12} | {job.engine:6} | {job.case:16} | {word:6} | {result.seen}", flush=True)
    return failures


def main():
    options = parse()
    gpus = torch.cuda.device_count()
    world = options.ranks
    if world is None:
        world = min(max(gpus, 2), 4)
    placement = Placement(world, gpus, options.simulated)
    to_run, skipped = jobs.plan(options, placement)
    has_zero = any(job.engine in ZERO_STAGES for job in to_run)
    if has_zero and not gpus:
        import_deepspeed(torch.device("cpu"))  # This saves each rank the seconds that it takes.
    print(versions())
    description, at_once = survey(placement)
    print(description)

    failures = print_table(placement, to_run, at_once)
    if skipped:
        print("\nSkipped:\n")
    for reason, some in skipped.items():
        print(f"- {jobs.describe(some, options)}: {reason}")
    if ZERO_STAGES.keys().isdisjoint(options.engines):
        print("\nDeepSpeed has a run of its own: --engines zero2 zero3")
    passed = f"{len(to_run) - len(failures)} of {len(to_run)} cases ok"
    seconds = time.monotonic() - STARTED
    skipped_count = sum(len(some) for some in skipped.values())
    print(f"\n{passed}, {skipped_count} skipped, in {seconds:.0f} s.", flush=True)
    if failures:
        sys.exit("\n".join(["\nOutput of the failed cases:", *failures]))
    if not to_run:
        sys.exit("Nothing was checked.")


if __name__ == "__main__":
    main()
