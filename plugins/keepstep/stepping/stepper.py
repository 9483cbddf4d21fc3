"""Runs each batch on all ranks together: in parts if need be, and again after an abandoned attempt."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from keepstep._errors import BatchError, OutOfMemoryError
from keepstep._patching import replaced
from keepstep._tree import ModuleTree
from keepstep.engines.base import Engine
from keepstep.protocol.team import Setback, Team
from keepstep.stepping.kept_batch import KeptBatch
from keepstep.stepping.merging import Outcome
from keepstep.stepping.sizing import Part, Size, Splitter, trainable
from keepstep.stepping.snapshot import Mark, Recorder, Snapshot, Traces, is_metric, settings


class Pass(NamedTuple):
    """One forward pass, and in training its backward pass, for an adapter to run."""

    batch: Any
    share: float  # the factor for the loss
    is_last: bool
    rank_share: float = 1.0  # the task's `rank_weight` over the mean of all ranks'


@dataclass
class Task:
    """One batch. `run` makes a pass; `finish` turns the outcomes of the passes into the batch's result."""

    batch: Any
    run: Callable[[Pass], Any]
    finish: Callable[[list[Outcome], Traces], Any]
    size: Size
    splitter: Splitter
    metrics: Sequence[Any] = ()  # torchmetrics outside the model
    counts: bool = True  # False if the batch is only there to keep this rank in step
    rank_weight: int = 1  # for a trainer that weights ranks by their batches. Needs a size.
    before_replay: Callable[[], None] | None = None
    release: Callable[[], None] | None = None  # frees what an abandoned pass left with the trainer


@dataclass
class _Entry:
    """A batch whose gradient awaits the optimizer."""

    task: Task
    kept: KeptBatch | None = None
    start: Snapshot | None = None
    end: Mark | None = None
    settings: dict[tuple[int, str], tuple[nn.Module, Any]] = field(default_factory=dict)  # as it left them


class Stepper:
    def __init__(self, team: Team, engine: Engine, model: nn.Module) -> None:
        self.team, self.engine = team, engine
        self.retries = 0
        self.on_shrink: Callable[[Task, bool, Any], None] | None = None
        self._model = model
        self._recorders = {training: Recorder(team.device) for training in (True, False)}
        self._window: list[_Entry] = []
        self._scheduled: set[tuple[int, str]] = set()  # settings that were changed between batches
        self._lost_gradients: str | None = None
        self._copies_batches = {True: True, False: True}  # by whether it is training
        self._read_tree()
        # Of the batch in progress:
        self._traces: Traces | None = None
        self._running: tuple[_Entry, Part | None] | None = None
        self._setback: Setback | None = None
        self._passes = 1
        self._result: Any = None

    def _read_tree(self) -> None:
        self._tree = ModuleTree(self._model)
        self._metrics = [module for module in self._tree.modules if is_metric(module)]

    def train(self, task: Task, *, opens: bool, closes: bool, lost_gradients: str | None = None) -> Any:
        """Adds a batch's gradient. Collective.

        A failure drops the gradients of the whole accumulation window, so its batches are kept from the
        one that `opens` it to the one that `closes` it. `lost_gradients` says why that is not enough.
        """
        if opens:
            self._window, self._lost_gradients = [], lost_gradients
        if self._window:
            now = settings(self._model)
            self._scheduled |= {
                key
                for key, (_, value) in self._window[-1].settings.items()
                if now.get(key, (0, 0))[1] is not value
            }
        self._window.append(_Entry(task))
        try:
            return self._run(self.team, self._window, training=True, closes=closes)
        finally:
            if closes or not task.size.can_shrink:
                self._window = []

    def evaluate(self, task: Task, *, alone: bool = False) -> Any:
        """Collective, unless `alone`: that is for ranks that need not have equally many batches."""
        return self._run(
            Team(self.team.device) if alone else self.team, [_Entry(task)], training=False, closes=True
        )

    def _run(self, team: Team, window: list[_Entry], training: bool, closes: bool) -> Any:
        current, todo, failures = window[-1], window[-1:], 0
        if self._tree.is_stale():
            self._read_tree()
        try:
            self.engine.prepare(training)
            while setback := team.attempt(lambda: self._attempt(team, window, todo, training, closes)):  # noqa: B023
                self._undo(team, window, training, failures)
                if setback.fatal:
                    raise setback.fatal
                self._setback, todo, failures = setback, window, failures + 1
                self.retries += 1
            current.task.size.succeeded(self._passes)
            if current.kept and not failures:
                self._copies_batches[training] = current.kept.was_changed()
            return self._result
        finally:
            self._traces = self._running = self._setback = self._result = None

    def _undo(self, team: Team, window: list[_Entry], training: bool, failures: int) -> None:
        self.engine.reset(training) if team is self.team else self.engine.reset_alone()
        if window[-1].task.release:
            window[-1].task.release()
        if window[0].start:
            window[0].start.restore()
        if self._traces:
            self._traces.restore()
        if failures:
            gc.collect()  # slow, so only if the young generations were not enough
        if team.device.type == "cuda":
            torch.cuda.empty_cache()

    def _attempt(
        self, team: Team, window: list[_Entry], todo: list[_Entry], training: bool, closes: bool
    ) -> None:
        current = window[-1]
        if self._setback:
            self._shrink(team, current.task, training)
        self._running = current, None
        owners = [module for module in self._tree.modules if module._buffers]
        if current.kept is None:
            current.kept = KeptBatch(
                current.task.batch, self._copies_batches[training] and current.task.size.can_shrink
            )
        if current.start is None:
            current.start = self._recorders[training].snapshot(
                owners, window[-2].end if len(window) > 1 else None
            )
        if self._traces is None:
            self._traces = Traces(self._tree.modules, [*self._metrics, *current.task.metrics])
        for entry in todo:
            if len(todo) > 1:
                self._traces.restore()  # earlier batches have been counted already
                if entry is not todo[0] and entry.start:
                    entry.start.restore()
                    if entry.task.before_replay:
                        entry.task.before_replay()
            with nullcontext() if entry is current else self._settings_of(entry):
                outcomes = self._run_passes(team, entry, training, entry is current, owners)
        self._result = current.task.finish(outcomes, self._traces)
        if not closes:
            current.end = self._recorders[training].mark(owners)
            current.settings = settings(self._model)

    @contextmanager
    def _settings_of(self, entry: _Entry) -> Iterator[None]:
        """An earlier batch is replayed under the settings that it first ran with."""
        with ExitStack() as stack:
            for key in self._scheduled.intersection(entry.settings):
                module, value = entry.settings[key]
                stack.enter_context(replaced(module, key[1], value))
            yield

    def _run_passes(
        self, team: Team, entry: _Entry, training: bool, is_current: bool, owners: list[nn.Module]
    ) -> list[Outcome]:
        task, kept = entry.task, entry.kept
        assert kept is not None
        self._running = entry, None
        parts = [Part(kept.take(), 1.0, 0)]
        rank_share = 1.0

        def agree(passes: int) -> int:
            nonlocal rank_share
            counts, weights = zip(*team.exchange([passes, task.rank_weight]), strict=True)
            rank_share = task.rank_weight * team.size / (sum(weights) or 1)
            return int(max(counts))

        if task.size.value is not None:
            parts = task.splitter.cut(parts[0].batch, task.size.value, agree)
        parts = trainable(parts) if training and len(parts) > 1 else parts
        self._passes, outcomes = len(parts), []
        for index, part in enumerate(parts):
            self._running, is_last = (entry, part), is_current and index == len(parts) - 1
            with self.engine.accumulating() if training and not is_last else nullcontext():
                if part.counts and task.counts:
                    outcomes.append(
                        Outcome(task.run(Pass(part.batch, part.share, is_last, rank_share)), *part[1:3])
                    )
                    continue
                state = self._recorders[training].snapshot(owners, None)
                traces = Traces(self._tree.modules, [*self._metrics, *task.metrics])
                task.run(Pass(kept.again(part.batch), 0.0, is_last))
                state.restore()
                traces.restore()
        return outcomes

    def _shrink(self, team: Team, task: Task, training: bool) -> None:
        """Agrees on half the part that failed."""
        assert self._setback and self._running
        error, (entry, part), wanted = self._setback.out_of_memory, self._running, sys.maxsize
        if error is not None:
            if not task.size.can_shrink:
                raise OutOfMemoryError(f"{error}\nAutoMicrobatch would split the batch and go on.") from error
            if training and self._lost_gradients:
                raise OutOfMemoryError(f"Cannot redo the step: {self._lost_gradients}\n{error}") from error
            batch = entry.kept.peek() if entry.kept else entry.task.batch
            try:
                samples = part.samples if part and part.samples else entry.task.splitter.samples(batch)
            except BatchError as unsplittable:
                raise BatchError(f"Out of memory. {unsplittable}") from error
            samples = min(samples, task.size.value or samples)
            if samples <= 1:
                raise OutOfMemoryError(
                    f"Out of memory at one sample, so the batch cannot be split any further: {error}"
                ) from error
            wanted = -(-samples // 2)
        agreed = min(team.exchange([wanted]))[0]
        self._setback = None
        if agreed != sys.maxsize:
            task.size.shrink(agreed)
            if self.on_shrink:
                self.on_shrink(task, training, entry.kept.peek() if entry.kept else entry.task.batch)
