"""The retry loop: one batch, from its first attempt to its result."""

import gc
from contextlib import nullcontext

import torch

from keepstep._distributed import drop_queued_backward
from keepstep._distributed.coordinator import Coordinator, FailedAttempt
from keepstep._errors import KeepStepError, OutOfMemoryError
from keepstep._step.interface import Microbatch, Result
from keepstep._step.merging import Outcome, merged, merged_logs
from keepstep._step.passes import PassRunner
from keepstep._step.remedies import Remedy, Shortage
from keepstep._step.saved_state import SideEffects
from keepstep._step.window import KeptBatch, Record, Window


class Attempts:
    def __init__(self, window: Window, ranks: Coordinator, passes: PassRunner, order: list[Remedy]) -> None:
        self._window, self._engine, self._coordinator, self.retries = window, window.engine, ranks, 0
        self._passes, self._remedies, self._current = passes, order, window.records[-1]
        self._failure: FailedAttempt | None = None  # of the latest attempt, until a remedy has answered it
        self._microbatch: Microbatch | None = None  # the one that is running
        self._side_effects: SideEffects | None = None
        self._result, self._pass_count = Result(), 1

    def run(self) -> Result:
        """Collective."""
        window, current = self._window, self._current
        window.running = current
        window.saver.refresh()
        self._engine.prepare(window.is_training)
        while failure := self._coordinator.attempt(self._attempt):
            self._undo()
            if failure.fatal:
                raise failure.fatal
            self._failure, self.retries = failure, self.retries + 1
        for remedy in self._remedies:
            remedy.succeeded(current.step, self._pass_count)
        if current.kept and self._remedies and not (self.retries or window.changes_batches):
            window.changes_batches = current.kept.was_changed()
        return self._result

    def _attempt(self) -> None:
        window, current = self._window, self._current
        if self._failure:
            self._apply_remedy(self._failure.out_of_memory)
        window.running, self._microbatch, self._failure = current, None, None
        copies = bool(self._remedies) and window.changes_batches is not False
        current.kept = current.kept or KeptBatch(current.step.batch, copies)
        window.save_start()
        effects = self._side_effects = self._side_effects or window.saver.side_effects(current.step.metrics)
        for record in window.replay() if self.retries else [current]:
            if self.retries:
                effects.restore()  # metrics and output lists already hold the window's earlier batches
            outcomes = self._run_passes(record)
        if len(outcomes) < 2:
            self._result = outcomes[0].value if outcomes else Result()
            return
        loss, outputs, logged = ([each._replace(value=each.value[i]) for each in outcomes] for i in range(3))
        held = merged_logs(logged, effects, current.step.loader_batch_size)
        self._result = Result(merged(loss), merged(outputs), held)

    def _run_passes(self, record: Record) -> list[Outcome]:
        window, step, kept, outcomes = self._window, record.step, record.kept, []
        assert kept is not None
        window.running, self._microbatch = record, None
        microbatches = [Microbatch(kept.take())]
        for remedy in self._remedies:
            microbatches = remedy.microbatches(step, microbatches, self._coordinator)
        self._pass_count = len(microbatches)
        for number, each in enumerate(microbatches, 1):
            is_last = record is self._current and number == len(microbatches)
            each = self._microbatch = each._replace(is_first=number == 1, is_last=is_last)
            with self._engine.accumulating() if window.is_training and not is_last else nullcontext():
                if each.counts and step.counts:
                    outcomes.append(Outcome(self._passes.run(window, step, each), each.share, each.samples))
                    continue
                state, effects = window.saver.save(), window.saver.side_effects(step.metrics)
                self._passes.run(window, step, each._replace(batch=kept.alias(each.batch), factor=0.0))
            for saved in (state, effects, kept):  # a repeat must leave no trace
                saved.restore()
            state.verify()
        return outcomes

    def _undo(self) -> None:
        window = self._window
        self._passes.abandon()
        if window.is_training:
            self._passes.open_window()
        window.reset_engines(self._coordinator.size)
        self._current.step.release()
        window.rewind()
        if self._side_effects:
            self._side_effects.restore()
        if window.is_training:
            drop_queued_backward()
        gc.collect()  # a cycle that holds activations may be of any generation
        if self._coordinator.device.type == "cuda":
            torch.cuda.empty_cache()

    def _apply_remedy(self, error: BaseException | None) -> None:
        """Applies the first remedy that no rank refuses. `error` is None on a rank that had enough memory."""
        record = self._window.running or self._current
        batch = record.kept.batch if record.kept else record.step.batch
        shortage = Shortage(error, record.step, batch, self._microbatch)
        refusals: list[KeepStepError] = []
        for remedy in self._remedies:
            try:
                proposal = remedy.propose(shortage) if error else 0
            except KeepStepError as refusal:
                proposal, refusals = -1, [*refusals, refusal]
            proposals = [number for (number,) in self._coordinator.exchange([proposal]) if number]
            if min(proposals, default=0) >= 0:
                self._window.verify(error)
                return remedy.apply(shortage, proposals) if proposals else None
        if error and (refusals or not self._remedies):  # the other ranks hear of it as of any error
            advice = OutOfMemoryError(f"{error}\nAutoMicrobatch would split the batch and go on.")
            raise (refusals[0] if refusals else advice) from error
