"""Runs each batch on all ranks together: in parts if need be, and again after an abandoned attempt."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import nn

from keepstep._distributed.coordinator import Coordinator, FailedAttempt, Redo
from keepstep._distributed.failures import drop_queued_backward
from keepstep._engines.base import Engine
from keepstep._errors import BatchError, OutOfMemoryError
from keepstep._patching import replaced
from keepstep._report import warn
from keepstep._step.kept_batch import KeptBatch
from keepstep._step.merging import Outcome
from keepstep._step.rules import Rules
from keepstep._step.sizing import Microbatch, trainable
from keepstep._step.snapshot import Mark, Recorder, Snapshot
from keepstep._step.tasks import IDLE, Pass, Task
from keepstep._step.traces import Traces, is_metric, settings
from keepstep._tree import ModuleTree


@dataclass
class _Entry:
    """A batch whose gradient awaits the optimizer."""

    task: Task
    kept: KeptBatch | None = None
    start: Snapshot | None = None
    end: Mark | None = None
    has_no_loss: bool = False
    settings: dict[tuple[int, str], tuple[nn.Module, Any]] = field(default_factory=dict)  # as it left them


class Stepper:
    def __init__(self, coordinator: Coordinator, engine: Engine, model: nn.Module) -> None:
        self.coordinator, self.engine = coordinator, engine
        self.rules = Rules()
        self.retries = self.skipped_batches = 0
        self.closes_window = True  # whether the optimizer steps after the latest batch
        self.on_shrink: Callable[[Task, bool, Any], None] | None = None
        self._model = model
        changing = set[int]()
        self._recorders = {training: Recorder(coordinator.device, changing) for training in (True, False)}
        self._window: list[_Entry] = []
        self._scheduled: set[tuple[int, str]] = set()  # settings that were changed between batches
        self._lost_gradients: str | None = None
        self._changes_batches: dict[bool, bool] = {}  # by whether it is training, once a batch has shown it
        self._read_tree()
        # Of the batch in progress:
        self._traces: Traces | None = None
        self._running: tuple[_Entry, Microbatch | None] | None = None
        self._setback: FailedAttempt | None = None
        self._passes = 1
        self._result: Any = None

    def _read_tree(self) -> None:
        self._tree = ModuleTree(self._model)
        self._buffers = [module._buffers for module in self._tree.modules]
        self._metrics = [module for module in self._tree.modules if is_metric(module)]

    def train(self, task: Task, *, opens: bool, closes: bool, lost_gradients: str | None = None) -> Any:
        """Adds a batch's gradient. Collective.

        A failure drops the gradients of the whole accumulation window, so its batches are kept from the
        one that `opens` it to the one that `closes` it. `lost_gradients` says why that is not enough.
        An engine that counts batches itself overrules all three.
        """
        if (is_mid_window := self.engine.is_mid_window()) is not None:
            opens, closes, lost_gradients = not is_mid_window, bool(self.engine.closes_window()), None
        self.closes_window = closes
        if opens:
            self._window, self._lost_gradients = [], lost_gradients
            self.rules.open_window()
        if self._window:
            now = settings(self._model)
            self._scheduled |= {
                key
                for key, (_, value) in self._window[-1].settings.items()
                if now.get(key, (0, 0))[1] is not value
            }
        self._window.append(_Entry(task))
        try:
            return self._run(self.coordinator, self._window, training=True, closes=closes)
        finally:
            if closes or not task.size.may_split:
                self._window = []

    def evaluate(self, task: Task, *, alone: bool = False) -> Any:
        """Collective, unless `alone`: that is for ranks that need not have equally many batches."""
        return self._run(
            Coordinator(self.coordinator.device) if alone else self.coordinator,
            [_Entry(task)],
            training=False,
            closes=True,
        )

    def changes_made_by(self, action: Callable[[], None]) -> Snapshot:
        """For what a pass runs only once. A later attempt restores the result, in place of running it."""
        recorder, owners = self._recorders[True], self._owners()
        before = recorder.mark(owners)
        action()
        return recorder.snapshot(owners, before)

    def _run(self, coordinator: Coordinator, window: list[_Entry], training: bool, closes: bool) -> Any:
        current, todo, failures = window[-1], window[-1:], 0
        if self._tree.is_stale():
            self._read_tree()
        try:
            self.engine.prepare(training)
            while setback := coordinator.attempt(
                partial(self._attempt, coordinator, window, todo, training, closes)
            ):
                self._undo(coordinator, window, training)
                if setback.fatal:
                    raise setback.fatal
                self._setback, todo, failures = setback, window, failures + 1
                self.retries += 1
            self.skipped_batches += training and self.rules.is_uneven
            current.task.size.succeeded(self._passes)
            if current.kept and not failures and not self._changes_batches.get(training):
                self._changes_batches[training] = current.kept.was_changed()
            return self._result
        finally:
            self._traces = self._running = self._setback = self._result = None

    def _undo(self, coordinator: Coordinator, window: list[_Entry], training: bool) -> None:
        if coordinator is self.coordinator:
            self.rules.abandon()
        if training:
            self.rules.open_window()
        if coordinator is self.coordinator:
            self.engine.reset(training)
        else:
            self.engine.reset_alone()
        if window[-1].task.release:
            window[-1].task.release()
        if len(window) > 1:  # the failure may have come before it, and the buffers are about to go back
            self._record_start(window, training, self._owners())
        if window[0].start:
            window[0].start.restore()
        if self._traces:
            self._traces.restore()
        if training:
            drop_queued_backward()
        gc.collect()  # a cycle that holds activations may be of any generation
        if coordinator.device.type == "cuda":
            torch.cuda.empty_cache()

    def _attempt(
        self, coordinator: Coordinator, window: list[_Entry], todo: list[_Entry], training: bool, closes: bool
    ) -> None:
        current = window[-1]
        if self._setback:
            self._shrink(coordinator, current.task, training)
            if window[0].start:
                window[0].start.verify()
        self._running = current, None
        owners = self._owners()
        if current.kept is None:
            copies = self._changes_batches.get(training, True) and current.task.size.can_shrink
            current.kept = KeptBatch(current.task.batch, copies)
        self._record_start(window, training, owners)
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
                outcomes = self._run_passes(coordinator, entry, training, entry is current, owners)
        self._result = current.task.finish(outcomes, self._traces)
        if not closes and current.task.size.may_split:
            current.end = self._recorders[training].mark(owners)
            current.settings = settings(self._model)

    def _owners(self) -> list[nn.Module]:
        return list(compress(self._tree.modules, self._buffers))

    def _record_start(self, window: list[_Entry], training: bool, owners: list[nn.Module]) -> None:
        if window[-1].start is None:
            since = window[-2].end if len(window) > 1 else None
            window[-1].start = self._recorders[training].snapshot(owners, since)

    @contextmanager
    def _settings_of(self, entry: _Entry) -> Iterator[None]:
        """An earlier batch is replayed under the settings that it first ran with."""
        with ExitStack() as stack:
            for key in self._scheduled.intersection(entry.settings):
                module, value = entry.settings[key]
                stack.enter_context(replaced(module, key[1], value))
            yield

    def _cut(
        self, coordinator: Coordinator, task: Task, batch: Any, training: bool
    ) -> tuple[list[Microbatch], float]:
        """The parts of a batch, equally many on all ranks, and this rank's share of the ranks' weight."""
        if task.size.value is None:
            return [Microbatch(batch, 1.0, 0)], 1.0
        rank_share = 1.0

        def agree(passes: int) -> int:
            nonlocal rank_share
            counts, weights = zip(*coordinator.exchange([passes, task.rank_weight]), strict=True)
            rank_share = task.rank_weight * coordinator.size / (sum(weights) or 1)
            return int(max(counts))

        if batch is IDLE:
            return [Microbatch(IDLE, 1.0, 0)] * agree(1), 0.0
        parts = task.splitter.cut(batch, task.size.value, agree)
        return trainable(parts) if training and len(parts) > 1 else parts, rank_share

    def _run_passes(
        self,
        coordinator: Coordinator,
        entry: _Entry,
        training: bool,
        is_current: bool,
        owners: list[nn.Module],
    ) -> list[Outcome]:
        task, kept, rules = entry.task, entry.kept, self.rules if coordinator is self.coordinator else Rules()
        assert kept is not None
        self._running = entry, None
        parts, rank_share = self._cut(coordinator, task, kept.take(), training)
        self._passes, outcomes, has_losses = len(parts), [], set()
        for index, part in enumerate(parts):
            self._running, is_last = (entry, part), is_current and index == len(parts) - 1
            counts = part.counts and task.counts
            state = (
                self._recorders[training].snapshot(owners, None) if rules.may_discard or not counts else None
            )
            traces = None if counts else Traces(self._tree.modules, [*self._metrics, *task.metrics])
            step = Pass(
                part.batch if counts else kept.again(part.batch), part.share * counts, is_last, rank_share
            )
            with self.engine.accumulating() if training and not is_last else nullcontext():
                rules.begin(
                    training, is_last and len(parts) == 1 and task.ends_with_backward, entry.has_no_loss
                )
                value = task.run(step)
                rules.end()
            if state and (rules.is_discarded or not counts):
                state.restore(with_random=not counts)
                state.verify()
            if traces:
                traces.restore()
            else:
                outcomes.append(Outcome(value, part.share, part.samples))
            has_losses.add(rules.has_loss)
            if len(has_losses) > 1:
                warn("Only some parts of a split batch gave a loss, so this rank skips the whole batch.")
                entry.has_no_loss = True
                raise Redo
        return outcomes

    def _shrink(self, coordinator: Coordinator, task: Task, training: bool) -> None:
        """Agrees on half the part that failed."""
        assert self._setback and self._running
        error, (entry, part) = self._setback.out_of_memory, self._running
        wanted = task.size.value or sys.maxsize
        if error is not None:
            if not task.size.can_shrink:
                raise OutOfMemoryError(f"{error}\nAutoMicrobatch would split the batch and go on.") from error
            if training and self._lost_gradients:
                raise OutOfMemoryError(f"Cannot redo the step: {self._lost_gradients}\n{error}") from error
            batch = entry.kept.peek() if entry.kept else entry.task.batch
            try:
                if batch is IDLE:  # it runs nothing of its own, so there is nothing to make smaller
                    raise OutOfMemoryError(f"Out of memory while standing in: {error}") from error
                samples = part.samples if part and part.samples else entry.task.splitter.samples(batch)
            except BatchError as unsplittable:
                raise BatchError(f"Out of memory. {unsplittable}") from error
            samples = min(samples, task.size.value or samples)
            if samples <= 1:
                raise OutOfMemoryError(
                    f"Out of memory at one sample, so the batch cannot be split any further: {error}"
                ) from error
            wanted = -(-samples // 2)
        agreed = min(coordinator.exchange([wanted]))[0]
        self._setback = None
        if agreed != (task.size.value or sys.maxsize):
            task.size.shrink(agreed)
            if self.on_shrink:
                self.on_shrink(task, training, entry.kept.peek() if entry.kept else entry.task.batch)
