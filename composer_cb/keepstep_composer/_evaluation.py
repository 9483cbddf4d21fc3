"""Composer's evaluation. Its loop is left with no microbatches: they have all run when it asks for them."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from composer import Event
from composer.core import get_precision_context
from composer.utils import dist

from keepstep._patching import replaced, wrapped
from keepstep._session import NO_BATCH, Backward, Microbatch, Result, Session, StepSpec
from keepstep_composer._batches import Batches
from keepstep_composer._steps import ComposerStep, split_spec


class _EvaluationStep(ComposerStep):
    def stock_weight(self) -> Literal["samples"]:
        """Composer updates its metrics for each microbatch, of whatever size."""
        return "samples"

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        if microbatch.batch is NO_BATCH:
            return Result()
        state, engine, model = self.state, self.trainer.engine, self.trainer._original_model
        self.load(microbatch.batch)
        engine.run_event(Event.EVAL_BEFORE_FORWARD)
        with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
            state.outputs = model.eval_forward(state.batch)
        engine.run_event(Event.EVAL_AFTER_FORWARD)
        with get_precision_context(state.precision, state.precision_config):
            for metric in self.spec.metrics:
                state.metric_outputs = model.update_metric(state.batch, state.outputs, metric) or {}
        return Result()


class Evaluation:
    def __init__(self, trainer: Any, session: Session, batches: Batches, patches: ExitStack) -> None:
        self._trainer, self._session, self._batches = trainer, session, batches
        patches.enter_context(wrapped(trainer, "_eval_loop", self._loop))

    def _loop(self, loop: Any, evaluator: Any, metrics: Any, *args: Any, **kwargs: Any) -> None:
        self._is_auto, self._repeats = evaluator.auto_microbatching, _Repeats(evaluator.dataloader.dataloader)
        with (
            wrapped(evaluator.dataloader, "split_batch", partial(self._evaluate, evaluator, metrics)),
            replaced(evaluator, "auto_microbatching", False),
            replaced(self._trainer.state, "auto_microbatching", False),
        ):
            loop(evaluator, metrics, *args, **kwargs)

    def _evaluate(self, evaluator: Any, metrics: Any, split: Any, batch: Any, size: int) -> list[Any]:
        spec, batches = evaluator.dataloader, self._batches
        samples = spec.get_num_samples_in_batch(batch)
        batches.repeated_samples = int(not batches.is_padding and self._repeats.ends(samples))
        if batches.repeated_samples and samples > 1:
            batch = split(batch, samples - 1)[0]
        splitting = split_spec(spec, split, size, self._is_auto)
        step_spec = StepSpec(
            label=f"eval/{evaluator.label}",
            counts=samples > batches.repeated_samples,
            metrics=list(metrics.values()),
            splitting=splitting._replace(batch_size_option="device_eval_microbatch_size"),
        )
        step = _EvaluationStep(NO_BATCH if batches.is_padding else batch, step_spec, self._trainer, spec)
        size_in_use = self._session.evaluate(step).microbatch_size or size
        evaluator.device_eval_microbatch_size = size_in_use
        if self._is_auto:
            key = f"trainer/{evaluator.label}/device_eval_microbatch_size"
            self._trainer.logger.log_metrics({key: size_in_use})
        return []


class _Repeats:
    """DistributedSampler repeats samples to even out the ranks. Like Composer, evaluation leaves them out."""

    def __init__(self, loader: Any) -> None:
        samplers = [getattr(x, "sampler", None) for x in (loader, getattr(loader, "batch_sampler", None))]
        sampler: Any = next((s for s in samplers if isinstance(s, torch.utils.data.DistributedSampler)), None)
        is_known = sampler is not None and not loader.drop_last and hasattr(sampler.dataset, "__len__")
        extra = sampler.total_size - len(sampler.dataset) if is_known else 0
        is_padded = dist.get_global_rank() >= dist.get_world_size() - extra
        self._remaining = sampler.num_samples if is_padded else None

    def ends(self, samples: int) -> bool:
        """Whether the next batch ends in a repeated sample."""
        if self._remaining is not None:
            self._remaining -= samples
        return self._remaining == 0
