"""Runs the batches of Composer's evaluations as Steps.

`Trainer._eval_loop` has no method for one batch, but it asks the DataSpec to split each. The whole batch is
run there, through the session, and the loop gets an empty list of microbatches back.
"""

from collections.abc import Callable, Sized
from contextlib import ExitStack
from typing import Literal

from composer import Evaluator, Event, Trainer
from composer.utils import dist
from torch import nn
from torch.utils.data import DistributedSampler

from keepstep._patching import replaced, wrapped
from keepstep._session import NO_BATCH, Backward, Microbatch, Result, Session, StepSpec
from keepstep_composer._batches import Batches
from keepstep_composer._steps import ComposerStep, Split, split_spec


def guard_evaluations(trainer: Trainer, session: Session, batches: Batches, patches: ExitStack) -> None:
    """Takes over the batches of each Evaluator that runs before `patches` is closed."""

    def eval_loop(
        loop: Callable[..., None],
        evaluator: Evaluator,
        metrics: dict[str, nn.Module],
        *args: object,
        **kwargs: object,
    ) -> None:
        evaluation = _Evaluation(trainer, session, batches, evaluator, metrics)
        with (
            wrapped(evaluator.dataloader, "split_batch", evaluation.run_batch),
            # Composer would otherwise retry and vote by itself, and then put its FSDP hooks back.
            replaced(evaluator, "auto_microbatching", False),
            replaced(trainer.state, "auto_microbatching", False),
        ):
            loop(evaluator, metrics, *args, **kwargs)

    patches.enter_context(wrapped(trainer, "_eval_loop", eval_loop))


class _Evaluation:
    """One run of an Evaluator through its loader."""

    def __init__(
        self,
        trainer: Trainer,
        session: Session,
        batches: Batches,
        evaluator: Evaluator,
        metrics: dict[str, nn.Module],
    ) -> None:
        self._trainer = trainer
        self._session = session
        self._batches = batches
        self._evaluator = evaluator
        self._metrics = metrics
        self._is_size_automatic: bool = evaluator.auto_microbatching
        # It counts down to this rank's last sample, if that is a repeated one.
        self._samples_left: float | None = _length_if_ends_in_repeat(evaluator.dataloader.dataloader)

    def run_batch(self, split: Split, batch: object, size: int) -> list[object]:
        """Stands in for `split_batch`, and leaves Composer no microbatch to run. Collective."""
        data_spec = self._evaluator.dataloader
        samples = data_spec.get_num_samples_in_batch(batch)
        repeated = 0
        if self._batches.is_padding:
            batch = NO_BATCH
        elif self._ends_in_repeat(samples):
            repeated = 1
        self._batches.repeated_samples = repeated
        # A batch of nothing but the repeated sample still runs, for the peers' sake, and does not count.
        if repeated and samples > 1:
            batch = split(batch, samples - 1)[0]

        splitting = split_spec(data_spec, split, size, self._is_size_automatic)
        spec = StepSpec(
            label=f"eval/{self._evaluator.label}",
            counts=samples > repeated,
            metrics=list(self._metrics.values()),
            splitting=splitting._replace(batch_size_option="device_eval_microbatch_size"),
        )
        result = self._session.evaluate(_EvaluationStep(batch, spec, self._trainer, data_spec))
        if result.microbatch_size:
            size = result.microbatch_size
        self._keep_size(size)
        return []

    def _ends_in_repeat(self, samples: float) -> bool:
        """Counts a batch's samples, and tells whether the last of them is the repeated one."""
        if self._samples_left is None:
            return False
        self._samples_left -= samples
        return self._samples_left == 0

    def _keep_size(self, size: int) -> None:
        """Stores and logs the microbatch size, as Composer does after a search of its own."""
        evaluator = self._evaluator
        evaluator.device_eval_microbatch_size = size
        if self._is_size_automatic:
            self._trainer.logger.log_metrics({f"trainer/{evaluator.label}/device_eval_microbatch_size": size})


class _EvaluationStep(ComposerStep):
    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        """Does what `Trainer._eval_loop` does with one microbatch."""
        if microbatch.batch is NO_BATCH:
            return Result()
        state = self._state
        model = self._trainer._original_model
        self._load(microbatch.batch)
        self._trainer.engine.run_event(Event.EVAL_BEFORE_FORWARD)
        with self._precision(allows_fp8=False):
            state.outputs = model.eval_forward(state.batch)
        self._trainer.engine.run_event(Event.EVAL_AFTER_FORWARD)
        with self._precision():
            for metric in self.spec.metrics:
                outputs = model.update_metric(state.batch, state.outputs, metric)
                state.metric_outputs = {}
                if outputs:
                    state.metric_outputs = outputs
        return Result()

    def stock_weight(self) -> Literal["samples"]:
        """Composer updates its metrics for each microbatch, of whatever size."""
        return "samples"


def _length_if_ends_in_repeat(loader: object) -> int | None:
    """Returns the number of this rank's samples if the last of them is a repeated one, and otherwise None.

    DistributedSampler evens out the ranks by giving the last of them one sample that another has too.
    Composer keeps that out of its metrics, in the part of its loop that is left with nothing to run.
    """
    sampler = _distributed_sampler(loader)
    if sampler is None or getattr(loader, "drop_last", False) or not isinstance(sampler.dataset, Sized):
        return None
    repeats = sampler.total_size - len(sampler.dataset)
    if dist.get_global_rank() < dist.get_world_size() - repeats:
        return None
    return sampler.num_samples


def _distributed_sampler(loader: object) -> "DistributedSampler[object] | None":
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        sampler = getattr(owner, "sampler", None)
        if isinstance(sampler, DistributedSampler):
            return sampler
    return None
