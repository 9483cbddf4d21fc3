"""Hands the evaluation loop's batches to the session, and pads the ranks that run out of them."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial

from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer

from keepstep._patching import replaced, wrapped
from keepstep._session import Epoch, Event, Participation, Session, Source
from keepstep_transformers._data import has_uneven_batches, take_padded
from keepstep_transformers._evaluation_step import EvaluationStep, Prediction
from keepstep_transformers._gathers import ragged_gather
from keepstep_transformers._host import advice_for
from keepstep_transformers._overrides import prepares_own_inputs
from keepstep_transformers._predictions import predictions_on_host


class _PaddedLoader:
    """Yields other batches than its loader's. The loop still reads the loader's length and dataset."""

    def __init__(self, loader: DataLoader[object], batches: Iterator[object]) -> None:
        self._loader = loader
        self._batches = batches

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        return self._batches


class Evaluation:
    """Serves all evaluations of one job. Each pass runs `prediction_step` with all of its overrides."""

    def __init__(
        self, trainer: Trainer, session: Session, before_batch: Callable[[], None], patches: ExitStack
    ) -> None:
        """`before_batch` can start the session's loop, since the engine has the model by the first batch."""
        self._trainer = trainer
        self._session = session
        self._before_batch = before_batch
        # A callback may evaluate in the middle of an evaluation, so each of these is put back after its use.
        self._is_in_loop = False
        self._metric_prefix: object = None
        self._participation = Participation()
        # Only the stock loop is padded, beneath any override. A loop of the user's own would take the
        # results of a padding batch for real ones.
        patches.enter_context(wrapped(Trainer, "evaluation_loop", self._stock_loop))
        patches.enter_context(wrapped(trainer, "evaluation_loop", self._around_loop))
        patches.enter_context(wrapped(trainer, "prediction_step", self._run_batch))

    def _around_loop(self, loop: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        was_in_loop = self._is_in_loop
        self._is_in_loop = True
        try:
            return loop(*args, **kwargs)
        finally:
            self._is_in_loop = was_in_loop

    def _stock_loop(
        self,
        loop: Callable[..., object],
        trainer: Trainer,
        /,
        dataloader: DataLoader[object],
        description: str,
        *args: object,
        **kwargs: object,
    ) -> object:
        if trainer is not self._trainer:
            return loop(trainer, dataloader, description, *args, **kwargs)
        method = "evaluate"
        if description == "Prediction":
            method = "predict"
        outer_prefix = self._metric_prefix
        self._metric_prefix = kwargs.get("metric_key_prefix")
        try:
            with ExitStack() as patches:
                if self._session.needs.remedies:
                    patches.enter_context(predictions_on_host(trainer.args))
                self._session.collective(f"calling trainer.{method}", advice_for(method))
                return loop(trainer, self._padded(dataloader, patches), description, *args, **kwargs)
        finally:
            self._metric_prefix = outer_prefix

    def _padded(self, loader: DataLoader[object], cleanup: ExitStack) -> DataLoader[object] | _PaddedLoader:
        """Returns the loader itself if all ranks are sure to have batches alike. Collective."""
        # The loop gathers after each batch, so the ranks must stay together even with whole weights.
        epoch = self._session.epoch(Source([loader], keeps_ranks_together=True), is_training=False)
        if not epoch.compare_lengths(has_uneven_batches(loader)).may_differ:
            return loader
        batches = cleanup.enter_context(closing(self._padded_batches(loader, epoch)))
        return _PaddedLoader(loader, batches)

    def _padded_batches(self, loader: DataLoader[object], epoch: Epoch) -> Generator[object, None, None]:
        """While the loop works on a batch, its gathers leave out the results of padding batches."""
        trainer = self._trainer
        epoch.open()
        # The loop has just shown the callbacks our stand-in.
        trainer.callback_handler.eval_dataloader = loader
        while taken := take_padded(epoch, 1):
            batch, participation = taken[0]
            outer = self._participation
            self._participation = participation
            try:
                with ExitStack() as patches:
                    # With uneven batches, accelerate would cut off repeated samples that it has never added.
                    if participation.is_ragged or has_uneven_batches(loader):
                        gather = partial(
                            ragged_gather, not participation.is_padding, trainer.accelerator.gather
                        )
                        patches.enter_context(replaced(trainer, "gather_function", gather))
                    yield batch
            finally:
                self._participation = outer

    def _run_batch(
        self,
        prediction_step: Callable[..., Prediction],
        /,
        model: nn.Module,
        inputs: object,
        *args: object,
        **kwargs: object,
    ) -> Prediction:
        if not self._is_in_loop:
            # This is the user's own call, which one rank may make alone.
            return prediction_step(model, inputs, *args, **kwargs)
        self._before_batch()
        if not self._session.needs.steps:
            return prediction_step(model, inputs, *args, **kwargs)
        if prepares_own_inputs(self._trainer):
            inputs = self._trainer._prepare_inputs(inputs)

        def predict_batch(batch: object) -> Prediction:
            return prediction_step(model, batch, *args, **kwargs)

        # Another dataset or other arguments may run other code, whose split needs a check of its own.
        variant = (self._metric_prefix, repr(args), repr(kwargs))
        step = EvaluationStep(inputs, variant, self._trainer, self._participation, predict_batch)
        outputs = self._session.evaluate(step).outputs
        if self._participation.is_padding:
            step.report(None)
        else:
            step.report(outputs["reports"])
        self._session.emit(Event.BETWEEN_STEPS)
        return step.prediction_of(outputs)
