"""Finds the steps whose loss or gradient is not finite, with no device sync and no exchange of its own.

A step's flags are copied to the host behind its work, read a batch later, and sent along with the next vote.
So the ranks learn of a fault late. The weights are safe meanwhile, because `updates.py` has already kept the
gradient out of them. `diagnosis.py` acts on what is found.
"""

import math
from functools import partial

from torch import Tensor

from keepstep._distributed import LateValues, LateVotes, unless_out_of_memory
from keepstep._guards.health_check.diagnosis import Diagnosis, Finding
from keepstep._guards.health_check.standstill import Standstill
from keepstep._guards.health_check.tracing import PastBatch, PastStep
from keepstep._guards.health_check.updates import Update, Updates
from keepstep._report import listing
from keepstep._step import Host, Runner, Step
from keepstep._tensors import local
from keepstep._tree import ModuleTree, join


class NonFinite:
    """Records each optimizer step of one training loop, and asks all ranks whether theirs was finite."""

    def __init__(self, host: Host, runner: Runner) -> None:
        self._host = host
        self._runner = runner
        self._engine = runner.topology.engine
        self._updates = Updates(runner.cleanup)
        self._updates.watch(self._engine.inner_optimizers(host.optimizers()))
        self._votes: LateVotes[PastStep] = LateVotes(runner.coordinator)
        self._standstill = Standstill()
        self._diagnosis = Diagnosis(host, runner)
        self._step = PastStep(host.step_count())
        self._batch_count = 0
        self._engines_drops = self._engine.dropped_updates()
        # The window's copy of each batch is what lets a bad step be run again.
        runner.window.keeps_latest = True

    @property
    def _runs_steps(self) -> bool:
        """Tells whether the batches go through keepstep's window, or the trainer runs them itself."""
        return self._runner.window.count > 0

    def before_batch(self, step: Step) -> None:
        if not self._step.batches:
            self._step.count = self._host.step_count()
        name = self._host.whereabouts().batch
        if not name:
            name = f"batch {self._batch_count}"
        self._step.batches.append(PastBatch(name, step))
        self._batch_count += 1

    def after_batch(self, loss: Tensor | None) -> None:
        record = self._runner.window.latest
        self._runner.window.latest = None
        if not self._step.batches:
            # The user's step has saved a checkpoint, for which this batch has been judged already.
            return
        batch = self._step.batches[-1]
        if record and record.start:
            # A manual step is not run again to trace a NaN, because its optimizers would step again.
            if not record.manual:
                batch.kept = record.kept
            batch.random = record.start.random
            if not self._step.buffers:
                self._step.buffers = list(record.start.copies.values())
        if isinstance(loss, Tensor) and not self._runner.passes.skips_non_finite:
            with unless_out_of_memory():
                batch.loss = LateValues(local(loss).reshape(-1))

    def batch_ended(self) -> None:
        self._votes.send()
        # The user may have replaced an optimizer.
        self._updates.watch(self._engine.inner_optimizers(self._host.optimizers()))
        if self._has_step_ended():
            self._ask()

    def settle(self) -> None:
        """Judges all steps so far, at the cost of a device sync and a vote. All ranks must call it."""
        # A hook may save before the batch has ended.
        if self._step.batches or not self._runs_steps:
            self._ask()
        self.judge(waits=True)
        # A finite gradient can still make an update that is not.
        self._diagnosis.stop_if_spoilt()

    def judge(self, waits: bool = False) -> None:
        """Acts on the answers that have arrived, or with `waits` on all of them. All ranks must call it."""
        for past, answers in self._votes.heard(waits):
            if any(finding is not None for finding, _ in answers.runs):
                by_rank = enumerate(answers.of_each_rank())
                findings = {rank: finding for rank, finding in by_rank if finding is not None}
                self._diagnosis.act_on(past, findings)

    def _has_step_ended(self) -> bool:
        if self._runs_steps:
            return self._runner.window.is_closed
        if not self._step.batches:
            return True
        return self._step.batches[-1].step.spec.closes_window

    def _ask(self) -> None:
        """Closes the record of the step, and puts its question to the ranks."""
        past = self._step
        self._step = PastStep(self._host.step_count())
        updates = self._updates.take()
        drops = self._engine.dropped_updates()
        is_dropped = drops > self._engines_drops and not self._engine.scales_loss()
        self._engines_drops = drops
        self._votes.ask(past, partial(self._finding, past, updates, is_dropped))
        if is_dropped:
            # The run goes on, and only before the next batch can the step be run again with nothing lost.
            self.judge(waits=True)

    def _finding(self, past: PastStep, updates: list[Update], is_dropped: bool) -> Finding | None:
        """Returns this rank's answer for a step, which is None if all was well."""
        losses = [(batch.name, sum(batch.loss.read())) for batch in past.batches if batch.loss is not None]
        bad_losses = tuple(f"{name}: the loss is {loss}" for name, loss in losses if not math.isfinite(loss))

        # A step with no loss needs no update, so it is no sign of a standstill.
        has_updated = not losses
        bad_parameters: list[Tensor] = []
        for update in updates:
            flags = update.are_finite.read()
            if all(flags):
                has_updated = True
            else:
                pairs = zip(update.parameters, flags, strict=False)
                bad_parameters += [parameter for parameter, is_finite in pairs if not is_finite]

        self._standstill.count_step(has_updated, has_bad_loss=bool(bad_losses))
        if is_dropped:
            self._standstill.count_drop()
        elif updates:
            self._standstill.end_drops()

        if bad_parameters:
            problem = f"The gradient at step {past.count} is not finite."
            return Finding(problem, bad_losses, gradients=self._names_of(bad_parameters))
        problem = self._standstill.problem()
        if problem or bad_losses or is_dropped:
            return Finding(problem, bad_losses, is_lasting=True, is_dropped=is_dropped)
        return None

    def _names_of(self, parameters: list[Tensor]) -> str:
        """Lists the last first, since backward spreads a NaN towards the input."""
        names = ModuleTree(self._host.model).names
        wanted = {id(parameter) for parameter in parameters}
        paths = []
        for (module, name), (parameter, _) in self._engine.slots(names).items():
            if id(parameter) in wanted and module in names:
                paths.append(join(names[module], name))
        return listing(paths[::-1], 2)
