"""The Trainer's `prediction_step`, with all of its overrides, and the loop around it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import Trainer

from keepstep._patching import replaced, wrapped
from keepstep._session import (
    Backward,
    Epoch,
    Event,
    Microbatch,
    Participation,
    Result,
    Session,
    Source,
    StepSpec,
)
from keepstep_transformers._data import has_uneven_batches, take_padded
from keepstep_transformers._gathers import ragged_gather
from keepstep_transformers._host import advice_for
from keepstep_transformers._known import stock_weight_of
from keepstep_transformers._predictions import predictions_on_host
from keepstep_transformers._steps import TrainerStep, is_whole, prepares_own_inputs, split_spec


class Evaluation:
    def __init__(self, trainer: Any, session: Session, start: Callable[[], None], patches: ExitStack) -> None:
        """`start` is called before each batch, because the loop itself hands the model to its engine."""
        self._trainer, self._session, self._start = trainer, session, start
        self._participation, self._prefix, self._is_in_loop = Participation(), None, False
        # On the class, beneath overrides. One with a loop of its own would take an example for a batch.
        patches.enter_context(wrapped(Trainer, "evaluation_loop", self._loop))
        patches.enter_context(wrapped(trainer, "evaluation_loop", self._around_overrides))
        patches.enter_context(wrapped(trainer, "prediction_step", self._step))

    def _around_overrides(self, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_is_in_loop", True):
            return loop(*args, **kwargs)

    def _loop(
        self, loop: Any, trainer: Any, /, dataloader: Any, description: str, *args: Any, **kwargs: Any
    ) -> Any:
        session = self._session
        with ExitStack() as patches:
            if trainer is self._trainer:
                patches.enter_context(replaced(self, "_prefix", kwargs.get("metric_key_prefix")))
                if session.needs.remedies:
                    patches.enter_context(predictions_on_host(trainer.args))
                method = "predict" if description == "Prediction" else "evaluate"
                session.collective(f"calling trainer.{method}", advice_for(method))
                epoch = session.epoch(Source([dataloader], keeps_ranks_together=True), is_training=False)
                if epoch.compare_lengths(has_uneven_batches(dataloader)).may_differ:
                    dataloader = _Filled(
                        dataloader, patches.enter_context(closing(self._batches(dataloader, epoch)))
                    )
            return loop(trainer, dataloader, description, *args, **kwargs)

    def _batches(self, loader: Any, epoch: Epoch) -> Any:
        """The loop gathers each batch's results. Those of an example are left out."""
        trainer = self._trainer
        epoch.open()
        trainer.callback_handler.eval_dataloader = loader
        while taken := take_padded(epoch, 1):
            ((batch, participation),) = taken
            gather = partial(ragged_gather, not participation.is_padding, trainer.accelerator.gather)
            # accelerate would cut padding off each rank's last batch, even where it has added none.
            is_ours = participation.is_ragged or has_uneven_batches(loader)
            with (
                replaced(self, "_participation", participation),
                replaced(trainer, "gather_function", gather) if is_ours else nullcontext(),
            ):
                yield batch

    def _step(self, function: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, session = self._trainer, self._session
        if not self._is_in_loop:  # the user's own call, which one rank may make alone
            return function(model, inputs, *args, **kwargs)
        self._start()
        if not session.needs.steps:
            return function(model, inputs, *args, **kwargs)
        inputs = trainer._prepare_inputs(inputs) if prepares_own_inputs(trainer) else inputs
        variant = self._prefix, repr(args), repr(kwargs)
        step = _EvaluationStep(
            inputs, variant, trainer, self._participation, lambda part: function(model, part, *args, **kwargs)
        )
        outputs = session.evaluate(step).outputs
        step.report(None if self._participation.is_padding else outputs["reports"])
        session.emit(Event.BETWEEN_STEPS)
        predictions = outputs["tokens"][:, :-1] if "tokens" in outputs else outputs["predictions"]
        return outputs["loss"], predictions, outputs["labels"], *outputs["more"]


def _summoning_the_root() -> AbstractContextManager[None]:
    """Seq2SeqTrainer summons all of FSDP1's units to generate. Their forward shards them again, and the
    summon then writes those shards back as if they were whole, which ruins the weights.
    """
    summon = partial(FullyShardedDataParallel.summon_full_params, recurse=False, writeback=False)
    return replaced(FullyShardedDataParallel, "summon_full_params", staticmethod(summon))


class _Filled:
    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._batches


class _EvaluationStep(TrainerStep):
    def __init__(
        self,
        batch: Any,
        variant: Any,
        trainer: Any,
        participation: Participation,
        function: Callable[[Any], Any],
    ) -> None:
        splitting = split_spec(trainer, batch)._replace(
            batch_size_option="per_device_eval_batch_size", padded_outputs=[("outputs", "tokens")]
        )
        super().__init__(batch, StepSpec(variant=variant, splitting=splitting), trainer, participation)
        self._function, self._gather = function, trainer.accelerator.gather

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        trainer, generates = self.trainer, getattr(self.trainer.args, "predict_with_generate", False)
        with (
            self.holding_back(microbatch) as reports,
            _summoning_the_root() if generates else nullcontext(),
            wrapped(trainer, "_get_num_items_in_batch", partial(self._count, microbatch)),
        ):
            loss, predictions, labels, *more = self._function(microbatch.batch)
        outputs = {"loss": loss, "labels": labels, "more": tuple(more), "reports": reports}
        if is_whole(microbatch) or predictions is None or not generates:
            outputs["predictions"] = predictions
        else:
            # The core pads a shorter part with its last column, so that must be padding.
            outputs["tokens"] = trainer._pad_tensors_to_max_len(predictions, predictions.shape[1] + 1)
        return Result(outputs=outputs)

    def _count(self, microbatch: Microbatch, count: Any, batches: Any, *args: Any, **kwargs: Any) -> Any:
        """The items of all ranks' whole batches. Those of the parts would tie the ranks' losses together."""
        with replaced(self.trainer.accelerator, "gather", self._gather):
            items = count(batches if is_whole(microbatch) else [self.batch], *args, **kwargs)
        return self.scaled(items, microbatch)

    def stock_weight(self) -> Any:
        return stock_weight_of(self.trainer, self.batch)
