"""One attempt at a batch: its passes, and after a failure those of the window's earlier batches too."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor

from keepstep._distributed import InvalidAttempt
from keepstep._errors import OutOfMemoryError
from keepstep._step.batch_run import BatchRun, Stage
from keepstep._step.merging import PassValue, merged, merged_logs
from keepstep._step.plan import Plan, Remedies
from keepstep._step.probes import rounding_on
from keepstep._step.repeatability import refuse_another_loss
from keepstep._step.state.batch.snapshot import BatchSnapshot
from keepstep._step.state.model.side_effects import SideEffects
from keepstep._step.state.saver import Snapshot
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.step import Microbatch, Result, Step
from keepstep._step.window import Record
from keepstep._tree import inside_compiled


class Attempt:
    """The snapshots are taken inside `run` too, so that running out of memory for them is recovered from."""

    def __init__(self, batch_run: BatchRun, remedies: Remedies, plan: Plan) -> None:
        # It stays None, on all ranks, if the plan's split has to be checked before any pass may run.
        self.result: Result | None = None
        self._batch_run = batch_run
        self._window = batch_run.window
        self._remedies = remedies
        self._plan = plan

    def run(self) -> None:
        """Collective."""
        batch_run = self._batch_run
        batch_run.window.running = batch_run.record
        batch_run.microbatch = None
        batch_run.passes.is_judged_later = batch_run.stage is not Stage.FRESH
        try:
            effects = self._take_snapshots()
            values: list[PassValue] | None
            if batch_run.stage is Stage.UNDONE:
                values = self._replay_window(effects)
            else:
                values = self._run_passes(batch_run.record)
            if values is not None:
                self.result = self._merge(values, effects)
        except Exception as error:
            self._remedies.note_failure(error)
            raise

    def _take_snapshots(self) -> SideEffects:
        """Saves what another attempt would start from, unless an earlier attempt has come this far."""
        batch_run = self._batch_run
        window = self._window
        step = batch_run.record.step
        if batch_run.record.kept is None:
            outer_state = None
            may_redo = may_be_redone(batch_run, self._remedies)
            if may_redo:
                outer_state = step.outer_state()
                window.save_outside(outer_state)
            batch_run.record.kept = BatchSnapshot(step.batch, may_redo or window.keeps_latest, outer_state)
        window.save_start()
        if not batch_run.side_effects:
            batch_run.side_effects = window.saver.side_effects(step.spec.metrics)
        return batch_run.side_effects

    def _replay_window(self, effects: SideEffects) -> list[PassValue]:
        """Runs each batch of the window again. Returns the values of the last."""
        window = self._window
        current = self._batch_run.record
        outside = window.saver.outside
        with ExitStack() as undo:
            # The metrics and the state outside the model already hold the window's earlier batches.
            if len(window.records) > 1:
                undo.callback(outside.restore, outside.save())
            for record in window.replay():
                effects.restore()
                if record is not current:
                    self._replay_batch(record)
                    window.release_batches([record])
        outside.rewind()
        return self._replay_batch(current)

    def _replay_batch(self, record: Record) -> list[PassValue]:
        values = self._run_passes(record)
        if values is None:
            # Probes cannot run in the middle of a replay, so the attempt fails, and they follow that.
            raise InvalidAttempt
        return values

    def _run_passes(self, record: Record) -> list[PassValue] | None:
        """Runs one batch of the window. Returns None, with nothing run, if its split has to be checked."""
        batch_run = self._batch_run
        window = self._window
        step = record.step
        kept = record.kept
        assert kept is not None
        window.running = record
        batch_run.microbatch = None
        whole = kept.take()
        step.batch = kept.batch
        microbatches = self._remedies.microbatches(self._plan, step, whole)
        if microbatches is None:
            return None
        batch_run.pass_count = len(microbatches)
        if batch_run.stage is Stage.UNDONE:
            window.saver.schedules.restore(record.schedule)

        values = []
        with ExitStack() as around:
            if batch_run.stage is not Stage.FRESH and record is batch_run.record:
                around.enter_context(window.saver.outside.running_again())
            around.enter_context(self._remedies.applied(self._plan, step))
            is_cut_by_trainer = _is_cut_by_trainer(step, microbatches)
            for number, microbatch in enumerate(microbatches, 1):
                # A scheduler that the step advances must move only as often as it would without keepstep.
                if number > 1 and (_is_later_part(microbatch) or not is_cut_by_trainer):
                    window.saver.schedules.between_microbatches(record.schedule)
                is_last = record is batch_run.record and number == len(microbatches)
                microbatch = microbatch._replace(is_first=number == 1, is_last=is_last)
                if value := self._run_pass(record, microbatch):
                    values.append(value)
            self._fail_if_changed_twice(record)

        self._verify_redone(record)
        return values

    def _verify_redone(self, record: Record) -> None:
        saver = self._window.saver
        assert record.kept is not None
        record.kept.verify_redone()
        # What an earlier batch leaves gives way to the next batch's start, so it is not checked.
        if record is self._batch_run.record:
            saver.schedules.verify(record.schedule)
            if saver.outside.has_changed_unsaved():
                raise InvalidAttempt

    def _run_pass(self, record: Record, microbatch: Microbatch) -> PassValue | None:
        """Returns None for a pass that does not count."""
        batch_run = self._batch_run
        window = self._window
        batch_run.microbatch = microbatch
        on_loss = None
        if self._remedies.compares_losses and batch_run.pass_count == 1:
            on_loss = partial(self._compare_loss, record)
        with ExitStack() as around:
            if window.is_training and not microbatch.is_last:
                around.enter_context(window.engine.accumulating())
            if batch_run.retries:
                around.enter_context(self._remedies.watching_pass())
            if microbatch.counts and record.step.spec.counts:
                return PassValue.of(
                    batch_run.passes.run(window, record.step, microbatch, on_loss), microbatch
                )
            self._run_without_trace(record, microbatch)
        return None

    def _run_without_trace(self, record: Record, microbatch: Microbatch) -> None:
        """Runs a pass that only keeps this rank in step with its peers, and puts back what it has changed."""
        kept = record.kept
        assert kept is not None
        repeat = microbatch._replace(batch=kept.alias(microbatch.batch), factor=0.0, part=None)
        snapshot = Snapshot(self._window.saver, record.step.spec.metrics)
        self._batch_run.passes.run(self._window, record.step, repeat)
        snapshot.restore()
        kept.restore()
        snapshot.state.verify()

    def _compare_loss(self, record: Record, loss: Tensor) -> None:
        """A batch that runs whole for a second time must give the loss that it gave the first time."""
        saver = self._window.saver
        # A compiled model draws other random numbers than it does uncompiled, as a remedy may have it run.
        if record.loss and self._batch_run.retries and not inside_compiled(saver.modules):
            rounding = rounding_on(saver.device, self._batch_run.coarsest_rounding)
            try:
                refuse_another_loss(record.loss, loss, rounding)
            except OutOfMemoryError:
                self._fail_if_changed_twice(record)
                raise
        record.loss = HostCopy(loss)

    def _fail_if_changed_twice(self, record: Record) -> None:
        """State outside the model that both attempts have changed is put back for the next one."""
        if self._window.saver.outside.has_changed_twice():
            # The loss may have been computed from that state.
            record.loss = None
            raise InvalidAttempt

    def _merge(self, values: list[PassValue], effects: SideEffects) -> Result:
        """Puts the microbatches' results together, as if the batch had been whole."""
        if not values:
            return Result()
        if len(values) == 1:
            result: Result = values[0].value
            return result
        losses = [each._replace(value=each.value.loss) for each in values]
        outputs = [each._replace(value=each.value.outputs) for each in values]
        logs = [each._replace(value=each.value.logged) for each in values]
        logged = merged_logs(logs, effects, self._batch_run.record.step.spec.splitting.loader_batch_size)
        return Result(merged(losses, ("loss",)), merged(outputs, ("outputs",)), logged)


def may_be_redone(batch_run: BatchRun, remedies: Remedies) -> bool:
    """Tells whether a later attempt could need the batch. Leaving out a NaN takes a replay too."""
    return remedies.can_help or (batch_run.passes.skips_non_finite and batch_run.window.is_training)


def _is_later_part(microbatch: Microbatch) -> bool:
    return microbatch.part is not None and not microbatch.part.is_first


def _is_cut_by_trainer(step: Step, microbatches: list[Microbatch]) -> bool:
    """Tells whether the trainer alone would run the step several times too, for microbatches of its own."""
    if not step.spec.splitting.microbatch_size:
        return False
    own = [each for each in microbatches if each.counts and not _is_later_part(each)]
    return len(own) > 1
