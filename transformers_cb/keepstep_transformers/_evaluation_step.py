"""Runs the trainer's `prediction_step` as a pass of the core."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import Trainer

from keepstep._patching import replaced, wrapped
from keepstep._session import Backward, Microbatch, Participation, Result, StepSpec, stock_models
from keepstep_transformers._steps import ItemCount, TrainerStep, is_whole, split_spec
from keepstep_transformers._stock_losses import evaluation_weight

# `prediction_step` returns the loss, the predictions and the labels. An override may add more.
Prediction = tuple[Any, ...]


class EvaluationStep(TrainerStep):
    """One evaluation batch. Its outputs are a dict, whose keys name the values in the core's messages."""

    def __init__(
        self,
        batch: object,
        variant: Hashable,
        trainer: Trainer,
        participation: Participation,
        predict: Callable[[object], Prediction],
    ) -> None:
        splitting = split_spec(trainer, batch)._replace(
            batch_size_option="per_device_eval_batch_size", padded_outputs=[("outputs", "tokens")]
        )
        super().__init__(batch, StepSpec(variant=variant, splitting=splitting), trainer, participation)
        self._predict = predict
        # It is read before a pass replaces it.
        self._accelerators_gather = trainer.accelerator.gather

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        trainer = self.trainer
        generates = getattr(trainer.args, "predict_with_generate", False)
        with ExitStack() as patches:
            reports = patches.enter_context(self.holding_back(microbatch))
            if generates:
                patches.enter_context(_summoning_only_the_root())
            count_items = partial(self._count_items, microbatch)
            patches.enter_context(wrapped(trainer, "_get_num_items_in_batch", count_items))
            loss, predictions, labels, *more = self._predict(microbatch.batch)

        outputs = {"loss": loss, "labels": labels, "more": tuple(more), "reports": reports}
        if generates and predictions is not None and not is_whole(microbatch):
            # Microbatches generate to different lengths. The core fills up the shorter ones with their last
            # column, so a column of padding is added.
            outputs["tokens"] = trainer._pad_tensors_to_max_len(predictions, predictions.shape[1] + 1)
        else:
            outputs["predictions"] = predictions
        return Result(outputs=outputs)

    @staticmethod
    def prediction_of(outputs: Mapping[str, Any]) -> Prediction:
        """Turns the outputs of the whole batch back into what `prediction_step` would have returned."""
        if "tokens" in outputs:
            predictions = outputs["tokens"][:, :-1]
        else:
            predictions = outputs["predictions"]
        return outputs["loss"], predictions, outputs["labels"], *outputs["more"]

    def stock_weight(self) -> stock_models.Weight | None:
        return evaluation_weight(self.trainer, self.batch)

    def _count_items(
        self,
        microbatch: Microbatch,
        count: Callable[..., ItemCount],
        batches: Sequence[object],
        *args: object,
        **kwargs: object,
    ) -> ItemCount:
        """Counts the labels of all ranks' whole batches.

        By a count of the microbatches, each rank's loss would depend on how its peers' batches were cut.
        """
        if not is_whole(microbatch):
            batches = [self.batch]
        # Each rank brings one number, also one whose pass does not count, so the plain gather is right.
        with replaced(self.trainer.accelerator, "gather", self._accelerators_gather):
            items = count(batches, *args, **kwargs)
        return self.scaled_count(items, microbatch)


def _summoning_only_the_root() -> AbstractContextManager[None]:
    """Keeps Seq2SeqTrainer from ruining FSDP1's weights when it generates.

    It summons the full parameters of all units. Their forward shards them again, and the summon then writes
    those shards back as if they were whole. The inner units gather their own weights in any case.
    """
    summon = partial(FullyShardedDataParallel.summon_full_params, recurse=False, writeback=False)
    return replaced(FullyShardedDataParallel, "summon_full_params", staticmethod(summon))
