"""The faults, the model that has them, and what counts as the right outcome of each."""

import math
import re
from typing import NamedTuple

import torch
import torch.distributed as dist

from support import ranks, toy

STEPS, FAULTY_STEP, FAULTY_RANK = 5, 2, 1
TOLERANCE = 1e-5
# A whole batch needs 1,024 MB on the faulty rank, and half a batch fits.
WORKSPACE_MB_PER_ROW, HEADROOM_MB = 128, 768


class Case(NamedTuple):
    workspace_in: str | None = None  # the phase in which the faulty rank runs out of memory
    failing_attempts: int = 0  # that fail at any size. The step then moves a buffer, so it is not split.
    skips_a_layer: bool = False
    has_stray_collective: bool = False
    is_killed: bool = False
    error: str | None = None  # what every surviving rank must raise, if the job cannot finish


CASES = {
    "healthy": Case(),
    "oom-forward": Case(workspace_in="forward"),
    "oom-backward": Case(workspace_in="backward"),
    "oom-recompute": Case(workspace_in="forward", failing_attempts=3),
    "oom-offload": Case(workspace_in="backward", failing_attempts=5),
    "skipped-layer": Case(skips_a_layer=True),
    "stray-collective": Case(has_stray_collective=True, error=r"(?s)HangError: Ranks disagree.*after_step"),
    "killed-rank": Case(is_killed=True, error=f"HangError: Rank {FAULTY_RANK} died"),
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
            x = block(x)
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
        if self.case.has_stray_collective and self.rank == 0 and self.step == FAULTY_STEP:
            value = torch.ones(1, device=device)
            dist.all_reduce(value)
            value.item()
        self.step += 1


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
    survivors = {i: o for i, o in enumerate(outcomes) if not (case.is_killed and i == FAULTY_RANK)}
    for rank, outcome in survivors.items():
        if not (re.match(case.error, outcome.error) if case.error else outcome.status == "ok"):
            return False, f"rank {rank}: {outcome.status} {_first_line(outcome.error)}"
    if case.error:
        return True, _first_line(outcomes[0].error)
    distances = [outcome.value.distance for outcome in outcomes]
    failures = outcomes[FAULTY_RANK].value.allocation_failures
    seen = f"weights within {max(distances):.0e}" + f", allocations that failed: {failures}" * bool(failures)
    return all(d <= TOLERANCE for d in distances) and bool(failures) == bool(case.workspace_in), seen


def _first_line(text):
    return text.partition("\n")[0].partition(". ")[0][:100]
