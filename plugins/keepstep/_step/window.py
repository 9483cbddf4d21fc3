"""The accumulation window: the batches whose gradients are waiting for the optimizer.

A failure drops all of the window's gradients, because the failed pass has added an unknown part to them.
So the window keeps each of its batches, with the state that the batch started from, for a replay.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, pairwise

import torch
from torch import Tensor
from torch.optim import Optimizer

from keepstep._containers.batches import tensors
from keepstep._distributed import as_final, is_out_of_memory, unless_out_of_memory, wait_for_device
from keepstep._engines import DDP, Zero
from keepstep._engines.topology import Topology
from keepstep._errors import ConfigurationError, OutOfMemoryError
from keepstep._report import listing
from keepstep._step.host import Host, LoopSpec
from keepstep._step.manual_history import ManualHistory
from keepstep._step.manual_step import ManualStep
from keepstep._step.state.batch.snapshot import BatchSnapshot, OuterState
from keepstep._step.state.gathered_copies import GatheredCopies
from keepstep._step.state.manual_start import ManualStart
from keepstep._step.state.model.buffers import Check
from keepstep._step.state.optimizer.opening_gradients import OpeningGradients
from keepstep._step.state.optimizer.outside_gradients import OutsideGradients
from keepstep._step.state.optimizer.schedules import BatchSchedule
from keepstep._step.state.saver import PythonState, StateSaver, TensorState
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.zero_grad import ZeroGradChanges, record_zero_grad
from keepstep._step.step import Microbatch, Step, ZeroGrad

# It counts the autograd nodes that this thread has made. If torch cannot, `object()` equals no earlier count.
_nodes_made: Callable[[], object] = getattr(torch.autograd, "_get_sequence_nr", object)


@dataclass
class Record:
    """A batch, with all that it takes to run it again."""

    step: Step
    schedule: BatchSchedule
    kept: BatchSnapshot | None = None
    # The model's tensors and Python attributes before the batch, and its small tensors after it.
    start: TensorState | None = None
    python: PythonState | None = None
    end: TensorState | None = None
    # The loss of its latest run, if that was one pass.
    loss: HostCopy | None = None
    has_zeroed: bool = False
    # What the trainer's `zero_grad` has changed, if that runs hooks of the user's.
    zero_grad_changes: ZeroGradChanges | None = None
    # A manual step is never replayed for a later one, which instead starts from the gradients that it finds.
    manual: ManualStart | None = None

    @property
    def awaits_zero_grad(self) -> bool:
        return self.step.spec.zero_grad is not ZeroGrad.ELSEWHERE and not self.has_zeroed


class Window:
    """Each optimizer has one. So has evaluation, whose every batch opens and closes it."""

    def __init__(
        self,
        host: Host,
        loop: LoopSpec,
        topology: Topology,
        saver: StateSaver,
        outside_gradients: OutsideGradients,
        is_training: bool,
    ) -> None:
        self.loop = loop
        self.engine = topology.engine
        self.saver = saver
        self.outside_gradients = outside_gradients
        self.is_training = is_training
        self.records: list[Record] = []
        # The batch that an attempt is running. In a replay it may be an earlier one.
        self.running: Record | None = None
        # If a guard may run a batch again after its window has closed, the latest is kept until it is taken.
        self.keeps_latest = False
        self.latest: Record | None = None
        # Whether the optimizer steps after the latest batch.
        self.is_closed = True
        # Whether any rank has had a loss since the window opened. Only Lockstep lets that be false.
        self.has_loss = True
        self.manual_history = ManualHistory(host, topology.engine)
        # How often the window has opened.
        self.count = 0
        self._host = host
        self._topology = topology
        self._batches = 0
        # The variants of the steps whose code has been searched for the state that it names.
        self._searched: set[Hashable] = set()
        # The gradients' identity after the last batch. If it differs at the next, other code changed them.
        self._stamp = object()
        # The count of autograd nodes at a `zero_grad`. With no new node since, no gradient can be waiting.
        self._cleared_at: object = -1
        # If any item is true, there are gradients that no replay would bring back. Reading an item syncs the
        # device, so that is done only after a failure. It is None until `save_start` has looked.
        self._foreign_gradients: Sequence[object] | None = ()
        # If they are kept, they take the place of `_foreign_gradients`.
        self._opening_gradients: OpeningGradients | None = None
        # They are watched only where several optimizers may take turns.
        self._gathered_copies: GatheredCopies | None = None
        # Why the engines' latest reset has lost something, if it has.
        self._reset_problem = ""

    def optimizers(self) -> Sequence[Optimizer]:
        return self._host.optimizers()

    def parameters(self) -> Iterator[Tensor]:
        """Returns those of all optimizers, since a failure drops the gradients of all."""
        groups = []
        for optimizer in self._host.optimizers():
            for group in getattr(optimizer, "param_groups", ()):
                groups.append(group["params"])
        if groups:
            return chain.from_iterable(groups)
        return self._host.model.parameters()

    # A healthy batch calls the methods from here to `end_batch`, in this order.

    def add(self, step: Step) -> bool:
        """Makes the step's batch the window's latest. Returns whether it opens the window."""
        closes: bool | None = True
        if self.is_training:
            # An engine that counts batches overrules the step.
            closes = self.engine.closes_window()
        opens = self.is_closed or isinstance(step, ManualStep)
        if closes is None:
            closes = step.spec.closes_window
            opens |= step.spec.zero_grad is not ZeroGrad.ELSEWHERE
        self.is_closed = closes
        self._batches += 1
        if opens:
            self._open()
        elif self._stamp != self.engine.gradient_stamp(self.parameters()):
            # Other code has changed the gradients, or the optimizer has stepped unannounced.
            self.rule_out_replay()
        if self.is_training:
            if not self.saver.has_found_optimizers:
                self.outside_gradients.follow(self.saver.find_optimizers(after_failure=False))
            self.outside_gradients.before_batch(opens)
        self.records.append(Record(step, BatchSchedule(self.saver.schedules.read())))
        return opens

    def _open(self) -> None:
        self.records = []
        self._opening_gradients = None
        self._gathered_copies = None
        self.count += 1
        if not self.is_training:
            return
        self.saver.weights.close_window()
        self._foreign_gradients = None
        if self._cleared_at == _nodes_made():
            self._foreign_gradients = ()
        self._topology.open_window()

    def begin_batch(self) -> None:
        self.running = self.records[-1]
        self.saver.refresh()
        self.engine.prepare(self.is_training)
        if isinstance(self.running.step, ManualStep):
            # A reset drops the gradients of all the model's parameters, also those with no optimizer.
            parameters = list(dict.fromkeys(chain(self.parameters(), self._host.model.parameters())))
            self._gathered_copies = self.manual_history.gathered_copies()
            self.running.manual = ManualStart(self.engine, parameters, self.saver.scalers)
            self._foreign_gradients = ()

    def keeping_gradients(self, may_keep: bool) -> AbstractContextManager[object]:
        """Surrounds a batch's attempts. If it `may_keep` them, a redo starts from those before the window."""
        if may_keep and self.is_training and len(self.records) == 1 and self._foreign_gradients is None:
            parameters = list(dict.fromkeys(chain(self.parameters(), self._host.model.parameters())))
            self._opening_gradients = OpeningGradients(self.engine, parameters)
            self._gathered_copies = GatheredCopies(self.engine)
            self._foreign_gradients = ()
        if self._opening_gradients is None:
            return nullcontext()
        return self._opening_gradients.watching()

    def save_outside(self, outer_state: OuterState | None) -> None:
        """Saves the state outside the model that the step's code names, before the batch first runs."""
        step = self.records[-1].step
        weights = [each for _, each in tensors(step.batch) if each.requires_grad and each.is_leaf]
        if self._looks_closely or step.spec.variant not in self._searched:
            self._searched.add(step.spec.variant)
            weights += self.saver.find_outside_state(step.reaches(), self.is_training)
        if self.is_training and weights:
            self.outside_gradients.follow_weights(weights, has_run=False)
        self.saver.outside.begin_batch(step.reaches(), outer_state.places if outer_state else None)

    def save_start(self) -> None:
        """Saves the model's state before the latest batch. It allocates, so it runs inside an attempt."""
        first = self.records[0]
        record = self.records[-1]
        if record.start is None:
            if self.is_training and record is first:
                self.saver.weights.open_window()
                if record.manual and not self.manual_history.has_stepped:
                    # The step may update the weights by hand, through `.data`, and not in every batch.
                    self.saver.weights.compare_values()
            elif self.is_training:
                self.saver.weights.look(by_value=True)
            record.python = self.saver.save_python(of_all=self.count == 1, since=first.python)
            record.start = self.saver.save(self._check_of_buffers())
            if self.is_training:
                self.saver.weights.keep(record.start.weights)
        # Gradients that the trainer is about to clear are no loss.
        if self._foreign_gradients is None and not first.awaits_zero_grad:
            self._foreign_gradients = self.engine.waiting_gradients(self.parameters())

    def after_forward(self, microbatch: Microbatch) -> None:
        """Runs the trainer's `zero_grad`, once. In a retry, it repeats what its hooks have changed."""
        record = self.running
        if record is None:
            return
        if record.zero_grad_changes:
            record.zero_grad_changes.redo(self.saver, microbatch.is_first)
        if record is self.records[-1]:
            self.saver.outside.redo_zero_grad()
        if record.awaits_zero_grad:
            self._zero_grad(record, is_split=microbatch.part is not None)
            record.has_zeroed = True
            self.save_start()

    def _zero_grad(self, record: Record, is_split: bool) -> None:
        if record.step.spec.zero_grad is not ZeroGrad.AFTER_FORWARD_WITH_HOOKS:
            record.step.zero_grad()
            return
        record.zero_grad_changes = record_zero_grad(self.saver, record.step.zero_grad, is_split)

    def note_changes(self, has_run_once: bool) -> None:
        """Learns which weights and attributes the step changes, so that later batches save those."""
        if self.is_training:
            self.saver.weights.look(by_value=True)
        if has_run_once and self._looks_closely:
            self.saver.outside.note_changes()
        if python := self.records[-1].python:
            self.saver.note_changes(python, may_sync=self._batches == 1)

    def end_batch(self, keeps_batches: bool) -> None:
        self.saver.outside.end_batch()
        if self.is_training:
            self.outside_gradients.after_passes()
        self.release_batches(self.records)
        if self.keeps_latest:
            self.latest = self.records[-1]
        manual = self.records[-1].manual
        if manual:
            manual.gradients.release()
        if self.is_closed or manual or not keeps_batches:
            self._release_opening_gradients()
            self.records = []
            self.running = None
            self._stamp = object()
            if self.is_training:
                self.saver.weights.close_window()
            return
        self._stamp = self.engine.gradient_stamp(self.parameters())
        # The ranks have voted, so it is too late to redo the batch. With no room, no tensor is copied.
        with unless_out_of_memory():
            self.records[-1].end = self.saver.save(largest=SMALL)
            return
        self.records[-1].end = self.saver.save(largest=-1)

    def _release_opening_gradients(self) -> None:
        if self._opening_gradients is not None:
            # They are still set aside after an error, which the user may catch. It may be the device's.
            with suppress(RuntimeError):
                self._opening_gradients.restore()
        self._opening_gradients = None

    @property
    def _looks_closely(self) -> bool:
        """The slow searches and checks are made only at batch 1, 2, 4 and so on."""
        return self._batches.bit_count() == 1

    def _check_of_buffers(self) -> Check:
        # Only the first window starts from certain copies, which would hide a change between its batches.
        if self.count == 1:
            return Check.NOW
        # A check reads all constant buffers.
        if self._looks_closely:
            return Check.LATE
        return Check.NONE

    def rule_out_replay(self) -> None:
        """Is called when something that no replay repeats has come between two of the window's batches."""
        self._foreign_gradients = [True]
        self.saver.weights.close_window()

    def release_batches(self, records: Sequence[Record]) -> None:
        """Only a batch that is running needs device memory."""
        for record in records:
            if record.kept:
                record.kept.release()
                record.step.batch = None

    def commit(self, is_accumulating: bool) -> None:
        """A manual step calls it at its first optimizer step, or else at its end."""
        manual = self.records[-1].manual
        assert manual is not None
        manual.gradients.release()
        self.saver.weights.close_window()
        self.is_closed = self.manual_history.closes_window(is_accumulating)

    # The update of the weights calls one of the next two.

    @contextmanager
    def stepping(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Surrounds a loop's `step` and `zero_grad`. In the middle of a window, accelerate's do nothing."""
        has_stepped = False

        def before_step(*_: object) -> None:
            nonlocal has_stepped
            has_stepped = True
            if not self.is_closed and isinstance(self.engine, DDP) and self._host.spec.world_size > 1:
                problem = "The optimizer steps on gradients that DDP has not averaged, as the window is open."
                raise ConfigurationError(f"{problem} {self._host.spec.advice.accumulation}")

        inner = self.engine.inner_optimizers(optimizers)
        if not inner:
            # Its step cannot be seen, so it is taken for granted.
            before_step()
        with ExitStack() as hooks:
            for optimizer in inner:
                hooks.enter_context(optimizer.register_step_pre_hook(before_step))
            yield
        if has_stepped:
            self.is_closed = True
            if not self.engine.gradients(self.parameters()):
                self._cleared_at = _nodes_made()

    def skip_step(self) -> None:
        if isinstance(self.engine, Zero):
            # It skips a step by a reset, which frees buffers that the device may still be reducing.
            wait_for_device(self.saver.device)
        self.engine.skip_step()

    # The rest runs only after a failure, or around probes.

    def reset_engines(self, ranks: int) -> None:
        """Brings the engines back from the middle of a pass, and drops the window's gradients."""
        if len(self.records) > 1 or self._foreign_gradients is None:
            # The attempt may have failed before it saved the state that `rewind` is about to overwrite.
            self.save_start()
        wait_for_device(self.saver.device)
        if manual := self.records[-1].manual:
            manual.gradients.set_aside()
        if self._opening_gradients is not None:
            self._opening_gradients.set_aside()
        if self._gathered_copies is not None:
            self._gathered_copies.look()
        self._reset_problem = self._topology.reset(self.is_training, ranks)
        if not self.is_training:
            return
        self.engine.drop_gradients(self.parameters())
        self.outside_gradients.follow(self.saver.find_optimizers(after_failure=True))
        weights = self.saver.reachable_weights(self.records[-1].step.reaches())
        self.outside_gradients.follow_weights(weights, has_run=True)
        if problem := self.outside_gradients.drop():
            self._reset_problem = problem

    def reset_after_probes(self, ranks: int, has_failed: bool) -> None:
        """Finding the other engines is slow, and only a failure needs it."""
        wait_for_device(self.saver.device)
        if has_failed:
            self._topology.reset(False, ranks)
        else:
            self.engine.reset(False)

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
        """Raises unless a replay would give back all that the failure has undone."""
        problem = self._reset_problem
        manual = self.records[-1].manual
        if manual and not problem:
            problem = manual.problem()
        if self._opening_gradients is not None and not problem:
            problem = self._opening_gradients.problem()
        if self._gathered_copies is not None and not problem:
            problem = self._gathered_copies.problem()
        if any(self._foreign_gradients or ()):
            advice = self._host.spec.advice.accumulation
            problem = f"it would lose gradients from outside this window's batches. {advice}"
        if problem:
            if error and not is_out_of_memory(error, certainly=True):
                raise as_final(error)
            raise OutOfMemoryError(f"Cannot redo the step: {problem}\n{error or ''}") from error
        if self.records[0].start:
            self.records[0].start.verify()
        if problem := self.lacking_copies():
            raise OutOfMemoryError(problem)

    def lacking_copies(self) -> str:
        """Says why a redo would not be exact, if the step has written to something that has no copy."""
        first = self.records[0]
        if not (first.start and first.python):
            return ""
        lost = first.python.lost()
        if self.is_training:
            lost += first.start.lost_weights()
        if not lost:
            return ""
        return f"Cannot redo the step: it has changed {listing(lost, 3)}, of which there is no copy."

    def watch_unsaved(self) -> None:
        """Begins to watch the state that no batch saves, before the step runs again."""
        self.saver.watch_unsaved(self.records[-1].step.reaches(), self.is_training)

    def replay(self) -> Iterator[Record]:
        """Yields each record. What was changed between two batches is changed again before the later one."""
        if self._opening_gradients is not None:
            self._opening_gradients.restore()
        yield self.records[0]
        for earlier, later in pairwise(self.records):
            if later.start:
                later.start.restore(unless_equal_to=earlier.end)
            if later.python:
                later.python.restore()
            later.step.before_replay()
            yield later

    def discard(self) -> None:
        """Forgets batches that were run only to be watched."""
        self.records = []
        self.latest = None
        self.is_closed = True
        self.saver.weights.close_window()
