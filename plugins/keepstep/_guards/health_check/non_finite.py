"""Stops a run whose gradient is not finite, or which makes no update for that reason."""

import math
from typing import NamedTuple, NoReturn

from torch import Tensor

from keepstep._distributed import LateValues, LateVotes, unless_out_of_memory
from keepstep._errors import NonFiniteError
from keepstep._guards.health_check.model_state import ModelState
from keepstep._guards.health_check.tracing import PastBatch, PastStep, trace, trace_and_undo
from keepstep._guards.health_check.updates import Update, Updates
from keepstep._report import listing, rank_table, warn, with_argument
from keepstep._step import Host, Runner, Step
from keepstep._step.origins import loss_scalers
from keepstep._tensors import local
from keepstep._tree import ModuleTree, join
from keepstep._unsaveable import refuse_to_save

# Steps in a row with no update, after which a run stops: if their losses are not finite, and in any case.
# A scaler that halves at each overflow has long left its useful range by then.
_BAD_LOSSES = 10
_OVERFLOWS = 100
# So many updates in a row may the engine drop, and so many in all are traced and told of.
_DROPS = 10

_NOT_SEARCHED = (
    "The step could not be run again to find the module, as when it uses an iterator or a queue, moves "
    "weights or trains a second model."
)


class _Finding(NamedTuple):
    """One rank's, of one optimizer step."""

    problem: str  # empty if the run can go on
    losses: tuple[str, ...]  # of the batches whose loss is not finite
    gradients: str  # the names of those that are not
    is_lasting: bool
    is_dropped: bool = False  # by the engine, and not for a loss scale that is too high


class NonFinite:
    def __init__(self, host: Host, runner: Runner) -> None:
        self._host, self._runner, self._engine = host, runner, runner.topology.engine
        self._updates = Updates(runner.cleanup)
        self._updates.watch(self._engine.stepping(host.optimizers()))
        self._votes: LateVotes[PastStep] = LateVotes(runner.coordinator)
        self._step = PastStep(host.step_count())
        self._batches = self._without_update = self._with_bad_loss = 0
        self._has_warned = False
        self._state = ModelState(host, self._engine)
        self._engines_drops = self._engine.dropped_updates()
        self._drops_in_a_row = 0
        self._drops_told = 0
        runner.window.keeps_latest = True

    @property
    def _runs_steps(self) -> bool:
        return self._runner.window.count > 0

    def before_batch(self, step: Step) -> None:
        if not self._step.batches:
            self._step.count = self._host.step_count()
        self._step.batches.append(PastBatch(self._host.whereabouts().batch or f"batch {self._batches}", step))
        self._batches += 1

    def after_batch(self, loss: Tensor | None) -> None:
        record = self._runner.window.latest
        self._runner.window.latest = None
        if not self._step.batches:  # the step has saved a checkpoint, which has settled it
            return
        if record and record.start:
            self._step.batches[-1].kept = record.kept
            self._step.batches[-1].random = record.start.random
            self._step.buffers = self._step.buffers or list(record.start.copies.values())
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
            else all(each.step.spec.closes_window for each in last)
        ):
            self._ask()

    def settle(self) -> None:
        """Judges all steps so far, for a device sync and a vote. Collective."""
        if self._step.batches or not self._runs_steps:  # a hook may save before the batch has ended
            self._ask()
        self.judge(waits=True)
        # A finite gradient can still make an update that is not.
        if self._is_spoilt():
            self._stop(f"The model is no longer finite at step {self._host.step_count()}.", [])

    def judge(self, waits: bool = False) -> None:
        """Raises on all ranks. Collective."""
        for past, tally in self._votes.heard(waits):
            if any(finding for finding, _ in tally.runs):
                self._act_on(past, {rank: each for rank, each in enumerate(tally.of_each_rank()) if each})

    def _ask(self) -> None:
        past, self._step = self._step, PastStep(self._host.step_count())
        updates = self._updates.take()
        drops = self._engine.dropped_updates()
        is_dropped = drops > self._engines_drops and not self._engine.scales_loss()
        self._engines_drops = drops
        self._votes.ask(past, lambda: self._finding(past, updates, is_dropped))
        if is_dropped:  # only now, before the next batch, can the step be run again with nothing lost
            self.judge(waits=True)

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
        if is_dropped:
            self._drops_in_a_row += 1
        elif updates:
            self._drops_in_a_row = 0
        if bad:
            problem = f"The gradient at step {past.count} is not finite."
            return _Finding(problem, losses, self._names_of(bad), is_lasting=False)
        problem = self._standstill()
        if problem or losses or is_dropped:
            return _Finding(problem, losses, "", is_lasting=True, is_dropped=is_dropped)
        return None

    def _standstill(self) -> str:
        if self._drops_in_a_row >= _DROPS:
            return (
                f"The gradient has not been finite in {_DROPS} steps in a row. DeepSpeed has dropped each "
                "update, so this run trains nothing."
            )
        if self._with_bad_loss >= _BAD_LOSSES:
            return (
                f"The loss has not been finite in {_BAD_LOSSES} steps in a row, so this run trains nothing."
            )
        # Only the scale tells a scaler that skips steps from an optimizer whose steps cannot be seen.
        is_due = self._without_update and self._without_update % _OVERFLOWS == 0
        if is_due and any(scaler.get_scale() < 2**-20 for scaler in loss_scalers()):
            return f"The loss scaler has skipped {_OVERFLOWS} steps in a row, so this run trains nothing."
        return ""

    def _names_of(self, parameters: list[Tensor]) -> str:
        """The last first, since backward spreads a NaN towards the input."""
        names, wanted = ModuleTree(self._host.model).names, set(map(id, parameters))
        slots = self._engine.slots(names).items()
        found = [join(names[m], name) for (m, name), (p, _) in slots if id(p) in wanted and m in names]
        return listing(found[::-1], 2)

    def _act_on(self, past: PastStep, findings: dict[int, _Finding]) -> None:
        rows = {rank: each.losses[0] for rank, each in findings.items() if each.losses}
        _mend_buffers(past)
        if problems := [each for each in findings.values() if each.problem]:
            self._stop_at(past, problems[-1], rows)
        elif any(each.is_dropped for each in findings.values()):
            self._tell_of_drop(past, rows)
        elif not self._has_warned:
            self._has_warned = True
            first = min(rows)
            warn(f"On rank {first}, in {rows[first]}.")

    def _is_spoilt(self) -> bool:
        """Whether the model has ceased to be finite on any rank. Collective."""
        return any(self._runner.coordinator.gather(bool(self._state.spoilt())))

    def _can_replay(self, past: PastStep) -> bool:
        return bool(past.batches) and all(each.kept for each in past.batches)

    def _tell_of_drop(self, past: PastStep, rows: dict[int, str]) -> None:
        if self._drops_told == _DROPS:
            return
        self._drops_told += 1
        problem = f"The gradient at step {past.count} is not finite."
        if self._is_spoilt():
            self._stop_at(past, _Finding(problem, (), "", is_lasting=False), rows)
        traced: dict[int, str] | None = {}
        if self._can_replay(past):
            traced = trace_and_undo(past, self._host, self._runner)
        rows |= traced or {}
        lines = [f"{problem} DeepSpeed has dropped the update, and the run goes on."]
        if rows:
            lines.append(rank_table(rows))
        if traced is None:
            lines.append(_NOT_SEARCHED)
        if self._drops_told == _DROPS:
            lines.append("Later drops are not told of.")
        warn("\n".join(lines))

    def _stop_at(self, past: PastStep, finding: _Finding, rows: dict[int, str]) -> NoReturn:
        traced = None
        if self._can_replay(past):
            traced = trace(past, self._host, self._runner)
            _mend_buffers(past)
        lines = []
        if rows or traced:
            lines.append(rank_table(rows | (traced or {})))
        if traced == {}:
            lines.append("It did not come back when the batches were run again.")
        if finding.gradients and not traced:
            lines.append(f"From the last module back, it is in {finding.gradients}.")
        passes = self._runner.passes
        skipping = ""
        if traced and passes.can_skip and not (passes.skips_non_finite or finding.is_lasting):
            skipping = (
                f"To leave out such batches, use {with_argument('lockstep', 'skip_non_finite', 'True')}."
            )
        self._stop(finding.problem, lines, skipping)

    def _stop(self, problem: str, lines: list[str], advice_if_clean: str = "") -> NoReturn:
        """Says what has become of the model, after all ranks have looked at theirs. Collective."""
        everyones = self._runner.coordinator.gather(self._state.spoilt(with_all_buffers=True))
        spoilt = list(dict.fromkeys(name for names in everyones for name in names))
        advice = self._state.advice()
        if spoilt:
            fact = f"There is NaN or infinity in {listing(spoilt, 3)}"
            refuse_to_save(self._host.wrapped(), f"{fact}, so keepstep does not let the model be saved.")
            problem += f" {fact}. Resume from a checkpoint."
        else:
            problem += " It has not reached the weights."
            advice = advice or advice_if_clean
        raise NonFiniteError("\n".join(filter(None, [problem, *lines, advice])))


def _mend_buffers(past: PastStep) -> None:
    """A forward pass writes to them, as to BatchNorm's statistics, before any gradient can be judged."""
    for saved in past.buffers:
        saved.undo_non_finite()
