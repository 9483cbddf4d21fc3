"""Runs each of a Trainer's stages with the ranks connect."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from inspect import signature
from typing import Any

from keepstep._distributed.coordinator import GroupCoordinator
from keepstep._engines.base import require
from keepstep._errors import UnsupportedError
from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._guards.hang_report import HangReport
from keepstep._guards.lockstep import Lockstep
from keepstep._patching import replaced, wrapped
from keepstep._report import warn
from keepstep._suite import Guard, Stage, Suite
from keepstep_lightning._loops import data, syncing, tuning
from keepstep_lightning._loops.evaluation import Evaluation
from keepstep_lightning._loops.signals import Signals
from keepstep_lightning._loops.training import Training

_STEPS = {
    "fit": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


def require_private_names(trainer: Any) -> None:
    fit_loop, library = trainer.fit_loop, "this Lightning"
    require(trainer, ["_run_stage", "_results", "_logger_connector"], library)
    require(fit_loop.epoch_loop.automatic_optimization, ["_make_closure", "_training_step"], library)
    require(type(trainer._logger_connector), ["should_update_logs"], library)
    require(fit_loop.epoch_loop, ["_batches_that_stepped"], library)
    require(trainer.test_loop, ["_evaluation_step", "_data_fetcher", "_combined_loader"], library)
    require(sys.modules[type(fit_loop).__module__], ["sized_len"], library)
    require(sys.modules[type(trainer.test_loop).__module__], ["_parse_num_batches"], library)
    require(trainer.test_loop._results, ["_get_cache"], library)
    require(sys.modules[type(trainer.test_loop._results).__module__]._Sync, ["_generate_sync_fn"], library)


class Loops:
    def __init__(
        self, trainer: Any, suite: Suite, cleanup: ExitStack, close_session: Callable[[BaseException], None]
    ) -> None:
        self._trainer, self._suite, self._close_session = trainer, suite, close_session
        self._stage: Stage | None = None
        self._evaluation: Evaluation | None = None
        self._signals: Signals | None = None
        self._pads = False
        self._together, self.after_failure = ExitStack(), ExitStack()
        suite.check(self._check)
        if suite.communicates():
            cleanup.enter_context(wrapped(trainer.strategy, "barrier", self._barrier))
            cleanup.enter_context(wrapped(trainer, "_run_stage", self._run_stage))
            cleanup.enter_context(wrapped(trainer.fit_loop, "run", self._run_trial))
        if (lockstep := suite.find(Lockstep)) and trainer.world_size > 1:
            data.even_out_lengths(trainer, self._has_lockstep, lockstep.cleanup)

    def _check(self, guard: Guard) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if guard.communicates:
            require_private_names(trainer)
        if not isinstance(guard, AutoMicrobatch | Lockstep):
            return
        if trainer.state.fn == "fit" and not module.automatic_optimization:
            raise UnsupportedError(
                "with manual optimization, the step runs backward and the optimizer itself."
            )
        names = [_STEPS[trainer.state.fn.value], *["validation_step"] * (trainer.state.fn == "fit")]
        steps = filter(None, (getattr(module, name) for name in names))  # None turns a loop off
        if any("dataloader_iter" in signature(step).parameters for step in steps):
            raise UnsupportedError("a step that takes dataloader_iter has no batch of its own.")

    def _barrier(self, barrier: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        barrier(*args, **kwargs)
        if args == ("post_setup",):  # every rank that has keepstep has announced it by now
            self._together.enter_context(self._suite.connect(self._trainer.strategy.root_device, patience=2))

    def disband(self, error: BaseException | None) -> None:
        coordinator = self._suite.coordinator
        try:
            if error is None:
                self._together.close()
            else:
                self._together.__exit__(type(error), error, error.__traceback__)
        finally:
            if isinstance(coordinator, GroupCoordinator) and coordinator.stop.phase.name == "ABORTED":
                _survive_failed_saves(self._trainer, self.after_failure)

    def _has_lockstep(self) -> bool:
        if self._stage is None:  # the lengths are read early, and a refusal must come before that
            self._suite.check_engine(self._trainer.state.fn == "fit")
        return self._suite.find(Lockstep) is not None

    def _run_trial(self, run_loop: Callable[[], Any]) -> Any:
        """The learning rate finder runs the fit loop before the Trainer's own stage."""
        if self._stage or tuning.is_finding_batch_size(self._trainer):
            return run_loop()
        return self._run_stage(run_loop, handles_signals=False)

    def _run_stage(self, run_loop: Callable[[], Any], handles_signals: bool = True) -> Any:
        try:
            with self._suite.stage(self._trainer.state.fn == "fit") as self._stage:
                if self._stage:
                    self._take_over(self._stage, handles_signals)
                try:
                    return run_loop()
                finally:
                    self._log_metrics()
        except BaseException as error:
            if type(error).__name__ != "_TunerExitException":
                self._close_session(error)  # before another callback's on_exception waits for the peers
            raise
        finally:
            self._stage = self._evaluation = self._signals = None

    def _take_over(self, stage: Stage, handles_signals: bool) -> None:
        trainer, has_peers = self._trainer, stage.coordinator.size > 1
        self._pads = has_peers and self._suite.find(Lockstep) is not None
        if stage.runs_steps:
            self._evaluation = Evaluation(trainer, stage, self._pads)
            if stage.training:
                Training(trainer, stage, self._pads)
        if has_peers and handles_signals:
            self._signals = Signals(trainer, stage)
        report = self._suite.find(HangReport)
        if has_peers and (report or self._pads):
            syncing.watch(trainer, report, self._pads, stage.cleanup)

    def evaluation_started(self) -> None:
        if self._stage:
            may_be_uneven = data.may_be_uneven(self._trainer._active_loop, self._stage.coordinator)
            if self._evaluation:
                self._evaluation.started(may_be_uneven)
            if self._signals:
                self._signals.evaluates_together = self._pads or not may_be_uneven

    def batch_ended(self) -> None:
        self._suite.batch_ended()
        if self._suite.coordinator and self._trainer._logger_connector.should_update_logs:
            self._log_metrics()
        if self._stage:
            self._stage.deliver_signals()

    def _log_metrics(self) -> None:
        loggers, step = self._trainer.loggers, self._trainer.fit_loop.epoch_loop._batches_that_stepped
        if loggers and (metrics := self._suite.new_metrics()):
            for logger in loggers:
                logger.log_metrics(metrics, step=step)


def _survive_failed_saves(trainer: Any, patches: ExitStack) -> None:
    """Until Lightning has handled the exception. A save on aborted groups must not replace the real error."""
    save, on_exception = trainer.save_checkpoint, trainer.strategy.on_exception

    def try_to_save(path: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(RuntimeError):
            return save(path, *args, **kwargs)  # type: ignore[no-any-return]
        warn(f"The ranks could not finish saving {path} together. It may be missing or incomplete.")

    def last_hook(exception: BaseException) -> None:
        patches.close()
        on_exception(exception)

    # The learning rate finder restores its checkpoint on the way out, and then waits for the other ranks.
    patches.enter_context(replaced(trainer.strategy, "barrier", lambda *_, **__: None))
    patches.enter_context(replaced(trainer, "save_checkpoint", try_to_save))
    patches.enter_context(replaced(trainer.strategy, "on_exception", last_hook))
