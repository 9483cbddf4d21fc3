"""Lightning's validation, test and prediction steps."""

from contextlib import ExitStack
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import NO_BATCH, Backward, Event, Microbatch, Result, Session, Step
from keepstep_lightning import _data, _logs
from keepstep_lightning._host import evaluation_loops, module_of


class _EvaluationStep(Step):
    def __init__(self, batch: Any, trainer: Any, loader: Any, variant: Any, step: Any, args: Any) -> None:
        super().__init__(batch, _logs.step_spec(trainer, loader)._replace(variant=variant))
        self._trainer = trainer
        self._step = step
        self._args = args

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        outputs = None
        with _logs.held_back(self._trainer) as logged:
            if microbatch.batch is not NO_BATCH:
                outputs = self._step(microbatch.batch, *self._args)
        return Result(None, outputs, logged)


class Evaluation:
    def __init__(self, trainer: Any, session: Session, patches: ExitStack, holds_signals: bool) -> None:
        self._trainer, self._session, self._is_together = trainer, session, False
        self._holds_signals = holds_signals and trainer.world_size > 1
        for name in ("validation_step", "test_step") if session.needs.steps else ():
            patches.enter_context(wrapped(trainer.strategy, name, self._step))
        for loop in evaluation_loops(trainer) if session.needs.votes and trainer.world_size > 1 else ():
            patches.enter_context(wrapped(loop, "_evaluation_step", self._step_with_hooks))
        if session.needs.steps:
            patches.enter_context(wrapped(trainer.strategy, "predict_step", self._predict))

    def started(self) -> None:
        loop = self._trainer._active_loop
        pads = self._session.needs.padding
        epoch = self._session.epoch(_data.evaluation_source(loop._data_fetcher), is_training=False)
        may_differ = epoch.begin_evaluation(tuple(loop.max_batches))
        self._is_together = pads or not may_differ
        if pads and may_differ:
            loop._data_fetcher = _data.PaddedEvaluationFetcher(loop._data_fetcher, epoch)

    def predicting(self) -> None:
        """Lightning's ranks may have different numbers of batches to predict, and none is filled up."""
        self._session.epoch((), is_training=False).begin_evaluation(None, is_padded=False)

    def _step_with_hooks(self, step: Any, batch: Any, index: int, loader: int, *rest: Any) -> None:
        loop, connector = self._trainer._active_loop, self._trainer._logger_connector
        if self._holds_signals and self._is_together:
            self._session.emit(Event.BETWEEN_STEPS)
        if batch is not NO_BATCH:
            return step(batch, index, loader, *rest)  # type: ignore[no-any-return]
        # No hook of the user's runs for a batch that this rank does not have.
        loop.batch_progress.increment_by(1, loop.batch_progress.is_last_batch)
        connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
        self._step(None, NO_BATCH)
        connector.on_batch_end()
        if self._trainer.received_sigterm and not loop.batch_progress.is_last_batch:
            raise module_of(loop).SIGTERMException

    def _step(self, step: Any, batch: Any, *args: Any) -> Any:
        trainer = self._trainer
        loader = trainer._active_loop._combined_loader.flattened[trainer._results.dataloader_idx or 0]
        variant = trainer.testing, trainer._results.dataloader_idx
        result = self._session.evaluate(_EvaluationStep(batch, trainer, loader, variant, step, args))
        _logs.release(trainer, result.logged)
        return result.outputs

    def _predict(self, step: Any, batch: Any, *args: Any) -> Any:
        loaders = self._trainer.predict_loop._combined_loader.flattened
        prediction = _EvaluationStep(
            batch, self._trainer, loaders[0] if len(loaders) == 1 else None, ("predict", args[1:]), step, args
        )
        return self._session.evaluate(prediction).outputs
