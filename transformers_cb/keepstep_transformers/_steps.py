"""What the training step and the evaluation step share: what a pass does to the trainer is held back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from transformers import Trainer

from keepstep._patching import replaced
from keepstep._session import (
    Microbatch,
    Packing,
    Participation,
    RunningMetrics,
    SplitSpec,
    Step,
    StepSpec,
    mapped,
    pairs,
    stock_trainers,
)
from keepstep_transformers._gathers import ragged

# By which `compute_loss` reports: the Trainer's, TRL's and sentence-transformers'.
_REPORTING = ("log", "store_metrics", "track_loss_components")
Reports = dict[tuple[str, int], Any]  # the arguments of each call, in a form that the core can merge


def prepares_own_inputs(trainer: Any) -> bool:
    """An override may be costly or stateful, so it runs once for a batch: GRPO generates there."""
    return getattr(trainer._prepare_inputs, "__func__", None) is not Trainer._prepare_inputs


def split_spec(trainer: Any, batch: Any) -> SplitSpec:
    """Packed sequences and stacked pairs cannot be cut along their rows."""
    if packing := Packing.of(batch):
        return SplitSpec(packing.split, count_samples=packing.count)
    if stock_trainers.stacks_pairs(trainer):
        return SplitSpec(pairs.split, count_samples=pairs.count, smallest_part=2)
    return SplitSpec()


def is_whole(microbatch: Microbatch) -> bool:
    """Tells whether a pass is the only one, as in a healthy step. It is the same on all ranks."""
    return microbatch.is_first and microbatch.is_last


class TrainerStep(Step):
    def __init__(self, batch: Any, spec: StepSpec, trainer: Any, participation: Participation) -> None:
        super().__init__(batch, spec)
        self.trainer, self.participation, self._is_prepared = (
            trainer,
            participation,
            prepares_own_inputs(trainer),
        )
        self._metrics = RunningMetrics(trainer) if RunningMetrics.are_kept_by(trainer) else None

    def scaled(self, items: Any, microbatch: Microbatch) -> Any:
        """`num_items_in_batch` for a part whose loss will be multiplied by its weight.

        A sum over that count then acts like a mean, so one weight is right for a sum, a mean or a mix.
        """
        factor = microbatch.weight
        if self.trainer.args.average_tokens_across_devices:
            factor *= self.participation.weight
        return items if items is None or factor == 1 else items * factor

    @contextmanager
    def holding_back(self, microbatch: Microbatch) -> Iterator[Reports]:
        trainer, reports = self.trainer, Reports()
        with ExitStack() as patches:
            if self._is_prepared:
                patches.enter_context(replaced(trainer, "_prepare_inputs", trainer._prepare_input))
            for name in filter(partial(hasattr, trainer), _REPORTING):
                patches.enter_context(replaced(trainer, name, partial(_note, reports, name)))
            if trainer.args.world_size > 1 and (self.participation.is_ragged or not is_whole(microbatch)):
                counts = microbatch.counts and not self.participation.is_padding
                patches.enter_context(ragged(trainer.accelerator, counts))
            if self._metrics:
                patches.enter_context(
                    self._metrics.held_back(microbatch.is_first, is_whole(microbatch), microbatch.share)
                )
            yield reports

    def report(self, reports: Reports | None) -> None:
        """Once the batch has succeeded."""
        if self._metrics:
            self._metrics.add()
        for (name, _), (args, kwargs) in ((key, call.values()) for key, call in (reports or {}).items()):
            getattr(self.trainer, name)(*args.values(), **kwargs)


def _note(reports: Reports, name: str, /, *args: Any, **kwargs: Any) -> None:
    reports[name, len(reports)] = mapped({"args": dict(enumerate(args)), "kwargs": kwargs}, Tensor.detach)
