"""Runs Lightning's batches of validation, test and prediction as Steps."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from keepstep._patching import wrapped
from keepstep._session import NO_BATCH, Backward, Event, Microbatch, Result, Session, Step
from keepstep_lightning import _logs
from keepstep_lightning._data import PaddedEvaluationFetcher, evaluation_source
from keepstep_lightning._host import evaluation_loops, step_spec
from keepstep_lightning._upstream import module_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Evaluation:
    """Wraps the trainer's loops of evaluation and prediction, while one loop of the session runs."""

    def __init__(self, trainer: "Trainer", session: Session, holds_signals: bool) -> None:
        self._trainer = trainer
        self._session = session
        self._holds_signals = holds_signals
        # It tells whether all ranks run the same number of batches in the current evaluation.
        self._is_together = False

    def install(self, patches: ExitStack) -> None:
        trainer = self._trainer
        needs = self._session.needs
        if needs.steps:
            patches.enter_context(wrapped(trainer.strategy, "validation_step", self._evaluate))
            patches.enter_context(wrapped(trainer.strategy, "test_step", self._evaluate))
            patches.enter_context(wrapped(trainer.strategy, "predict_step", self._predict))
        if needs.votes and trainer.world_size > 1:
            for loop in evaluation_loops(trainer):
                patches.enter_context(wrapped(loop, "_evaluation_step", self._run_batch_with_hooks))

    def begin(self) -> None:
        """Compares the ranks' numbers of batches, and pads the short ranks if need be. Collective."""
        loop = self._trainer._evaluation_loop
        fetcher = loop._data_fetcher
        assert fetcher is not None
        is_padded = self._session.needs.padding
        epoch = self._session.epoch(evaluation_source(fetcher), is_training=False)
        may_differ = epoch.begin_evaluation(tuple(loop.max_batches))
        self._is_together = is_padded or not may_differ
        if is_padded and may_differ:
            # Lightning makes a new fetcher for each evaluation, so this one need not be put back.
            loop._data_fetcher = PaddedEvaluationFetcher(fetcher, epoch)  # type: ignore[assignment]

    def begin_prediction(self) -> None:
        """The ranks may have different numbers of batches to predict, and none is padded. Collective."""
        self._session.epoch((), is_training=False).begin_evaluation(None, is_padded=False)

    def _run_batch_with_hooks(
        self,
        run: Callable[..., None],
        batch: object,
        batch_idx: int,
        dataloader_idx: int,
        dataloader_iter: Iterator[object] | None,
    ) -> None:
        """Wraps the method that moves a batch to the device, and calls the step between the user's hooks."""
        if self._holds_signals and self._is_together:
            self._session.emit(Event.BETWEEN_STEPS)
        if batch is NO_BATCH:
            self._run_padding_batch(dataloader_idx)
        else:
            run(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _run_padding_batch(self, dataloader_idx: int) -> None:
        """Does Lightning's bookkeeping for a batch that this rank lacks, and runs no hook of the user's."""
        trainer = self._trainer
        loop = trainer._evaluation_loop
        progress = loop.batch_progress
        progress.increment_ready()
        progress.increment_started()
        progress.increment_processed()
        progress.increment_completed()
        # Lightning adds the loader's index to logged keys only if there are several loaders.
        index_in_keys = None
        if loop._is_sequential and loop.num_dataloaders > 1:
            index_in_keys = dataloader_idx
        trainer._logger_connector.on_batch_start(None, index_in_keys)
        self._evaluate(None, NO_BATCH)
        trainer._logger_connector.on_batch_end()
        # The peers leave the loop here, at the end of Lightning's own method.
        if trainer.received_sigterm and not progress.is_last_batch:
            raise module_of(loop).SIGTERMException

    def _evaluate(self, method: Callable[..., object] | None, batch: object, *args: object) -> object:
        trainer = self._trainer
        loop = trainer._active_loop
        assert loop is not None and loop._combined_loader is not None and trainer._results is not None
        index = trainer._results.dataloader_idx
        loader = loop._combined_loader.flattened[index or 0]
        step = _EvaluationStep(batch, trainer, loader, (trainer.testing, index), method, args)
        result = self._session.evaluate(step)
        _logs.release(trainer, result.logged)
        return result.outputs

    def _predict(self, method: Callable[..., object], batch: object, *args: object) -> object:
        """The `args` are the batch's index and, with several loaders, the loader's."""
        loaders = self._trainer.predict_loop._combined_loader
        assert loaders is not None
        loader = None
        if len(loaders.flattened) == 1:
            loader = loaders.flattened[0]
        step = _EvaluationStep(batch, self._trainer, loader, ("predict", args[1:]), method, args)
        return self._session.evaluate(step).outputs


class _EvaluationStep(Step):
    """One call of the strategy's `method` for a step. A padding batch has no method."""

    def __init__(
        self,
        batch: object,
        trainer: "Trainer",
        loader: object,
        variant: Hashable,
        method: Callable[..., object] | None,
        args: tuple[object, ...],
    ) -> None:
        super().__init__(batch, step_spec(trainer, loader)._replace(variant=variant))
        self._trainer = trainer
        self._method = method
        self._args = args

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        outputs = None
        with _logs.held_back(self._trainer) as logged:
            if microbatch.batch is not NO_BATCH:
                assert self._method is not None
                outputs = self._method(microbatch.batch, *self._args)
        return Result(None, outputs, logged)
