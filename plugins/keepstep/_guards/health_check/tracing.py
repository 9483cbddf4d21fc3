"""Runs the batches of a step again, to find the rank and the module in which a NaN begins."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from keepstep._distributed import LateValues
from keepstep._patching import replaced
from keepstep._step import Host, Runner, Step
from keepstep._step.batches import tensors
from keepstep._step.origins import Origins, is_finite
from keepstep._step.random_state import RandomState
from keepstep._tree import ModuleTree


@dataclass
class PastBatch:
    name: str
    step: Step
    contents: Any
    random: RandomState | None = None
    loss: LateValues | None = None


@dataclass
class PastStep:
    """The batches of one optimizer step. None if the trainer runs them itself."""

    count: int
    batches: list[PastBatch] = field(default_factory=list)


def trace(past: PastStep, host: Host, runner: Runner) -> dict[int, str]:
    """What each rank at fault has found, in the first batch in which any has. Collective."""
    found: dict[int, str] = {}
    with (
        Origins(ModuleTree(host.model).names) as origins,
        replaced(runner.passes, "origins", origins),
        replaced(runner.passes, "skips_non_finite", False),
        host.at_step(past.count),
        torch.inference_mode(False),
        suppress(Exception),  # which all ranks raise, and which says less than what is known already
    ):
        for batch in past.batches:
            batch.step.batch = batch.contents
            if batch.random:
                batch.random.restore()
            runner.train(batch.step)
            told = runner.coordinator.gather(_describe(batch, origins.finding()))
            if found := {rank: text for rank, text in enumerate(told) if text}:
                break
    host.model.zero_grad()
    return found


def _describe(batch: PastBatch, finding: str) -> str:
    if not finding:
        return ""
    inputs = [path for path, each in tensors(batch.contents) if not is_finite(each, masks_count=True)]
    loss = [f"the loss is {sum(batch.loss.read()):.4g}"] if batch.loss else []
    facts = [*(f"the input {path} is not finite" for path in inputs[:1]), *loss, finding]
    return f"{batch.name}: {'; '.join(facts)}"
