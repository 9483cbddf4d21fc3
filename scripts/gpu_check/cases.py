"""The faults and settings to check, and what counts as the right outcome of each."""

import ctypes
import re
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

import processes
from wrapping import ZERO_STAGES

STEPS = 5
FAULTY_STEP = 2
FAULTY_RANK = 1
STEPS_BEFORE_SAVING = 3
# These bound the distance from the reference's weights, as a share of the reference's whole update.
# In 16 bits, engines and microbatches round differently. One lost sample would show several times as much.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}


class Case(NamedTuple):
    """What goes wrong in a job, how the job is set up, and how it must end."""

    # The faulty rank runs out of memory in this phase, "forward" or "backward".
    workspace_in: str | None = None
    # This ends the failures: "split", "recompute", "head" or "offload". Only a split's loss is declared.
    remedy: str = "split"
    skips_a_layer: bool = False
    spoils_gradient: bool = False
    is_killed: bool = False
    # All ranks call these with their device: one in the faulty step's forward, and one after that step.
    before_head: Callable | None = None
    after_step: Callable | None = None

    dtype: torch.dtype = torch.float32  # Autocast uses it. float16 brings a loss scaler, and one overflow.
    is_fused: bool = False  # The optimizer is then a fused AdamW, and otherwise SGD.
    dropout: float = 0.0
    resumes: bool = False  # New processes then load what the job saved in the middle of its epoch.
    options: Mapping = {}  # KeepStep is given these.
    is_for_trainers: bool = True  # It is False if no adapter has a part in the case.

    error: str | None = None  # If the job cannot finish, every surviving rank's error must match this.
    checks_saving: bool = False  # A save is then tried after that error.
    logged: str | None = None  # Some rank must write this.

    @property
    def scales_loss(self):
        return self.dtype is torch.float16

    def keepstep_options(self):
        if self.remedy == "split":
            return {"auto_microbatch": {"weight": "samples"}, **self.options}
        return dict(self.options)


class Report(NamedTuple):
    """What a rank that has finished returns.

    `distance` is that of its weights from those of one unsharded process, as a share of that one's update.
    """

    distance: float
    allocation_failures: int


def stray_collective(device, group=None):
    if processes.rank() == 0:
        value = torch.ones(1, device=device)
        dist.all_reduce(value, group=group)
        value.item()


def deadlock_on_a_second_group(device):
    group = dist.new_group()
    value = torch.ones(1, device=device)
    dist.all_reduce(value, group=group)
    value.item()  # NCCL has now connected the group.
    stray_collective(device, group)
    dist.broadcast(value, 0)
    value.item()


def reduce_other_dtypes(device):
    """Both have as many bytes, so that the collective finishes."""
    value = torch.ones(4, device=device)
    if processes.rank() == FAULTY_RANK:
        value = value.int()
    dist.all_reduce(value)


def stall(_):
    if processes.rank() == FAULTY_RANK:
        time.sleep(3.5)


def die_before_reducing(device):
    if processes.rank() == FAULTY_RANK:
        processes.die()
    value = torch.ones(1, device=device)
    dist.all_reduce(value)
    value.item()


def take_a_maximum(device):
    dist.all_reduce(torch.ones(2**20, device=device), dist.ReduceOp.MAX)


def wait_with_the_gil_held(device):
    """Waits for the device as the allocator does when it frees memory inside a storage's `resize_`."""
    take_a_maximum(device)
    if device.type == "cuda":
        ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()


_DIED = f"HangError: Rank {FAULTY_RANK} died"
_STRAY = r"(?s)HangError: Ranks disagree.*stray_coll"
_RUNS_AHEAD = {"lockstep": False}
CASES = {
    "healthy": Case(),
    "oom-forward": Case(workspace_in="forward"),
    "oom-backward": Case(workspace_in="backward"),
    "oom-recompute": Case(workspace_in="forward", remedy="recompute", logged="blocks recomputed"),
    "oom-head": Case(workspace_in="backward", remedy="head", logged="its logits in"),
    "oom-offload": Case(workspace_in="backward", remedy="offload", logged="activations on the host"),
    "skipped-layer": Case(skips_a_layer=True),
    "bf16-autocast": Case(workspace_in="forward", dtype=torch.bfloat16),
    "loss-scaler": Case(workspace_in="backward", dtype=torch.float16),
    "fused-optimizer": Case(workspace_in="backward", is_fused=True),
    "dropout": Case(workspace_in="backward", remedy="recompute", dropout=0.5, logged="blocks recomputed"),
    "resume": Case(dropout=0.5, resumes=True),
    "stray-collective": Case(after_step=stray_collective, error=_STRAY),
    "nan-gradient": Case(spoils_gradient=True, error=r"(?s)NonFiniteError: .*rank 1 .*SqrtBackward"),
    "killed-rank": Case(is_killed=True, error=_DIED),
    "save-after-abort": Case(after_step=die_before_reducing, error=_DIED, checks_saving=True),
}
_FOR_THE_PLAIN_LOOP = {
    "dummy-maximum": Case(workspace_in="forward", before_head=take_a_maximum, options=_RUNS_AHEAD),
    "gil-held": Case(workspace_in="forward", before_head=wait_with_the_gil_held, options=_RUNS_AHEAD),
    "second-group": Case(after_step=deadlock_on_a_second_group, error=_STRAY),
    "mismatch": Case(after_step=reduce_other_dtypes, error=r"(?s)HangError: Ranks disagree.*4 int32"),
    "stalled-rank": Case(
        after_step=stall,
        options={"hang_report": {"slow_after": 2}},
        logged=f" s for rank {FAULTY_RANK}, ",
    ),
}
CASES |= {name: case._replace(is_for_trainers=False) for name, case in _FOR_THE_PLAIN_LOOP.items()}


def case_under(engine, name):
    case = CASES[name]
    if case.spoils_gradient and engine in ZERO_STAGES:
        return case._replace(error=None, logged="DeepSpeed has dropped the update")
    return case


def verdict(case, outcomes):
    """Returns whether the ranks' outcomes are right, and what was seen."""
    for rank, outcome in enumerate(outcomes):
        if not _has_ended_rightly(case, rank, outcome):
            return False, f"rank {rank}: {outcome.status} {first_sentence(outcome.error)}"
    if case.error:
        return True, first_sentence(outcomes[0].error)
    if case.logged and not any(case.logged in outcome.output for outcome in outcomes):
        return False, f"no rank has logged {case.logged!r}"

    distances = [outcome.value.distance for outcome in outcomes]
    is_close = all(distance <= TOLERANCES[case.dtype] for distance in distances)
    seen = f"weights off by {max(distances):.0e} of the update"
    failures = outcomes[FAULTY_RANK].value.allocation_failures
    if failures or case.workspace_in:
        seen += f", allocations that failed: {failures}"
    return is_close and bool(failures) == bool(case.workspace_in), seen


def _has_ended_rightly(case, rank, outcome):
    if case.error is None:
        return outcome.status == "ok"
    if case.error == _DIED and rank == FAULTY_RANK:
        return outcome.status == "died"
    return re.match(case.error, outcome.error) is not None


def first_sentence(text):
    return text.partition("\n")[0].partition(". ")[0][:100]
