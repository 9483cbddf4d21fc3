"""Stops a run whose gradient is not finite, and runs its batches again to find the rank and the module."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._distributed import LateValues, LateVotes, unless_out_of_memory
from keepstep._errors import NonFiniteError
from keepstep._guards.health_check.updates import Update, Updates
from keepstep._patching import replaced
from keepstep._report import listing, rank_table, warn, with_argument
from keepstep._step import Host, Runner, Step
from keepstep._step.batches import mapped, tensors
from keepstep._step.origins import Origins, is_finite, loss_scalers
from keepstep._step.random_state import RandomState
from keepstep._tensors import local
from keepstep._tree import ModuleTree, join

# Steps in a row with no update, after which a run stops: if their losses are not finite, and in any case.
# A scaler that halves at each overflow has long reached its useful range by then.
_BAD_LOSSES, _OVERFLOWS = 10, 100


@dataclass
class _Batch:
    name: str
    step: Step
    contents: Any
    random: RandomState
    loss: LateValues | None = None


@dataclass
class _Window:
    step_count: int
    batches: list[_Batch] = field(default_factory=list)


class _Finding(NamedTuple):
    """One rank's, of one optimizer step."""

    problem: str  # empty if the run can go on
    losses: tuple[str, ...]  # of the batches whose loss is not finite
    gradients: str  # the names of those that are not


class NonFinite:
    def __init__(self, host: Host, runner: Runner, suggests_skipping: bool) -> None:
        self._host, self._runner, self._engine = host, runner, runner.topology.engine
        self._suggests_skipping = suggests_skipping and not runner.passes.skips_non_finite
        self._updates = Updates(runner.cleanup)
        self._updates.watch(self._engine.stepping(host.optimizers()))
        self._votes: LateVotes[_Window] = LateVotes(runner.coordinator)
        self._window = _Window(host.step_count())
        self._batches = self._without_update = self._with_bad_loss = 0
        self._has_warned = False

    def before_batch(self, step: Step) -> None:
        if not self._window.batches:
            self._window.step_count = self._host.step_count()
        name, random = (
            self._host.batch_name() or f"batch {self._batches}",
            RandomState(self._runner.coordinator.device),
        )
        self._window.batches.append(_Batch(name, step, mapped(step.batch, lambda tensor: tensor), random))
        self._batches += 1

    def after_batch(self, loss: Tensor | None) -> None:
        if isinstance(loss, Tensor) and not self._runner.passes.skips_non_finite:
            with unless_out_of_memory():
                self._window.batches[-1].loss = LateValues(local(loss).reshape(-1))

    def send(self) -> None:
        """Between batches. Asks about the latest optimizer step."""
        self._votes.send()
        self._updates.watch(self._engine.stepping(self._host.optimizers()))  # the user may have replaced one
        batches = self._window.batches
        if not batches or self._is_closed(batches[-1].step):
            self._ask()

    def _ask(self) -> None:
        window, self._window = self._window, _Window(self._host.step_count())
        is_dropped = self._engine.has_dropped_update()
        self._votes.ask(window, partial(self._finding, window, self._updates.take(), is_dropped))

    def _is_closed(self, step: Step) -> bool:
        return self._runner.window.is_closed if self._runner.window.count else step.closes_window

    def _finding(self, window: _Window, updates: list[Update], is_dropped: bool) -> _Finding | None:
        values = [(each.name, sum(each.loss.read())) for each in window.batches if each.loss]
        losses = tuple(f"{name}: the loss is {value}" for name, value in values if not math.isfinite(value))
        flags = [(update, update.are_finite.read()) for update in updates]
        bad = [
            p
            for u, each in flags
            if not all(each)
            for p, ok in zip(u.parameters, each, strict=False)
            if not ok
        ]
        has_updated = any(all(each) for _, each in flags) or not values
        self._without_update = 0 if has_updated else self._without_update + 1
        self._with_bad_loss = self._with_bad_loss + 1 if losses and not has_updated else 0
        problem = ""
        if bad or (is_dropped and not self._skips_overflows):
            problem = (
                f"The gradient at step {window.step_count} is not finite. It has not reached the weights."
            )
        elif self._with_bad_loss >= _BAD_LOSSES:
            problem = (
                f"The loss has not been finite in {_BAD_LOSSES} steps in a row, so this run trains nothing."
            )
        elif self._without_update % _OVERFLOWS == 0 and not has_updated and _has_scale_collapsed():
            problem = f"The loss scaler has skipped {_OVERFLOWS} steps in a row, so this run trains nothing."
        return _Finding(problem, losses, self._names_of(bad)) if problem or losses else None

    @functools.cached_property
    def _skips_overflows(self) -> bool:
        return self._engine.skips_overflows() or bool(loss_scalers())

    def _names_of(self, parameters: list[Tensor]) -> str:
        """The last first, since backward spreads a NaN towards the input."""
        if not parameters:
            return ""
        names, wanted = ModuleTree(self._host.model).names, set(map(id, parameters))
        slots = self._engine.slots(names).items()
        found = [join(names[m], name) for (m, name), (p, _) in slots if id(p) in wanted and m in names]
        return listing(found[::-1], 2)

    def settle(self) -> None:
        """Judges all steps so far, for a device sync and a vote. Collective."""
        if self._window.batches:  # a hook may save before the batch has ended
            self._ask()
        self.judge(waits=True)

    def judge(self, waits: bool = False) -> None:
        """Raises on all ranks. Collective."""
        for window, tally in self._votes.heard(waits):
            if any(finding for finding, _ in tally.runs):
                self._act_on(window, {r: each for r, each in enumerate(tally.of_each_rank()) if each})

    def _act_on(self, window: _Window, findings: dict[int, _Finding]) -> None:
        problem = max(each.problem for each in findings.values())
        rows = {rank: each.losses[0] for rank, each in findings.items() if each.losses}
        if problem:
            raise NonFiniteError(self._report(problem, window, findings, rows))
        if not self._has_warned:
            self._has_warned, first = True, min(rows)
            warn(f"On rank {first}, in {rows[first]}.")

    def _report(
        self, problem: str, window: _Window, findings: dict[int, _Finding], rows: dict[int, str]
    ) -> str:
        traced = self._trace(window)
        lines = [problem, *([rank_table(rows | traced)] if rows or traced else [])]
        if not traced:
            lines += ["It did not come back when the batches were run again."] * bool(
                window.batches and self._can_replay
            )
            names = next(filter(None, (each.gradients for each in reversed(findings.values()))), "")
            lines += [f"From the last module back, it is in {names}."] * bool(names)
        if self._suggests_skipping and traced and not self._with_bad_loss >= _BAD_LOSSES:
            lines += [
                f"To leave out such batches, use {with_argument('lockstep', 'skip_non_finite', 'True')}."
            ]
        return "\n".join(lines)

    @property
    def _can_replay(self) -> bool:
        return bool(self._runner.window.count)

    def _trace(self, window: _Window) -> dict[int, str]:
        """What each rank at fault has found in the first batch in which any has. Collective."""
        runner, found = self._runner, dict[int, str]()
        with (
            Origins(ModuleTree(self._host.model).names) as origins,
            replaced(runner.passes, "origins", origins),
            replaced(runner.passes, "skips_non_finite", False),
            self._host.at_step(window.step_count),
            torch.inference_mode(False),
            suppress(Exception),  # which all ranks raise, and which says less than what is known already
        ):
            for batch in window.batches if self._can_replay else ():
                batch.step.batch = batch.contents
                batch.random.restore()
                runner.train(batch.step)
                told = runner.coordinator.gather(_describe(batch, origins.finding()))
                if found := {rank: text for rank, text in enumerate(told) if text}:
                    break
        self._host.model.zero_grad()
        return found


def _has_scale_collapsed() -> bool:
    """Tells a scaler that skips steps from an optimizer whose steps cannot be seen. Syncs the device."""
    return any(scaler.get_scale() < 2**-20 for scaler in loss_scalers())


def _describe(batch: _Batch, finding: str) -> str:
    if not finding:
        return ""
    inputs = [path for path, each in tensors(batch.contents) if not is_finite(each, masks_count=True)]
    loss = [f"the loss is {sum(batch.loss.read()):.4g}"] if batch.loss else []
    facts = [*(f"the input {path} is not finite" for path in inputs[:1]), *loss, finding]
    return f"{batch.name}: {'; '.join(facts)}"
