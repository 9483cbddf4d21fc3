"""Runs the batches of a step again, to find the rank and the module in which a NaN begins."""

from contextlib import suppress
from dataclasses import dataclass, field

import torch

from keepstep._containers.batches import tensors
from keepstep._distributed import LateValues, wait_for_device
from keepstep._errors import UnsupportedError
from keepstep._step import Host, Runner, Step
from keepstep._step.origins import Origins, is_finite
from keepstep._step.state.batch.snapshot import BatchSnapshot
from keepstep._step.state.model.buffers import SavedBuffer
from keepstep._step.state.outside.replay import ReplaySnapshot
from keepstep._step.state.rng.global_state import RandomState
from keepstep._step.state.rng.own_generators import own_generators_put_back
from keepstep._step.state.saver import Snapshot
from keepstep._tree import ModuleTree


@dataclass
class PastBatch:
    """A batch that has been trained on, with what it takes to run it again."""

    name: str
    step: Step
    # These are set once the batch has its gradient, and only if the window has kept them.
    kept: BatchSnapshot | None = None
    random: RandomState | None = None
    loss: LateValues | None = None


@dataclass
class PastStep:
    """The batches of one optimizer step. It has none if the trainer runs them itself."""

    count: int
    batches: list[PastBatch] = field(default_factory=list)
    # These are the model's buffers as they were before the step.
    buffers: list[SavedBuffer] = field(default_factory=list)

    def can_be_replayed(self) -> bool:
        return bool(self.batches) and all(batch.kept is not None for batch in self.batches)

    def mend_buffers(self) -> None:
        """A forward pass writes to buffers, such as BatchNorm's, before any gradient can be judged."""
        for saved in self.buffers:
            saved.undo_non_finite()


def trace(past: PastStep, host: Host, runner: Runner) -> dict[int, str] | None:
    """Returns what each rank at fault has found, in the first batch in which any has found something.

    It returns None if the batches could not be run again. All ranks must call it.
    """
    found = None
    with (
        Origins(ModuleTree(host.model).names) as origins,
        runner.passes.tracing(origins),
        host.at_step(past.count),
        torch.inference_mode(False),
        # An error in the replay is raised on all ranks, and says less than what is known already.
        suppress(Exception),
    ):
        found = _replay(past, runner, origins)
    host.model.zero_grad()
    return found


def _replay(past: PastStep, runner: Runner, origins: Origins) -> dict[int, str]:
    for batch in past.batches:
        assert batch.kept is not None and batch.random is not None
        try:
            batch.step.batch = batch.kept.take(must_be_exact=False)
            bad_inputs = [
                path for path, each in tensors(batch.kept.batch) if not is_finite(each, masks_count=True)
            ]
            batch.random.restore()
            runner.train(batch.step)
        finally:
            batch.kept.release()
        descriptions = runner.coordinator.gather(_describe(batch, bad_inputs, origins.finding()))
        if any(descriptions):
            return {rank: text for rank, text in enumerate(descriptions) if text}
    return {}


def trace_and_undo(past: PastStep, host: Host, runner: Runner) -> dict[int, str] | None:
    """Does what `trace` does, and then takes back all that the replay has changed, so that the run can go on.

    It returns None if the step does what could not be undone, or if its replay fails. All ranks must call it,
    between two windows, because it drops all gradients.
    """
    window = runner.window
    saver = window.saver
    users = None
    # An object that cannot be read must not end a run that would go on.
    with suppress(Exception):
        reached = [each for batch in past.batches for each in batch.step.reaches()]
        users = ReplaySnapshot(saver.with_attributes, reached)
    can_undo = users is not None and users.is_whole and _can_undo(runner)
    if runner.coordinator.any(not can_undo):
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
    """A reset of the engine and a snapshot cover neither a second model's gradients nor moved weights."""
    try:
        runner.window.engine.check_reset(training=True)
    except UnsupportedError:
        return False
    has_trained_others = runner.topology.has_trained_others or runner.window.outside_gradients.has_added
    return not (has_trained_others or runner.window.saver.weights.any_moves)


def _describe(batch: PastBatch, bad_inputs: list[str], finding: str) -> str:
    """Returns this rank's row of the report, which is empty if the NaN has not begun here."""
    if not finding:
        return ""
    facts = []
    if bad_inputs:
        facts.append(f"the input {bad_inputs[0]} is not finite")
    if batch.loss is not None:
        facts.append(f"the loss is {sum(batch.loss.read()):.4g}")
    facts.append(finding)
    return f"{batch.name}: {'; '.join(facts)}"
