"""Composer's evaluation. Its loop is left with no microbatches: they have all run when it asks for them."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from composer import Event
from composer.core import get_precision_context
from composer.utils import dist

from keepstep._patching import replaced, wrapped
from keepstep._session import NO_BATCH, Session
from keepstep_composer._batches import Batches, ComposerStep


class _EvaluationStep(ComposerStep):
    batch_size_option = "device_eval_microbatch_size"

    def promise(self) -> str:
        """Composer updates its metrics for each microbatch, of whatever size."""
        return "samples"

    def forward(self, batch: Any) -> tuple[None, None]:
        state, engine, model = self.state, self.trainer.engine, self.trainer._original_model
        self.load(batch)
        engine.run_event(Event.EVAL_BEFORE_FORWARD)
        with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
            state.outputs = model.eval_forward(state.batch)
        engine.run_event(Event.EVAL_AFTER_FORWARD)
        with get_precision_context(state.precision, state.precision_config):
            for metric in self.metrics:
                state.metric_outputs = model.update_metric(state.batch, state.outputs, metric) or {}
        return None, None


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
        batches.repeated_samples = int(not batches.is_idle and self._repeats.ends(samples))
        if batches.repeated_samples and samples > 1:
            batch = split(batch, samples - 1)[0]
        step = _EvaluationStep(NO_BATCH if batches.is_idle else batch, self._trainer, spec, split)
        step.metrics, step.counts = list(metrics.values()), samples > batches.repeated_samples
        step.label, step.microbatch_size = f"eval/{evaluator.label}", size
        step.is_size_automatic = self._is_auto
        self._session.evaluate(step)
        evaluator.device_eval_microbatch_size = step.microbatch_size
        if self._is_auto:
            key = f"trainer/{evaluator.label}/device_eval_microbatch_size"
            self._trainer.logger.log_metrics({key: step.microbatch_size})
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
