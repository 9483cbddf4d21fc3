"""Stops a run whose gradient is not finite, or which makes no update for that reason."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from keepstep._distributed import LateValues, LateVotes, unless_out_of_memory
from keepstep._errors import NonFiniteError
from keepstep._guards.health_check.tracing import PastBatch, PastStep, trace
from keepstep._guards.health_check.updates import Update, Updates
from keepstep._report import listing, rank_table, warn, with_argument
from keepstep._step import Host, Runner, Step
from keepstep._step.batches import mapped
from keepstep._step.origins import loss_scalers
from keepstep._tensors import local
from keepstep._tree import ModuleTree, join

# Steps in a row with no update, after which a run stops: if their losses are not finite, and in any case.
# A scaler that halves at each overflow has long left its useful range by then.
_BAD_LOSSES, _OVERFLOWS = 10, 100


class _Finding(NamedTuple):
    """One rank's, of one optimizer step."""

    problem: str  # empty if the run can go on
    losses: tuple[str, ...]  # of the batches whose loss is not finite
    gradients: str  # the names of those that are not
    is_lasting: bool


class NonFinite:
    def __init__(self, host: Host, runner: Runner) -> None:
        self._host, self._runner, self._engine = host, runner, runner.topology.engine
        self._updates = Updates(runner.cleanup)
        self._updates.watch(self._engine.stepping(host.optimizers()))
        self._votes: LateVotes[PastStep] = LateVotes(runner.coordinator)
        self._step = PastStep(host.step_count())
        self._batches = self._without_update = self._with_bad_loss = 0
        self._has_warned = False

    @property
    def _runs_steps(self) -> bool:
        return self._runner.window.count > 0

    def before_batch(self, step: Step) -> None:
        if not self._step.batches:
            self._step.count = self._host.step_count()
        name, contents = self._host.batch_name() or f"batch {self._batches}", mapped(step.batch, lambda t: t)
        self._step.batches.append(PastBatch(name, step, contents))
        self._batches += 1

    def after_batch(self, loss: Tensor | None) -> None:
        if not self._step.batches:  # the step has saved a checkpoint, which has settled it
            return
        self._step.batches[-1].random = self._runner.window.latest_random
        if isinstance(loss, Tensor) and not self._runner.passes.skips_non_finite:
            with unless_out_of_memory():
                self._step.batches[-1].loss = LateValues(local(loss).reshape(-1))

    def batch_ended(self) -> None:
        self._votes.send()
        self._updates.watch(self._engine.stepping(self._host.optimizers()))  # the user may have replaced one
        last = self._step.batches[-1:]
        if (
            self._runner.window.is_closed
            if self._runs_steps
            else all(each.step.closes_window for each in last)
        ):
            self._ask()

    def settle(self) -> None:
        """Judges all steps so far, for a device sync and a vote. Collective."""
        if self._step.batches or not self._runs_steps:  # a hook may save before the batch has ended
            self._ask()
        self.judge(waits=True)

    def judge(self, waits: bool = False) -> None:
        """Raises on all ranks. Collective."""
        for past, tally in self._votes.heard(waits):
            if any(finding for finding, _ in tally.runs):
                self._act_on(past, {rank: each for rank, each in enumerate(tally.of_each_rank()) if each})

    def _ask(self) -> None:
        past, self._step = self._step, PastStep(self._host.step_count())
        updates, is_dropped = self._updates.take(), self._engine.has_dropped_update()
        self._votes.ask(past, lambda: self._finding(past, updates, is_dropped))

    def _finding(self, past: PastStep, updates: list[Update], is_dropped: bool) -> _Finding | None:
        values = [(each.name, sum(each.loss.read())) for each in past.batches if each.loss]
        losses = tuple(f"{name}: the loss is {value}" for name, value in values if not math.isfinite(value))
        bad, has_updated = list[Tensor](), not values
        for update in updates:
            if all(flags := update.are_finite.read()):
                has_updated = True
            else:
                bad += [
                    each for each, is_finite in zip(update.parameters, flags, strict=False) if not is_finite
                ]
        self._without_update = 0 if has_updated else self._without_update + 1
        self._with_bad_loss = self._with_bad_loss + 1 if losses and not has_updated else 0
        if bad or (is_dropped and not self._skips_overflows):
            problem = f"The gradient at step {past.count} is not finite. It has not reached the weights."
            return _Finding(problem, losses, self._names_of(bad), is_lasting=False)
        problem = self._standstill()
        return _Finding(problem, losses, "", is_lasting=True) if problem or losses else None

    def _standstill(self) -> str:
        if self._with_bad_loss >= _BAD_LOSSES:
            return (
                f"The loss has not been finite in {_BAD_LOSSES} steps in a row, so this run trains nothing."
            )
        # Only the scale tells a scaler that skips steps from an optimizer whose steps cannot be seen.
        is_due = self._without_update and self._without_update % _OVERFLOWS == 0
        if is_due and any(scaler.get_scale() < 2**-20 for scaler in loss_scalers()):
            return f"The loss scaler has skipped {_OVERFLOWS} steps in a row, so this run trains nothing."
        return ""

    @functools.cached_property
    def _skips_overflows(self) -> bool:
        return self._engine.skips_overflows() or bool(loss_scalers())

    def _names_of(self, parameters: list[Tensor]) -> str:
        """The last first, since backward spreads a NaN towards the input."""
        names, wanted = ModuleTree(self._host.model).names, set(map(id, parameters))
        slots = self._engine.slots(names).items()
        found = [join(names[m], name) for (m, name), (p, _) in slots if id(p) in wanted and m in names]
        return listing(found[::-1], 2)

    def _act_on(self, past: PastStep, findings: dict[int, _Finding]) -> None:
        rows = {rank: each.losses[0] for rank, each in findings.items() if each.losses}
        if problems := [each for each in findings.values() if each.problem]:
            raise NonFiniteError(self._report(past, problems[-1], rows))
        if not self._has_warned:
            self._has_warned, first = True, min(rows)
            warn(f"On rank {first}, in {rows[first]}.")

    def _report(self, past: PastStep, finding: _Finding, rows: dict[int, str]) -> str:
        passes, can_replay = self._runner.passes, self._runs_steps and past.batches
        traced = trace(past, self._host, self._runner) if can_replay else {}
        lines = [finding.problem, *([rank_table(rows | traced)] if rows or traced else [])]
        if can_replay and not traced:
            lines.append("It did not come back when the batches were run again.")
        if finding.gradients and not traced:
            lines.append(f"From the last module back, it is in {finding.gradients}.")
        if traced and passes.can_skip and not (passes.skips_non_finite or finding.is_lasting):
            lines.append(
                f"To leave out such batches, use {with_argument('lockstep', 'skip_non_finite', 'True')}."
            )
        return "\n".join(lines)
