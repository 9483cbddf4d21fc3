"""Lightning's validation, test and prediction steps."""

from collections.abc import Callable
from typing import Any

from keepstep._patching import wrapped
from keepstep._step.merging import Outcome, merged
from keepstep._step.sizing import Size
from keepstep._step.tasks import IDLE, Pass, Task
from keepstep._step.traces import Traces
from keepstep._suite import Stage
from keepstep_lightning._loops import logs, tuning
from keepstep_lightning._loops.data import EvaluationBatches, evaluation_loops


class Evaluation:
    def __init__(self, trainer: Any, stage: Stage, pads: bool) -> None:
        self._trainer, self._stage, self._pads = trainer, stage, pads
        self._is_alone = False
        patch = stage.cleanup.enter_context
        for name in ("validation_step", "test_step"):
            patch(wrapped(trainer.strategy, name, self._step))
        for loop in evaluation_loops(trainer) if pads else ():
            patch(wrapped(loop, "_evaluation_step", self._step_or_sit_out))
        if pads and stage.engine.gathers:
            patch(wrapped(trainer.strategy, "predict_step", self._predict))

    def started(self, may_be_uneven: bool) -> None:
        loop, stage, size = self._trainer._active_loop, self._stage, self._stage.sizes["eval"]
        size.value = min(
            (value for (value,) in stage.coordinator.exchange([size.value or 0]) if value), default=None
        )
        if self._pads and may_be_uneven:
            loop._data_fetcher = EvaluationBatches(loop._data_fetcher, stage.coordinator)
        # With replicated weights, uneven ranks work without keepstep. They must not wait for votes.
        self._is_alone = may_be_uneven and not (self._pads or stage.engine.gathers)

    def _step_or_sit_out(
        self, step: Callable[..., None], batch: Any, index: int, loader: int, *rest: Any
    ) -> None:
        """No hook of the user's runs for a batch that this rank does not have."""
        if batch is not IDLE:
            return step(batch, index, loader, *rest)
        loop, connector = self._trainer._active_loop, self._trainer._logger_connector
        loop.batch_progress.increment_by(1, loop.batch_progress.is_last_batch)
        connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
        self._step(lambda _: self._stage.stepper.rules.sit_out(), IDLE)
        connector.on_batch_end()

    def _step(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        trainer, stage = self._trainer, self._stage

        def run(part: Pass) -> Any:
            with logs.held(trainer) as entries:
                return step(part.batch, *args), entries

        def finish(outcomes: list[Outcome], traces: Traces) -> Any:
            outputs, entries = ([each._replace(value=each.value[i]) for each in outcomes] for i in (0, 1))
            return merged(outputs), logs.merge(entries, traces, stage.splitter.loader_size)

        loader = trainer._active_loop._combined_loader.flattened[trainer._results.dataloader_idx or 0]
        stage.splitter.loader_size = getattr(loader, "batch_size", None)
        task = Task(batch, run, finish, tuning.size_for(trainer, stage.sizes["eval"]), stage.splitter)
        output, entries = stage.stepper.evaluate(task, alone=self._is_alone)
        logs.release(trainer, entries, stage)
        return output

    def _predict(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Never split, because any kind of output may have to be put together again."""
        whole = Size(can_shrink=False)
        task = Task(
            batch, lambda p: step(p.batch, *args), lambda o, _: o[0].value, whole, self._stage.splitter
        )
        return self._stage.stepper.evaluate(task)
