"""The accumulation window. A failure drops all of its gradients, so its batches are kept for a replay."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from keepstep._containers.batches import tensors
from keepstep._distributed import as_final, is_out_of_memory, unless_out_of_memory, wait_for_device
from keepstep._engines import DDP
from keepstep._engines.topology import Topology
from keepstep._errors import ConfigurationError, OutOfMemoryError
from keepstep._heap import instances_of
from keepstep._report import listing
from keepstep._step.interface import Host, Microbatch, Step
from keepstep._step.state.batch.snapshot import KeptBatch
from keepstep._step.state.model.buffers import Check
from keepstep._step.state.optimizer.outside_gradients import OutsideGradients
from keepstep._step.state.optimizer.schedules import BatchSchedule, Values, changes
from keepstep._step.state.outside.reach import Reach
from keepstep._step.state.saver import PythonState, SavedState, StateSaver
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.host_copies import HostCopy

# How many autograd nodes this thread has made. If torch cannot tell, `object()` equals no earlier count.
nodes_made: Any = getattr(torch.autograd, "_get_sequence_nr", object)


@dataclass
class Record:
    """A batch, with all that it takes to run it again."""

    step: Step
    schedule: BatchSchedule
    kept: KeptBatch | None = None
    start: SavedState | None = None
    end: SavedState | None = None
    python: PythonState | None = None  # at its start
    loss: HostCopy | None = None  # of its latest run, if that was one pass
    has_zeroed: bool = False
    around_zero_grad: tuple[SavedState, SavedState] | None = None
    python_around_zero_grad: tuple[PythonState, PythonState] | None = None
    schedule_around_zero_grad: tuple[Values, Values] | None = None


class Window:
    """Evaluation has one too, which each batch opens and closes."""

    def __init__(self, host: Host, topology: Topology, saver: StateSaver, is_training: bool) -> None:
        self.saver, self.is_training = saver, is_training
        self.records: list[Record] = []
        self.running: Record | None = None
        self.latest: Record | None = None  # if it `keeps_latest`, until a guard takes it
        self.keeps_latest = False  # whether a guard may run a batch again after its window has closed
        self.is_closed = True  # whether the optimizer steps after the latest batch
        self.cleared_at = -1  # `nodes_made` at a `zero_grad`. With no autograd node since, no gradient waits.
        self._host, self._topology, self.engine = host, topology, topology.engine
        self.outside = OutsideGradients(host, topology)
        self.count = 0  # of the windows that have been opened
        self._batches, self._stamp, self._problem = 0, object(), ""
        self._searched: set[Hashable] = set()  # the variants of the steps whose places are known
        # Gradients that no replay brings back, if any item is true. Read only after a failure: it syncs.
        self._foreign: Sequence[object] | None = ()  # None until `save_start` has looked

    def add(self, step: Step) -> bool:
        """True if the batch opens the window. An engine that counts batches overrules the step."""
        counted = self.engine.closes_window() if self.is_training else True
        opens = self.is_closed or (counted is None and step.has_zero_grad)
        self.is_closed, self._batches = step.closes_window if counted is None else counted, self._batches + 1
        if opens:
            self.records, self.count = [], self.count + 1
        if opens and self.is_training:
            self.saver.weights.close_window()
            self._foreign = () if self.cleared_at == nodes_made() else None
            self._topology.open_window()
        elif not opens and self._stamp != self.engine.gradient_stamp(self.parameters()):
            self._foreign = [True]
            self.saver.weights.close_window()  # the optimizer may have stepped unannounced
        if self.is_training:
            if self._batches == 1:
                self._search(is_thorough=False)
            self.outside.before_batch(opens)
        self.records.append(Record(step, BatchSchedule(self.saver.schedules.read())))
        return opens

    def _search(self, is_thorough: bool) -> None:
        """No trainer tells of all optimizers and schedulers, so this looks at all objects. It is slow."""
        optimizers = instances_of(Optimizer)
        self.outside.follow(optimizers)
        self.saver.schedules.follow(optimizers, is_thorough)

    def _reach(self, enters_frameworks: bool = True) -> Reach:
        others = self.records[-1].step.reaches()
        return Reach(self.saver.with_attributes, others, self.is_training, enters_frameworks)

    def watch_unsaved(self) -> None:
        """After a failure, and before the step runs again."""
        self.saver.outside.watch_unsaved(
            lambda: (self._reach(enters_frameworks=False), self.saver.contents())
        )

    @property
    def _looks_closely(self) -> bool:
        """At batch 1, 2, 4 and so on, since it is slow."""
        return self._batches.bit_count() == 1

    def save_outside(self) -> None:
        """Before a batch first runs."""
        step = self.records[-1].step
        weights = [each for _, each in tensors(step.batch) if each.requires_grad and each.is_leaf]
        if self._looks_closely or step.variant not in self._searched:
            self._searched.add(step.variant)
            reach = self._reach()
            self.saver.outside.places.add(reach)
            weights += reach.weights()
        if self.is_training and weights:
            self.outside.follow_weights(weights, has_run=False)
        self.saver.outside.begin_batch(step.reaches())

    def parameters(self) -> Iterator[Tensor]:
        groups = [g["params"] for each in self._host.optimizers() for g in getattr(each, "param_groups", ())]
        return chain.from_iterable(groups) if groups else self._host.model.parameters()

    def save_start(self) -> None:
        """Inside the first attempt, because it allocates."""
        record, (first, *_) = self.records[-1], self.records
        if record.start is None:
            if self.is_training and record is first:
                self.saver.weights.open_window()
            elif self.is_training:
                self.saver.weights.look(by_value=True)
            record.python = self.saver.save_python(of_all=self.count == 1, since=first.python)
            record.start = self.saver.save(self._check_of_buffers())
            if self.is_training:
                self.saver.weights.keep(record.start.weights)
        if self._foreign is None and (not first.step.has_zero_grad or first.has_zeroed):
            self._foreign = self.engine.waiting_gradients(self.parameters())

    def _check_of_buffers(self) -> Check:
        # Only the first window starts from certain copies, which would hide a change between its batches.
        if self.count == 1:
            return Check.NOW
        # A check reads all constant buffers, so it is made ever more rarely.
        if self._looks_closely:
            return Check.LATE
        return Check.NONE

    def after_forward(self, microbatch: Microbatch) -> None:
        """The trainer's `zero_grad` runs once. What its hooks have changed is changed again in a retry."""
        record = self.running
        if record is None:
            return
        if record.around_zero_grad and microbatch.is_first:
            record.around_zero_grad[1].restore(unless_equal_to=record.around_zero_grad[0])
        if record.python_around_zero_grad and microbatch.is_first:
            record.python_around_zero_grad[1].redo(record.python_around_zero_grad[0])
        if record.schedule_around_zero_grad:
            self.saver.schedules.write(changes(*record.schedule_around_zero_grad))
        if record is self.records[-1]:
            self.saver.outside.redo_zero_grad()
        if record.step.has_zero_grad and not record.has_zeroed:
            self._zero_grad(record, is_split=microbatch.part is not None)
            self.save_start()

    def _zero_grad(self, record: Record, is_split: bool) -> None:
        if not record.step.zero_grad_runs_user_code:
            record.step.zero_grad()
            record.has_zeroed = True
            return
        state = self.saver.save()
        schedule = self.saver.schedules.read()
        python = self.saver.save_python(of_all=False)
        with self.saver.outside.around_zero_grad(is_split):
            record.step.zero_grad()
        record.python_around_zero_grad = python, self.saver.save_python(of_all=False, since=python)
        record.schedule_around_zero_grad = schedule, self.saver.schedules.read()
        record.around_zero_grad = state, self.saver.save()
        record.has_zeroed = True

    def note_changes(self, has_run_once: bool) -> None:
        """After a batch's passes, learns which weights and attributes its step changes."""
        if self.is_training:
            self.saver.weights.look(by_value=True)
        if has_run_once and self._looks_closely:
            self.saver.outside.note_changes()
        if python := self.records[-1].python:
            if self._batches == 1:
                self.saver.note_changes(list(python.attributes.changed()))
            self.saver.note_changes(python.attributes.written_without_copy())

    def end_batch(self, keeps_batches: bool) -> None:
        self.saver.outside.end_batch()
        self.outside.after_passes()
        self.release_batches(self.records)
        if self.keeps_latest:
            self.latest = self.records[-1]
        if self.is_closed or not keeps_batches:
            self.records, self.running, self._stamp = [], None, object()
            if self.is_training:
                self.saver.weights.close_window()
            return
        self._stamp = self.engine.gradient_stamp(self.parameters())
        with unless_out_of_memory():  # the ranks have voted, so it is too late to redo the batch
            self.records[-1].end = self.saver.save(largest=SMALL)
            return
        self.records[-1].end = self.saver.save(largest=-1)

    def discard(self) -> None:
        """Forgets batches that were run only to be watched."""
        self.records = []
        self.latest = None
        self.is_closed = True
        self.saver.weights.close_window()

    def release_batches(self, records: Sequence[Record]) -> None:
        """Only a batch that is running needs device memory."""
        for record in records:
            if record.kept:
                record.kept.release()
                record.step.batch = None

    def reset_engines(self, ranks: int) -> None:
        if len(self.records) > 1 or self._foreign is None:
            self.save_start()  # the attempt may have failed before it, and `rewind` will lose that state
        wait_for_device(self.saver.device)
        self._problem = self._topology.reset(self.is_training, ranks)
        if self.is_training:
            self.engine.drop_gradients(self.parameters())
            self._search(is_thorough=True)
            self.outside.follow_weights(self._reach().weights(), has_run=True)
            self._problem = self.outside.drop() or self._problem

    def reset_after_probes(self, ranks: int, has_failed: bool) -> None:
        """Of the evaluation's window. Finding the other engines is slow, and only a failure needs it."""
        wait_for_device(self.saver.device)
        if has_failed:
            self._topology.reset(False, ranks)
        else:
            self.engine.reset(False)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a loop's `step` and `zero_grad`. In the middle of a window, accelerate's do nothing."""
        optimizers = self.engine.stepping(self._host.optimizers())
        has_stepped = False

        def before_step(*_: object) -> None:
            nonlocal has_stepped
            has_stepped = True
            if not self.is_closed and isinstance(self.engine, DDP) and self._host.world_size > 1:
                problem = "The optimizer steps on gradients that DDP has not averaged, as the window is open."
                raise ConfigurationError(f"{problem} {self._host.accumulation_advice}")

        if not optimizers:  # its step cannot be seen
            before_step()
        with ExitStack() as hooks:
            for optimizer in optimizers:
                hooks.enter_context(optimizer.register_step_pre_hook(before_step))
            yield
        if has_stepped:
            self.is_closed = True
            if not self.engine.gradients(self.parameters()):
                self.cleared_at = nodes_made()

    def skip_step(self) -> None:
        wait_for_device(self.saver.device)
        self.engine.skip_step()

    def rewind(self) -> None:
        """Puts back the saved state of the window's start. The learning rate stays at its latest batch's."""
        self.saver.schedules.restore(self.records[-1].schedule)
        self.saver.outside.rewind()
        first = self.records[0]
        if first.start and first.python:
            self.saver.weights.look(by_value=self.is_training)
            first.start.restore()
            first.python.restore()

    def verify(self, error: BaseException | None) -> None:
        """Raises unless a replay gives all that the failure has undone."""
        lost = f"it would lose gradients from outside this window's batches. {self._host.accumulation_advice}"
        if problem := lost if any(self._foreign or ()) else self._problem:
            if error and not is_out_of_memory(error, certainly=True):
                raise as_final(error)
            raise OutOfMemoryError(f"Cannot redo the step: {problem}\n{error or ''}") from error
        if self.records[0].start:
            self.records[0].start.verify()
        if problem := self.lacking_copies():
            raise OutOfMemoryError(problem)

    def lacking_copies(self) -> str:
        """Why a redo would not be exact, if the step has written to a weight or an attribute with no copy."""
        first = self.records[0]
        if not (first.start and first.python):
            return ""
        attributes = first.python.attributes
        lost = list(map(attributes.label, attributes.written_without_copy()))
        if self.is_training:
            lost += self.saver.weights.lost(first.start.weights)
        if not lost:
            return ""
        return f"Cannot redo the step: it has changed {listing(lost, 3)}, of which there is no copy."

    def replay(self) -> Iterator[Record]:
        """Each record. What was changed between two batches is changed again before the later one."""
        yield self.records[0]
        for earlier, later in pairwise(self.records):
            if later.start:
                later.start.restore(unless_equal_to=earlier.end)
            if later.python:
                later.python.restore()
            later.step.before_replay()
            yield later
