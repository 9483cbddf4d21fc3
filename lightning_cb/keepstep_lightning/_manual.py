"""Runs the batches of a module with `automatic_optimization = False` as ManualSteps.

Such a step may act on what it has just logged, as when it steps a scheduler by a synced loss. So nothing is
held back: the step runs as it would without keepstep, and what it has changed in the trainer is put back if
it has to be redone.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from keepstep._patching import never_compiled, wrapped
from keepstep._session import NO_BATCH, ManualPass, ManualStep, Result, Session, mapped
from keepstep_lightning import _logs
from keepstep_lightning._data import PaddedTrainingFetcher, TrainingData
from keepstep_lightning._host import reached_through_lightning, step_spec

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Besides the step, these hooks of each callback run before the batch's first update.
_HOOKS_IN_A_PASS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")

_Run = Callable[[OrderedDict[str, object]], object]


class ManualTraining:
    """Wraps the fit loop's manual optimization, while one loop of the session runs."""

    def __init__(self, trainer: "Trainer", session: Session) -> None:
        self.trainer = trainer
        # A step sets the first for as long as it runs, and reads the second at its end.
        self.current: ManualPass | None = None
        self.latest_loss: Tensor | None = None
        self._session = session
        self._padded_fetcher: PaddedTrainingFetcher | None = None

    def install(self, data: TrainingData, patches: ExitStack) -> None:
        trainer = self.trainer
        if self._session.needs.padding:
            self._padded_fetcher = PaddedTrainingFetcher(trainer, data, patches)
        patches.enter_context(wrapped(trainer.fit_loop.epoch_loop.manual_optimization, "run", self._train))
        patches.enter_context(wrapped(trainer.strategy, "backward", self._backward))
        # Lightning calls this between the closure and the update, also if a scaler will skip the update.
        patches.enter_context(wrapped(trainer.precision_plugin, "_after_closure", self._then_commit))
        # A plugin of the user's may not call it, and Lightning counts the step when this one has returned.
        patches.enter_context(wrapped(trainer.strategy, "optimizer_step", self._then_commit))

    def _train(self, run: _Run, arguments: OrderedDict[str, object]) -> object:
        is_padding = self._padded_fetcher is not None and self._padded_fetcher.is_padding
        step = _ManualStep(self, run, arguments, is_padding)
        try:
            outputs = self._session.train(step).outputs
        finally:
            step.forget()
        if outputs is None:
            # No rank has had a batch, so the step has not run.
            return {}
        return outputs

    @never_compiled
    def _backward(
        self, backward: Callable[..., object], loss: Tensor, *args: object, **kwargs: object
    ) -> object:
        """A hook may call `manual_backward` between two batches too."""
        if self.current is None:
            return backward(loss, *args, **kwargs)
        if loss.numel() == 1:
            self.latest_loss = loss.detach()
        with self.current.backward(loss):
            return backward(loss, *args, **kwargs)

    @never_compiled
    def _then_commit(self, call: Callable[..., object], *args: object, **kwargs: object) -> object:
        result = call(*args, **kwargs)
        if self.current is not None:
            self.current.commit()
        return result


class _TrainerState:
    """What a step changes in Lightning before an optimizer has stepped."""

    def __init__(self, trainer: "Trainer") -> None:
        connector = trainer._logger_connector
        self._trainer = trainer
        self._progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        self._steps_begun = self._progress.total.ready
        self._toggled = trainer.lightning_module._param_requires_grad_state
        self._results = trainer.fit_loop.epoch_loop._results
        # The record of a logged value replaces its tensors, and never writes to them.
        self._records = {key: dict(vars(record)) for key, record in self._results.items()}
        shown: list[dict[str, Any]] = [
            connector._callback_metrics,
            connector._logged_metrics,
            connector._progress_bar_metrics,
        ]
        self._shown = [(metrics, dict(metrics)) for metrics in shown]

    def restore(self) -> None:
        """A second call does no harm."""
        if self._progress.total.ready > self._steps_begun:
            # The step has failed inside an optimizer's closure.
            self._progress.total.ready -= 1
            self._progress.current.ready -= 1
            self._trainer.profiler.stop("optimizer_step")  # type: ignore[attr-defined]
        self._trainer.lightning_module._param_requires_grad_state = self._toggled
        for key in list(self._results):
            if key in self._records:
                vars(self._results[key]).update(self._records[key])
            else:
                del self._results[key]
        for metrics, saved in self._shown:
            metrics.clear()
            metrics.update(saved)


class _ManualStep(ManualStep):
    """One training batch. `arguments` are those of the user's `training_step`, in their order."""

    def __init__(
        self, training: ManualTraining, run: _Run, arguments: OrderedDict[str, object], is_padding: bool
    ) -> None:
        trainer = training.trainer
        batch = arguments["batch"]
        self._example: object = None
        if is_padding:
            self._example = batch
            batch = NO_BATCH
        super().__init__(batch, step_spec(trainer, trainer.train_dataloader))
        self._trainer = trainer
        self._training = training
        self._run = run
        self._arguments = arguments | {"batch": None}
        self._start: _TrainerState | None = _TrainerState(trainer)

    def run_manually(self, batch: object, manual: ManualPass) -> Result:
        training = self._training
        is_padding = batch is NO_BATCH
        if is_padding:
            # The step may write to it, and may run again.
            batch = mapped(self._example, torch.clone)
        training.current = manual
        try:
            with _logs.unwinding(self._trainer.lightning_module):
                outputs = self._run(self._arguments | {"batch": batch})
            if is_padding:
                return Result(outputs=outputs)
            return Result(training.latest_loss, outputs)
        finally:
            training.current = None
            training.latest_loss = None

    def release(self) -> None:
        if self._start is not None:
            self._start.restore()

    def forget(self) -> None:
        """A guard may keep the step after its batch, and must not keep tensors on the device with it."""
        self._example = None
        self._start = None

    def reaches(self) -> list[object]:
        module = self._trainer.lightning_module
        return [module.on_before_optimizer_step, *reached_through_lightning(self._trainer, _HOOKS_IN_A_PASS)]
