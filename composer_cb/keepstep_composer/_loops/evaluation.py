"""Composer's evaluation. Its loop is left with no microbatches: they have all run when it asks for them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from composer import Event
from composer.core import get_precision_context
from composer.utils import dist

from keepstep._patching import replaced, wrapped
from keepstep._step.tasks import IDLE, Pass
from keepstep._suite import Stage
from keepstep_composer._loops.batches import Batches


class Evaluation:
    def __init__(self, trainer: Any, stage: Stage, batches: Batches) -> None:
        self._trainer, self._stage, self._batches = trainer, stage, batches
        stage.cleanup.enter_context(wrapped(trainer, "_eval_loop", self._loop))

    def _loop(
        self, loop: Callable[..., None], evaluator: Any, metrics: Any, *args: Any, **kwargs: Any
    ) -> None:
        spec = evaluator.dataloader
        evaluate = partial(
            self._evaluate, evaluator, evaluator.auto_microbatching, metrics, _Padding(spec.dataloader)
        )
        with ExitStack() as stack:
            stack.enter_context(wrapped(spec, "split_batch", evaluate))
            stack.enter_context(replaced(evaluator, "auto_microbatching", False))
            stack.enter_context(replaced(self._trainer.state, "auto_microbatching", False))
            loop(evaluator, metrics, *args, **kwargs)

    def _evaluate(
        self,
        evaluator: Any,
        is_auto: bool,
        metrics: Any,
        padding: "_Padding",
        split: Callable[..., Sequence[Any]],
        batch: Any,
        size: int,
    ) -> list[Any]:
        spec, batches = evaluator.dataloader, self._batches
        samples = spec.get_num_samples_in_batch(batch)
        batches.repeated_samples = int(not batches.is_idle and padding.ends(samples))
        if batches.repeated_samples and samples > 1:
            batch = split(batch, samples - 1)[0]
        run = partial(self._run, spec, metrics)
        task = batches.task(batch, run, spec, split, batches.size(f"eval/{evaluator.label}", size, is_auto))
        task.metrics, task.counts = list(metrics.values()), samples > batches.repeated_samples
        self._stage.stepper.evaluate(task)
        evaluator.device_eval_microbatch_size = task.size.value
        if is_auto:
            key = f"trainer/{evaluator.label}/device_eval_microbatch_size"
            self._trainer.logger.log_metrics({key: task.size.value})
        return []

    def _run(self, spec: Any, metrics: Any, step: Pass) -> None:
        if step.batch is IDLE:
            return self._stage.stepper.rules.sit_out()
        state, engine, model = self._trainer.state, self._trainer.engine, self._trainer._original_model
        state.batch = spec.microbatch_transforms(state.device.batch_to_device(step.batch))
        engine.run_event(Event.EVAL_BEFORE_FORWARD)
        with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
            state.outputs = model.eval_forward(state.batch)
        engine.run_event(Event.EVAL_AFTER_FORWARD)
        with get_precision_context(state.precision, state.precision_config):
            for metric in metrics.values():
                state.metric_outputs = model.update_metric(state.batch, state.outputs, metric) or {}


class _Padding:
    """DistributedSampler repeats samples to even out the ranks. Like Composer, evaluation leaves them out."""

    def __init__(self, loader: Any) -> None:
        samplers = [
            getattr(loader, "sampler", None),
            getattr(getattr(loader, "batch_sampler", None), "sampler", None),
        ]
        sampler: Any = next((s for s in samplers if isinstance(s, torch.utils.data.DistributedSampler)), None)
        is_known = sampler is not None and not loader.drop_last and hasattr(sampler.dataset, "__len__")
        extra = sampler.total_size - len(sampler.dataset) if is_known else 0
        self._remaining = (
            sampler.num_samples if dist.get_global_rank() >= dist.get_world_size() - extra else None
        )

    def ends(self, samples: int) -> bool:
        """Whether the next batch ends in a repeated sample."""
        if self._remaining is not None:
            self._remaining -= samples
        return self._remaining == 0
