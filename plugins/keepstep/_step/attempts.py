"""The retry loop: one batch, from its first attempt to its result."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from keepstep._distributed import Redo, drop_queued_backward, is_out_of_memory, unless_out_of_memory
from keepstep._distributed.coordinator import Coordinator, FailedAttempt
from keepstep._errors import OutOfMemoryError
from keepstep._remedies.base import NeedsProbes
from keepstep._remedies.ladder import Ladder
from keepstep._remedies.shortages import Shortages
from keepstep._remedies.splitting import Splitting
from keepstep._step.interface import Microbatch, Result, Step
from keepstep._step.merging import Outcome, merged, merged_logs
from keepstep._step.passes import PassRunner
from keepstep._step.probes import Probes, rounding_on
from keepstep._step.repeatability import refuse_another_loss, refuse_hidden_state
from keepstep._step.state.batch.snapshot import KeptBatch
from keepstep._step.state.model.side_effects import SideEffects
from keepstep._step.state.outside.injection import is_injected, names_behind
from keepstep._step.state.saver import Snapshot
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.window import Record, Window
from keepstep._tree import inside_compiled


def _is_later_part(microbatch: Microbatch) -> bool:
    return microbatch.part is not None and not microbatch.part.is_first


def _is_cut_by_trainer(step: Step, microbatches: list[Microbatch]) -> bool:
    """Whether the trainer alone would run the step several times too, for microbatches of its own."""
    own = [each for each in microbatches if each.counts and not _is_later_part(each)]
    return bool(step.microbatch_size) and len(own) > 1


class Attempts:
    def __init__(
        self,
        window: Window,
        evaluation: Window,
        ranks: Coordinator,
        passes: PassRunner,
        ladder: Ladder,
        shortages: Shortages,
    ) -> None:
        self._window = window
        self._evaluation = evaluation
        self._engine = window.engine
        self._coordinator = ranks
        self._passes = passes
        self._ladder = ladder
        self._shortages = shortages
        self._current = window.records[-1]
        self.remedies = ladder.begin(self._current.step)
        self.may_redo = bool(self.remedies) or (passes.skips_non_finite and window.is_training)
        self.retries = 0  # for lack of memory
        self._is_redo = False  # whether the window's gradients have been dropped
        self._needs_probes = False
        self._has_run = False  # whether the step has run for this batch, in an attempt or a probe
        self._is_injected = False  # whether the user's own code has raised this rank's latest failure
        self._has_remedy = False  # whether one has answered the latest failure
        self._checks_state = window.is_training and ladder.is_on and not ladder.accepts_inexact
        self._is_state_checked = False
        self._with_grad = False  # whether the step's probes need gradients
        self._coarsest = torch.finfo(torch.bfloat16).eps  # until a probe has seen what the step computes in
        self._microbatch: Microbatch | None = None  # the one that is running
        self._side_effects: SideEffects | None = None
        self._result = Result()
        self._pass_count = 1

    def run(self) -> Result:
        """Collective."""
        window, current = self._window, self._current
        window.running = current
        window.saver.refresh()
        window.saver.outside.puts_back_all = bool(self._ladder.is_shortage_real)
        self._engine.prepare(window.is_training)
        try:
            while (failure := self._coordinator.attempt(self._attempt, self._release)) or self._needs_probes:
                self._recover(failure)
        finally:
            for remedy in self.remedies:
                remedy.release()
        self._ladder.succeeded(self.remedies, current.step, self._pass_count)
        with unless_out_of_memory():  # the ranks have voted, so it is too late to redo the batch
            window.note_changes(has_run_once=not self._has_run)
        return self._result

    def _attempt(self) -> None:
        window, current = self._window, self._current
        window.running = current
        self._microbatch = None
        self._needs_probes = False
        self._shortages.progress.is_known = False
        self._passes.is_judged_later = self._has_run
        try:
            if current.kept is None:
                if self.may_redo:
                    window.save_outside()
                current.kept = self._keep(current.step)
            window.save_start()
            self._side_effects = self._side_effects or window.saver.side_effects(current.step.metrics)
            outcomes = self._replay(self._side_effects) if self._is_redo else self._run_passes(current)
            self._result = self._merged(outcomes, self._side_effects)
        except NeedsProbes:
            if self._is_redo:
                raise Redo from None
            self._needs_probes = True
        except Exception as error:
            if self._ladder.is_on and is_out_of_memory(error):
                self._is_injected = is_injected(error)
                if self._is_injected:
                    window.saver.outside.names_in_tests |= names_behind(error)
                self._shortages.note_failure(window)
            raise

    def _merged(self, outcomes: list[Outcome], effects: SideEffects) -> Result:
        if len(outcomes) < 2:
            return outcomes[0].value if outcomes else Result()
        loss, outputs, logged = ([each._replace(value=each.value[i]) for each in outcomes] for i in range(3))
        held = merged_logs(logged, effects, self._current.step.loader_batch_size)
        return Result(merged(loss, ("loss",)), merged(outputs, ("outputs",)), held)

    def _keep(self, step: Step) -> KeptBatch:
        copies = self.may_redo or self._window.keeps_latest
        return KeptBatch(step.batch, copies, step.outer_state() if self.may_redo else None)

    def _replay(self, effects: SideEffects) -> list[Outcome]:
        """Runs the whole window. Returns the outcomes of its last batch."""
        outside = self._window.saver.outside
        with ExitStack() as undo:
            # The metrics and the state outside the model already hold the window's earlier batches.
            if len(self._window.records) > 1:
                undo.callback(outside.restore, outside.save())
            for record in self._window.replay():
                effects.restore()
                if record is not self._current:
                    self._run_passes(record)
                    self._window.release_batches([record])
        outside.rewind()
        return self._run_passes(self._current)

    def _run_passes(self, record: Record) -> list[Outcome]:
        window, step, kept, outcomes = self._window, record.step, record.kept, []
        assert kept is not None
        window.running, self._microbatch = record, None
        microbatches = [Microbatch(kept.take())]
        step.batch = kept.batch
        for remedy in self.remedies:
            microbatches = remedy.microbatches(step, microbatches, self._coordinator)
        self._pass_count = len(microbatches)
        is_cut_by_trainer = _is_cut_by_trainer(step, microbatches)
        schedules = window.saver.schedules
        if self._is_redo:
            schedules.restore(record.schedule)
        with ExitStack() as around:
            if self._has_run and record is self._current:
                around.enter_context(window.saver.outside.running_again())
            for remedy in self.remedies:
                around.enter_context(remedy.around_passes(step, window, self._passes))
            if self._checks_state and len(microbatches) == 1:
                self._passes.on_loss = partial(self._compare_loss, record)
                around.callback(setattr, self._passes, "on_loss", None)
            for number, each in enumerate(microbatches, 1):
                if number > 1 and (_is_later_part(each) or not is_cut_by_trainer):
                    schedules.between_parts(record.schedule)
                is_last = record is self._current and number == len(microbatches)
                each = self._microbatch = each._replace(is_first=number == 1, is_last=is_last)
                with (
                    self._engine.accumulating() if window.is_training and not is_last else nullcontext(),
                    self._shortages.progress.watching() if self.retries else nullcontext(),
                ):
                    if each.counts and step.counts:
                        outcomes.append(Outcome.of(self._passes.run(window, step, each), each))
                    else:
                        self._repeat(record, each._replace(batch=kept.alias(each.batch), factor=0.0))
            self._redo_if_changed_twice(record)
        kept.verify_redone()
        if record is self._current:
            # What the replay of an earlier batch leaves gives way to the next batch's start.
            schedules.verify(record.schedule)
            if window.saver.outside.has_changed_unsaved():
                raise Redo
        return outcomes

    def _compare_loss(self, record: Record, loss: Tensor) -> None:
        """A batch that runs whole for a second time must give the loss that it gave."""
        saver = self._window.saver
        # A compiled model draws other random numbers than it does uncompiled, as a remedy may have it run.
        if record.loss and self.retries and not inside_compiled(saver.modules):
            try:
                refuse_another_loss(record.loss, loss, rounding_on(saver.device, self._coarsest))
            except OutOfMemoryError:
                self._redo_if_changed_twice(record)
                raise
        record.loss = HostCopy(loss)

    def _redo_if_changed_twice(self, record: Record) -> None:
        if self._window.saver.outside.has_changed_twice():
            record.loss = None  # It may have been computed from state that was not put back.
            raise Redo

    def _repeat(self, record: Record, microbatch: Microbatch) -> None:
        """A pass that only keeps this rank in step, and must leave no trace."""
        assert record.kept is not None
        snapshot = Snapshot(self._window.saver, record.step.metrics)
        self._passes.run(self._window, record.step, microbatch._replace(part=None))
        snapshot.restore()
        record.kept.restore()
        snapshot.state.verify()

    def _recover(self, failure: FailedAttempt | None) -> None:
        """Prepares the next attempt. With no `failure`, a remedy has only asked for probes."""
        self._has_run = True
        if failure is None:
            self._probe()
            return
        while failure:
            if failure.fatal:
                self._give_up(failure.fatal)
            self._undo()
            self._is_redo = True
            failure = self._find_remedy(failure.out_of_memory)

    def _find_remedy(self, error: BaseException | None) -> FailedAttempt | None:
        """A remedy that its probes refuse gives way to the next, and costs no attempt."""
        while True:
            if failure := self._coordinator.attempt(partial(self._apply_remedy, error)):
                return failure
            if self._probe() or not self._has_remedy:
                break
        if self._has_remedy:
            if not self.retries:
                self._ladder.failed(self._current.step)
            self.retries += 1
        return None

    def _give_up(self, error: BaseException) -> NoReturn:
        """The user may catch the error and go on, so the step is undone if it can be."""
        # After a device's assert, every call that touches it fails, and says less than the first did.
        with suppress(RuntimeError):
            self._undo()
        raise error

    def _undo(self) -> None:
        window = self._window
        self._passes.abandon()
        if window.is_training:
            self._passes.open_window()
        window.reset_engines(self._coordinator.size)
        if window.running is self._current:
            window.saver.schedules.after_failure(self._current.schedule)
        if not self._passes.meets_after_forward and self._coordinator.size > 1 and window.running:
            window.running.loss = None  # It may have been computed from a failed peer's zeros.
        window.rewind()
        self._release()

    def _release(self) -> None:
        """Frees the activations of a failed attempt."""
        self._current.step.release()
        self._window.release_batches(self._window.records[:-1])
        if self._side_effects:
            self._side_effects.restore()
        if self._window.is_training:
            drop_queued_backward()
        gc.collect()  # a cycle that holds activations may be of any generation
        if self._coordinator.device.type == "cuda":
            torch.cuda.empty_cache()

    def _apply_remedy(self, error: BaseException | None) -> None:
        """`error` is None on a rank that had enough memory."""
        window, ranks = self._window, self._coordinator
        window.saver.outside.note_failure()
        record = window.running or self._current
        batch = record.step.batch
        if record.kept:
            batch = record.kept.take()
            record.step.batch = record.kept.batch
        shortage = self._shortages.of(error, window, record.step, batch, self._microbatch, not self.retries)
        describe = partial(self._shortages.describe, shortage)
        chosen = self._ladder.choose(self.remedies, shortage, ranks, describe)
        failures = ranks.distinct([error is not None, error is not None and self._is_injected])
        has_run_out, is_a_test = map(any, zip(*failures, strict=True))
        if has_run_out:
            self._ladder.is_shortage_real = not is_a_test
        # A batch is also redone for other reasons, as for a gradient that is not finite.
        window.saver.outside.puts_back_all = self._ladder.is_shortage_real is not False
        # If a peer has run out and has no remedy, nothing is redone, and its error is the one to tell.
        if chosen or not has_run_out:
            window.verify(error)
            window.watch_unsaved()
        # Ranks may have come to different batches of a replay. All probe the earliest.
        place = min(ranks.exchange([next(i for i, each in enumerate(window.records) if each is record)]))[0]
        window.running = window.records[place]
        self._has_remedy = chosen is not None
        if chosen:
            window.saver.outside.note_remedy()
            chosen[0].apply(shortage, chosen[1])

    def _probe(self) -> bool:
        """False if a remedy has taken back what it had applied."""
        window, record = self._window, self._window.running
        assert record is not None
        if self._is_redo:
            next(each for each in window.replay() if each is record)
        if record.kept:
            record.step.batch = record.kept.batch
        probes = Probes(window, self._evaluation, self._coordinator, self._passes, self._around_probes)
        probes.with_grad = self._with_grad
        if splitting := next((each for each in self.remedies if isinstance(each, Splitting)), None):
            probes.batch = splitting.first_pass(record.step, probes.batch)
            if self._has_remedy or splitting.will_probe(record.step):
                self._check_state(probes, splitting)
        stands = [remedy.probe(probes) for remedy in self.remedies]
        if problem := probes.first_of_all(window.lacking_copies()):
            self._give_up(OutOfMemoryError(problem))
        window.release_batches(window.records[:-1])
        if self._is_redo:
            window.rewind()
        return all(stands)

    def _check_state(self, probes: Probes, splitting: Splitting) -> None:
        """Once for a batch, and before any other probe, since each moves the state that it looks for."""
        if not self._checks_state or self._is_state_checked:
            return
        self._is_state_checked = refuse_hidden_state(probes, partial(splitting.ends, probes.step))
        self._with_grad = probes.with_grad
        if self._is_state_checked:
            self._coarsest = probes.coarsest

    @contextmanager
    def _around_probes(self) -> Iterator[None]:
        with ExitStack() as around:
            around.enter_context(self._shortages.progress.watching_probes())
            for remedy in self.remedies:
                around.enter_context(remedy.around_probes(self._current.step, self._window, self._passes))
            yield
