"""The faults, the model that has them, and what counts as the right outcome of each."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from keepstep import CheckpointError
from support import ranks, toy

STEPS, FAULTY_STEP, FAULTY_RANK = 5, 2, 1
TOLERANCE = 1e-5
# A whole batch needs 1,024 MB on the faulty rank, and half a batch fits.
WORKSPACE_MB_PER_ROW, HEADROOM_MB = 128, 768


class Case(NamedTuple):
    workspace_in: str | None = None  # the phase in which the faulty rank runs out of memory
    failing_attempts: int = 0  # that fail at any size. The step then moves a buffer, so it is not split.
    skips_a_layer: bool = False
    spoils_gradient: bool = False
    is_killed: bool = False
    before_head: Callable | None = None  # runs on all ranks in the faulty step's forward. Takes the device.
    after_step: Callable | None = None  # and this after that step
    options: Mapping = {}  # of KeepStep
    error: str | None = None  # what every surviving rank must raise, if the job cannot finish
    logged: str | None = None  # what some rank must write
    is_for_trainers: bool = True  # False if no adapter has a part in it


def stray_collective(device, group=None):
    if ranks.rank() == 0:
        dist.all_reduce(value := torch.ones(1, device=device), group=group)
        value.item()


def deadlock_on_a_second_group(device):
    dist.all_reduce(value := torch.ones(1, device=device), group=(group := dist.new_group()))
    value.item()  # NCCL has now connected the group
    stray_collective(device, group)
    dist.broadcast(value, 0)
    value.item()


def reduce_other_dtypes(device):
    """Of as many bytes, so that the collective finishes."""
    dtype = torch.int32 if ranks.rank() == FAULTY_RANK else torch.float32
    dist.all_reduce(torch.ones(4, dtype=dtype, device=device))


def stall(_):
    time.sleep(3.5 * (ranks.rank() == FAULTY_RANK))


def die_before_reducing(device):
    if ranks.rank() == FAULTY_RANK:
        ranks.die()
    dist.all_reduce(value := torch.ones(1, device=device))
    value.item()


def take_a_maximum(device):
    dist.all_reduce(torch.ones(2**20, device=device), dist.ReduceOp.MAX)


def wait_with_the_gil_held(device):
    """As the allocator does when it frees memory inside a storage's `resize_`."""
    take_a_maximum(device)
    if device.type == "cuda":
        ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()


_DIED, _RUNS_AHEAD = f"HangError: Rank {FAULTY_RANK} died", {"lockstep": False}
CASES = {
    "healthy": Case(),
    "oom-forward": Case(workspace_in="forward"),
    "oom-backward": Case(workspace_in="backward"),
    "oom-recompute": Case(workspace_in="forward", failing_attempts=3),
    "oom-offload": Case(workspace_in="backward", failing_attempts=5),
    "skipped-layer": Case(skips_a_layer=True),
    "stray-collective": Case(after_step=stray_collective, error=r"(?s)HangError: Ranks disagree.*stray_coll"),
    "nan-gradient": Case(spoils_gradient=True, error=r"(?s)NonFiniteError: .*rank 1 .*SqrtBackward"),
    "killed-rank": Case(is_killed=True, error=_DIED),
    "save-after-abort": Case(after_step=die_before_reducing, error=_DIED),
}
CASES |= {
    name: case._replace(is_for_trainers=False)
    for name, case in {
        "dummy-maximum": Case("forward", before_head=take_a_maximum, options=_RUNS_AHEAD),
        "gil-held": Case("forward", before_head=wait_with_the_gil_held, options=_RUNS_AHEAD),
        "second-group": Case(
            after_step=deadlock_on_a_second_group, error=r"(?s)HangError: Ranks dis.*stray_coll"
        ),
        "mismatch": Case(after_step=reduce_other_dtypes, error=r"(?s)HangError: Ranks disagree.*4 int32"),
        "stalled-rank": Case(
            after_step=stall,
            options={"hang_report": {"slow_after": 2}},
            logged=f" s for rank {FAULTY_RANK}, ",
        ),
    }.items()
}


class Report(NamedTuple):
    """What a rank that has finished returns."""

    distance: float  # of its weights from those of one unsharded process
    allocation_failures: int


class FaultyNet(toy.Net):
    def __init__(self, case):
        super().__init__()
        self.case, self.step, self.rank = case, 0, ranks.rank()
        self.allocation_failures = 0
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        is_faulty = self.rank == FAULTY_RANK and self.step >= FAULTY_STEP
        self.passes += bool(self.case.failing_attempts)
        for index, block in enumerate(self.blocks):
            if is_faulty and index == 1:
                if self.case.skips_a_layer and self.step != FAULTY_STEP + 1:
                    continue
                self._meet_fault(x)
                x = x + (x * 0).sqrt() if self.case.spoils_gradient else x
            x = block(x)
        if self.case.before_head and self.step == FAULTY_STEP:
            self.case.before_head(x.device)
        return self.head(x)

    def _meet_fault(self, x):
        if self.case.is_killed:
            ranks.die()
        if not torch.is_grad_enabled() or self.allocation_failures >= (
            self.case.failing_attempts or math.inf
        ):
            return
        if self.case.workspace_in == "forward":
            self._allocate_workspace(x)
        if self.case.workspace_in == "backward":
            x.register_hook(self._allocate_workspace)

    def _allocate_workspace(self, x):
        try:
            torch.empty(len(x) * WORKSPACE_MB_PER_ROW * 2**20, dtype=torch.uint8, device=x.device)
        except RuntimeError:
            self.allocation_failures += 1
            raise

    def after_step(self, device):
        if self.case.after_step and self.step == FAULTY_STEP:
            self.case.after_step(device)
        self.step += 1


def check_saving(net, device):
    """After an abort. Only NCCL leaves results unfinished, so only there a save must be refused."""
    try:
        net.head.state_dict()
    except CheckpointError:
        assert device.type != "cpu", "a save was refused under gloo"
    else:
        assert device.type == "cpu", "weights can be saved after an abort"


def check_finite(net):
    shards = [getattr(parameter, "_local_tensor", parameter) for parameter in net.parameters()]
    assert all(shard.isfinite().all() for shard in shards), "a NaN has reached the weights"


def distance_from_reference(weights, case, world, device):
    """The reference skips the same layers, and has all the memory that it needs."""
    model = FaultyNet(Case(skips_a_layer=case.skips_a_layer)).to(device)

    def load(step, rank):
        model.step, model.rank = step, rank
        return toy.batch(step, rank).to(device)

    expected = toy.reference(STEPS, world, model, data=load)
    assert weights.keys() == expected.keys()
    return float(torch.stack([(weights[name] - value).abs().max() for name, value in expected.items()]).max())


def verdict(case, outcomes):
    """Whether the ranks' outcomes are right, and what was seen."""
    survivors = {i: o for i, o in enumerate(outcomes) if (case.error, i) != (_DIED, FAULTY_RANK)}
    for rank, outcome in survivors.items():
        if not (re.match(case.error, outcome.error) if case.error else outcome.status == "ok"):
            return False, f"rank {rank}: {outcome.status} {_first_line(outcome.error)}"
    if case.error:
        return True, _first_line(outcomes[0].error)
    if case.logged and not any(case.logged in outcome.output for outcome in outcomes):
        return False, f"no rank has logged {case.logged!r}"
    distances = [outcome.value.distance for outcome in outcomes]
    failures = outcomes[FAULTY_RANK].value.allocation_failures
    seen = f"weights within {max(distances):.0e}" + f", allocations that failed: {failures}" * bool(failures)
    return all(d <= TOLERANCE for d in distances) and bool(failures) == bool(case.workspace_in), seen


def _first_line(text):
    return text.partition("\n")[0].partition(". ")[0][:100]
