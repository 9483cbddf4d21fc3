"""Decides which rows the table has, and which are skipped and why."""

import importlib.util
import itertools
from typing import NamedTuple

import torch

import loops
from cases import CASES
from wrapping import ZERO_STAGES

STEP_TIME = "step-time"


class Job(NamedTuple):
    loop: str
    engine: str
    case: str

    @property
    def is_timing(self):
        return self.case == STEP_TIME


def unusable_loops(names):
    """Returns the reason for each loop that cannot run here."""
    reasons = {}
    for name in names:
        try:
            loops.load(name)
        except Exception as error:  # Libraries that do not fit together raise all kinds at their import.
            reasons[name] = f"It cannot be loaded. {type(error).__name__}: {' '.join(str(error).split())}"
    return reasons


def reason_to_skip(job, placement):
    if job.engine == "fsdp2" and not placement.gpus and torch.__version__ < "2.8":
        return "FSDP2 does not run on gloo before torch 2.8."
    if job.engine in ZERO_STAGES:
        if importlib.util.find_spec("deepspeed") is None:
            return "DeepSpeed is not installed."
        if not job.is_timing and CASES[job.case].dtype is not torch.float32:
            return "In 16 bits DeepSpeed casts the weights, which the reference does not."
    if job.loop == "plain":
        return None
    if job.is_timing or not CASES[job.case].is_for_trainers:
        return "No adapter has a part in these, so only the plain loop runs them."
    if CASES[job.case].scales_loss:
        if not placement.gpus:
            return "The trainers use no loss scaler on the CPU."
        if (job.loop, job.engine) == ("lightning", "fsdp2"):
            return "Lightning's ModelParallelStrategy refuses 16-mixed."
    return None


def plan(options, placement):
    """Returns the jobs to run, with the step times last, and the skipped ones under their reasons."""
    unusable = unusable_loops(options.loops)
    to_run = []
    skipped = {}
    for loop, engine, case in itertools.product(options.loops, options.engines, options.cases):
        job = Job(loop, engine, case)
        if loop in unusable:
            reason = unusable[loop]
        else:
            reason = reason_to_skip(job, placement)
        if reason:
            skipped.setdefault(reason, []).append(job)
        else:
            to_run.append(job)
    return sorted(to_run, key=lambda job: job.is_timing), skipped


def describe(jobs, options):
    """Names the loops, engines and cases of jobs that were skipped for one reason."""
    parts = []
    wanted = (options.loops, options.engines, options.cases)
    for kind, names, all_names in zip(Job._fields, zip(*jobs, strict=True), wanted, strict=True):
        distinct = list(dict.fromkeys(names))
        if len(distinct) > 1 and distinct == all_names:
            parts.append(f"every {kind}")
        else:
            parts.append(", ".join(distinct))
    return " / ".join(parts)
