"""Runs the batches of a step again, to find the rank and the module in which a NaN begins."""

from contextlib import suppress
from dataclasses import dataclass, field

import torch

from keepstep._containers.batches import tensors
from keepstep._distributed import LateValues, wait_for_device
from keepstep._errors import UnsupportedError
from keepstep._step import Host, Runner, Step
from keepstep._step.origins import Origins, is_finite
from keepstep._step.state.batch.snapshot import KeptBatch
from keepstep._step.state.model.buffers import SavedBuffer
from keepstep._step.state.outside.replay import UsersState
from keepstep._step.state.rng.global_state import RandomState
from keepstep._step.state.rng.own_generators import own_generators_put_back
from keepstep._step.state.saver import Snapshot
from keepstep._tree import ModuleTree


@dataclass
class PastBatch:
    name: str
    step: Step
    kept: KeptBatch | None = None
    random: RandomState | None = None
    loss: LateValues | None = None


@dataclass
class PastStep:
    """The batches of one optimizer step. None if the trainer runs them itself."""

    count: int
    batches: list[PastBatch] = field(default_factory=list)
    buffers: list[SavedBuffer] = field(default_factory=list)  # as they were before it


def trace(past: PastStep, host: Host, runner: Runner) -> dict[int, str] | None:
    """What each rank at fault has found, in the first batch in which any has. Collective.

    None if the batches could not be run again.
    """
    found = None
    with (
        Origins(ModuleTree(host.model).names) as origins,
        runner.passes.tracing(origins),
        host.at_step(past.count),
        torch.inference_mode(False),
        suppress(Exception),  # which all ranks raise, and which says less than what is known already
    ):
        found = _replay(past, runner, origins)
    host.model.zero_grad()
    return found


def _replay(past: PastStep, runner: Runner, origins: Origins) -> dict[int, str]:
    for batch in past.batches:
        assert batch.kept is not None and batch.random is not None
        try:
            batch.step.batch = batch.kept.take(must_be_exact=False)
            inputs = [
                path for path, each in tensors(batch.kept.batch) if not is_finite(each, masks_count=True)
            ]
            batch.random.restore()
            runner.train(batch.step)
        finally:
            batch.kept.release()
        told = runner.coordinator.gather(_describe(batch, inputs, origins.finding()))
        if found := {rank: text for rank, text in enumerate(told) if text}:
            return found
    return {}


def trace_and_undo(past: PastStep, host: Host, runner: Runner) -> dict[int, str] | None:
    """Like `trace`, for a run that goes on. Call it while no gradient waits. Collective.

    None if the step does what could not be undone, or if its replay fails.
    """
    window = runner.window
    saver = window.saver
    users = None
    with suppress(Exception):  # an object that cannot be read must not end a run that would go on
        reached = [each for batch in past.batches for each in batch.step.reaches()]
        users = UsersState(saver.with_attributes, reached)
    can_undo = users is not None and users.is_whole and _can_undo(runner)
    if any(map(any, runner.coordinator.distinct([not can_undo]))):
        return None
    assert users is not None
    snapshot = Snapshot(saver, [*past.batches[-1].step.spec.metrics, *users.metrics])

    with own_generators_put_back(), users.put_back():
        found = trace(past, host, runner)

    window.discard()
    runner.passes.abandon()
    wait_for_device(saver.device)
    window.engine.reset(training=True)
    snapshot.restore()
    return found


def _can_undo(runner: Runner) -> bool:
    try:
        runner.window.engine.check_reset(training=True)
    except UnsupportedError:
        return False
    has_trained_others = runner.topology.has_trained_others or runner.window.outside.has_added
    return not (has_trained_others or runner.window.saver.weights.any_moves)


def _describe(batch: PastBatch, inputs: list[str], finding: str) -> str:
    if not finding:
        return ""
    loss = [f"the loss is {sum(batch.loss.read()):.4g}"] if batch.loss else []
    facts = [*(f"the input {path} is not finite" for path in inputs[:1]), *loss, finding]
    return f"{batch.name}: {'; '.join(facts)}"
