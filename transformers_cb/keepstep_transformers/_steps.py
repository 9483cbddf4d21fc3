"""What the passes of training and of evaluation share.

A batch may run several times, and the trainer must see it once. So what a pass reports to the trainer is held
back until the batch has succeeded.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypedDict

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
from keepstep_transformers._gathers import ragged_collectives
from keepstep_transformers._overrides import prepares_own_inputs

# A `compute_loss` reports through these methods of the Trainer, of TRL and of sentence-transformers.
_REPORTING_METHODS = ("log", "store_metrics", "track_loss_components")

# The Trainer's `num_items_in_batch` is the number of labels in a window, by which a loss divides its sum.
ItemCount = Tensor | float | None


class _Call(TypedDict):
    """The arguments of a call. They are plain dicts, which the core can merge across microbatches."""

    args: dict[int, object]
    kwargs: dict[str, object]


# These are the calls that a pass has made, by the name of the method and their place in the order.
Reports = dict[tuple[str, int], _Call]


def split_spec(trainer: Trainer, batch: object) -> SplitSpec:
    """Says how to cut packed sequences and stacked pairs, which cannot be cut along their rows."""
    if packing := Packing.of(batch):
        return SplitSpec(packing.split, count_samples=packing.count)
    if stock_trainers.stacks_pairs(trainer):
        return SplitSpec(pairs.split, count_samples=pairs.count, smallest_part=2)
    return SplitSpec()


def is_whole(microbatch: Microbatch) -> bool:
    """Tells whether a pass is the only one, as in a healthy step. It is the same on all ranks."""
    return microbatch.is_first and microbatch.is_last


class TrainerStep(Step):
    """A batch whose passes call one of the trainer's own methods."""

    def __init__(self, batch: object, spec: StepSpec, trainer: Trainer, participation: Participation) -> None:
        super().__init__(batch, spec)
        self.trainer = trainer
        self.participation = participation
        self._is_prepared = prepares_own_inputs(trainer)
        self._metrics: RunningMetrics | None = None
        if RunningMetrics.are_kept_by(trainer):
            self._metrics = RunningMetrics(trainer)

    def scaled_count(self, items: ItemCount, microbatch: Microbatch) -> ItemCount:
        """Returns `num_items_in_batch` for a microbatch whose loss will be multiplied by its weight.

        A sum over that count then acts like a mean, so one weight is right for a sum, a mean or a mix.
        """
        factor = microbatch.weight
        if self.trainer.args.average_tokens_across_devices:
            factor *= self.participation.weight
        if items is None or factor == 1:
            return items
        return items * factor

    @contextmanager
    def holding_back(self, microbatch: Microbatch) -> Iterator[Reports]:
        """Surrounds a pass, and yields the dict in which its reports collect."""
        trainer = self.trainer
        reports: Reports = {}
        with ExitStack() as patches:
            if self._is_prepared:
                # The override has had the whole batch. What is left is to move tensors to the device.
                patches.enter_context(replaced(trainer, "_prepare_inputs", trainer._prepare_input))
            for name in _REPORTING_METHODS:
                if hasattr(trainer, name):
                    patches.enter_context(replaced(trainer, name, partial(_record, reports, name)))
            if trainer.args.world_size > 1 and (self.participation.is_ragged or not is_whole(microbatch)):
                counts = microbatch.counts and not self.participation.is_padding
                patches.enter_context(ragged_collectives(trainer.accelerator, counts))
            if self._metrics is not None:
                held_back = self._metrics.held_back(
                    microbatch.is_first, is_whole(microbatch), microbatch.share
                )
                patches.enter_context(held_back)
            yield reports

    def report(self, reports: Reports | None) -> None:
        """Gives the trainer what was held back. Call it once, when the batch has succeeded."""
        if self._metrics is not None:
            self._metrics.add()
        if not reports:
            return
        for (name, _), call in reports.items():
            getattr(self.trainer, name)(*call["args"].values(), **call["kwargs"])


def _record(reports: Reports, name: str, /, *args: object, **kwargs: object) -> None:
    call = _Call(args=dict(enumerate(args)), kwargs=kwargs)
    # A value that is kept with its graph would keep the pass's activations.
    reports[name, len(reports)] = mapped(call, Tensor.detach)
