"""The retry loop: one batch, from its first attempt to its result."""

import gc
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import NoReturn

import torch

from keepstep._distributed import Redo, drop_queued_backward, unless_out_of_memory
from keepstep._distributed.coordinator import Coordinator, FailedAttempt
from keepstep._step.interface import Microbatch, Result, Step
from keepstep._step.kept_batch import KeptBatch
from keepstep._step.ladder import Ladder
from keepstep._step.merging import Outcome, merged, merged_logs
from keepstep._step.passes import PassRunner
from keepstep._step.probes import Probes
from keepstep._step.remedies import NeedsProbes, Shortage
from keepstep._step.side_effects import SideEffects
from keepstep._step.window import Record, Window


def _is_later_part(microbatch: Microbatch) -> bool:
    return microbatch.part is not None and not microbatch.part.is_first


def _is_cut_by_trainer(step: Step, microbatches: list[Microbatch]) -> bool:
    """Whether the trainer alone would run the step several times too, for microbatches of its own."""
    own = [each for each in microbatches if each.counts and not _is_later_part(each)]
    return bool(step.microbatch_size) and len(own) > 1


class Attempts:
    def __init__(
        self, window: Window, evaluation: Window, ranks: Coordinator, passes: PassRunner, ladder: Ladder
    ) -> None:
        self._window, self._evaluation, self._engine = window, evaluation, window.engine
        self._coordinator, self._passes, self._ladder = ranks, passes, ladder
        self._current = window.records[-1]
        self.remedies = ladder.begin(self._current.step)
        self.may_redo = bool(self.remedies) or (passes.skips_non_finite and window.is_training)
        self.retries = 0  # for lack of memory
        self._is_redo = False  # whether the window's gradients have been dropped
        self._has_probed = self._needs_probes = False
        self._microbatch: Microbatch | None = None  # the one that is running
        self._side_effects: SideEffects | None = None
        self._result, self._pass_count = Result(), 1

    def run(self) -> Result:
        """Collective."""
        window, current = self._window, self._current
        window.running = current
        window.saver.refresh()
        self._engine.prepare(window.is_training)
        while (failure := self._coordinator.attempt(self._attempt, self._release)) or self._needs_probes:
            self._recover(failure)
            self._probe()
        self._ladder.succeeded(self.remedies, current.step, self._pass_count)
        with unless_out_of_memory():  # the ranks have voted, so it is too late to redo the batch
            window.note_changes()
        return self._result

    def _attempt(self) -> None:
        window, current = self._window, self._current
        window.running, self._microbatch, self._needs_probes = current, None, False
        if self._has_probed:
            window.verify_copies()
        if current.kept is None:
            current.kept = self._keep(current.step)
        window.save_start()
        effects = self._side_effects = self._side_effects or window.saver.side_effects(current.step.metrics)
        try:
            outcomes = self._replay(effects) if self._is_redo else self._run_passes(current)
        except NeedsProbes:
            if self._is_redo:
                raise Redo from None
            self._needs_probes = True
            return
        if len(outcomes) < 2:
            self._result = outcomes[0].value if outcomes else Result()
        else:
            loss, outputs, logged = (
                [each._replace(value=each.value[i]) for each in outcomes] for i in range(3)
            )
            held = merged_logs(logged, effects, current.step.loader_batch_size)
            self._result = Result(merged(loss, ("loss",)), merged(outputs, ("outputs",)), held)

    def _keep(self, step: Step) -> KeptBatch:
        copies = self.may_redo or self._window.keeps_latest
        return KeptBatch(step.batch, copies, step.outer_state() if self.may_redo else None)

    def _replay(self, effects: SideEffects) -> list[Outcome]:
        """Runs the whole window. Returns the outcomes of its last batch."""
        for record in self._window.replay():
            effects.restore()  # metrics, totals and output lists already hold the window's earlier batches
            if record is not self._current:
                self._run_passes(record)
                self._window.release_batches([record])
        # After a failure the totals are mended last: put back first, a count could cause the failure again.
        totals = self._window.saved_totals()
        effects.set_sums({} if self.retries else totals)
        before, outcomes = effects.mark() if totals else {}, self._run_passes(self._current)
        added = effects.added_since(before)["sums"] if totals else {}
        effects.set_sums({key: value + added[key] for key, value in totals.items() if key in added})
        return outcomes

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
            for remedy in self.remedies:
                around.enter_context(remedy.around_passes(step, window, self._passes))
            for number, each in enumerate(microbatches, 1):
                if number > 1 and (_is_later_part(each) or not is_cut_by_trainer):
                    schedules.between_parts(record.schedule)
                is_last = record is self._current and number == len(microbatches)
                each = self._microbatch = each._replace(is_first=number == 1, is_last=is_last)
                with self._engine.accumulating() if window.is_training and not is_last else nullcontext():
                    if each.counts and step.counts:
                        outcomes.append(Outcome.of(self._passes.run(window, step, each), each))
                    else:
                        self._repeat(record, each._replace(batch=kept.alias(each.batch), factor=0.0))
        kept.verify_redone()
        if record is self._current:
            # What the replay of an earlier batch leaves gives way to the next batch's start.
            schedules.verify(record.schedule)
        return outcomes

    def _repeat(self, record: Record, microbatch: Microbatch) -> None:
        """A pass that only keeps this rank in step, and must leave no trace."""
        saver, kept = self._window.saver, record.kept
        assert kept is not None
        state, effects = (
            saver.save(attributes_of=saver.likely_stateful()),
            saver.side_effects(record.step.metrics),
        )
        self._passes.run(self._window, record.step, microbatch._replace(part=None))
        for saved in (state, effects, kept):
            saved.restore()
        state.attributes.restore([*saver.carried, *saver.totals])
        state.verify()

    def _recover(self, failure: FailedAttempt | None) -> None:
        while failure:
            if failure.fatal:
                self._give_up(failure.fatal)
            self._undo()
            self._is_redo = True
            failure = self._coordinator.attempt(partial(self._apply_remedy, failure.out_of_memory))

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
        record = window.running or self._current
        batch = record.step.batch
        if record.kept:
            batch = record.kept.take()
            record.step.batch = record.kept.batch
        shortage = Shortage(error, record.step, batch, self._microbatch)
        chosen = self._ladder.choose(self.remedies, shortage, ranks)
        # If a peer has run out and has no remedy, nothing is redone, and its error is the one to tell.
        if chosen or not any(map(any, ranks.distinct([error is not None]))):
            window.verify(error)
        # Ranks may have come to different batches of a replay. All probe the earliest.
        place = min(ranks.exchange([next(i for i, each in enumerate(window.records) if each is record)]))[0]
        window.running = window.records[place]
        if chosen:
            chosen[0].apply(shortage, chosen[1])
            if not self.retries:
                self._ladder.failed(self._current.step)
            self.retries += 1

    def _probe(self) -> None:
        window, record = self._window, self._window.running
        assert record is not None
        if self._is_redo:
            next(each for each in window.replay() if each is record)
        if record.kept:
            record.step.batch = record.kept.batch
        probes = Probes(window, self._evaluation, self._coordinator, self._passes)
        for remedy in self.remedies:
            remedy.probe(record.step, probes)
        self._has_probed |= probes.has_run
        window.release_batches(window.records[:-1])
        if self._is_redo:
            window.rewind()  # also what the probes have shown to be carried
