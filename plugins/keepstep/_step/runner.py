"""Runs the batches of one loop, each in the window that it belongs to."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torch.optim import Optimizer

from keepstep._distributed import Coordinator, unless_out_of_memory
from keepstep._engines import DDP
from keepstep._engines.topology import Topology
from keepstep._step.attempt import may_be_redone
from keepstep._step.batch_run import BatchRun, Stage
from keepstep._step.held_modules import modules_held_by
from keepstep._step.host import Host, LoopSpec
from keepstep._step.missing_logs import with_missing_logs
from keepstep._step.passes import PassRunner
from keepstep._step.plan import Remedies
from keepstep._step.retry import run_until_done
from keepstep._step.state.optimizer.outside_gradients import OutsideGradients
from keepstep._step.state.saver import StateSaver
from keepstep._step.step import Result, Step
from keepstep._step.window import Window


class LoopSetup(NamedTuple):
    """What one run of a trainer's loop is built from."""

    spec: LoopSpec
    coordinator: Coordinator
    topology: Topology
    # Whatever is installed for the loop is entered here, and removed when the loop ends.
    cleanup: ExitStack


class Runner:
    def __init__(
        self, host: Host, setup: LoopSetup, passes: PassRunner, remedies_for: Callable[[BatchRun], Remedies]
    ) -> None:
        self.spec = setup.spec
        self.coordinator = setup.coordinator
        self.topology = setup.topology
        self.cleanup = setup.cleanup
        self.passes = passes
        self.retries = 0
        # It is set for an evaluation in which the ranks' numbers of batches may differ, with no padding.
        self.evaluates_alone = False
        self._host = host
        self._remedies_for = remedies_for
        self._keeps_opening_gradients = self.spec.keeps_opening_gradients

        others = [each.model for each in self.topology.trained_beside]
        self._saver = StateSaver(self.coordinator.device, host.model, others, host.spec.holders)
        self._saver.include(modules_held_by(host.spec.holders, host.model))
        self._outside = self.cleanup.enter_context(OutsideGradients(host, self.topology))
        self._evaluation = self._new_window(is_training=False)
        # The window of the latest training batch.
        self.window = self._new_window(is_training=True)
        self._windows: dict[Optimizer | None, Window] = {None: self.window}

    def _new_window(self, is_training: bool) -> Window:
        return Window(self._host, self.spec, self.topology, self._saver, self._outside, is_training)

    def window_of(self, optimizer: Optimizer | None) -> Window:
        """With None, it returns the window of a trainer whose optimizers all step together."""
        if optimizer not in self._windows:
            window = self._new_window(is_training=True)
            window.keeps_latest = self.window.keeps_latest
            self._windows[optimizer] = window
        return self._windows[optimizer]

    def train(self, step: Step) -> Result:
        """Adds a batch's gradient. Collective."""
        window = self.window_of(step.spec.optimizer)
        if window is not self.window:
            if not self.window.is_closed:
                # This batch's optimizer may change the weights before the other window goes on.
                self.window.rule_out_replay()
            self.window = window
        if self._add(step, window):
            self.passes.open_window(window)
        engine = self.topology.engine
        with ExitStack() as around:
            # An engine that counts a window's batches holds back the sync by itself.
            if step.spec.skips_sync and engine.closes_window() is None:
                around.enter_context(engine.accumulating())
            result = self._run(BatchRun(window, self._evaluation, self.coordinator, self.passes))
        # Under the loop's own `no_sync`, DDP's reducer notes which gradients wait, and a reset loses that.
        is_unsynced = isinstance(engine, DDP) and not engine.model.require_backward_grad_sync
        self._keeps_opening_gradients = self.spec.keeps_opening_gradients and not is_unsynced
        if self.passes.is_uneven:
            self.passes.skipped_batches += 1
        return result

    def evaluate(self, step: Step) -> Result:
        """It is collective, unless the runner `evaluates_alone`."""
        window = self._evaluation
        self._add(step, window)
        if self.evaluates_alone:
            device = self.coordinator.device
            return self._run(BatchRun(window, window, Coordinator(device), PassRunner(device)))
        return self._run(BatchRun(window, window, self.coordinator, self.passes))

    def _add(self, step: Step, window: Window) -> bool:
        if step.spec.other_modules:
            self._saver.include(step.spec.other_modules)
        return window.add(step)

    def _run(self, batch_run: BatchRun) -> Result:
        window = batch_run.window
        remedies = self._remedies_for(batch_run)
        try:
            window.begin_batch()
            try:
                with window.keeping_gradients(self._keeps_opening_gradients):
                    result = run_until_done(batch_run, remedies)
            finally:
                remedies.release()
                self.retries += batch_run.retries
            # The ranks have voted, so it is too late to redo the batch if this runs out of memory.
            with unless_out_of_memory():
                window.note_changes(has_run_once=batch_run.stage is Stage.FRESH)
        except BaseException:
            window.end_batch(keeps_batches=False)
            raise
        window.end_batch(keeps_batches=may_be_redone(batch_run, remedies))
        if batch_run.passes.is_uneven:
            return result._replace(logged=with_missing_logs(result.logged, batch_run.ranks))
        return result
