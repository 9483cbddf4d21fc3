"""Puts Composer's batches on the core's stepper. The only user of its Trainer's private names."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from composer import Event, State, Trainer
from composer.core import get_precision_context
from composer.distributed import ddp_sync_context
from composer.utils import dist

from keepstep._auto_microbatch import optimizer_step
from keepstep._errors import UnsupportedError
from keepstep._patching import replaced
from keepstep._suite import Guard, Stage, Suite
from keepstep.engines.base import require
from keepstep.stepping.merging import Outcome
from keepstep.stepping.sizing import Size, Splitter
from keepstep.stepping.stepper import Pass, Task
from keepstep_composer import _upstream
from keepstep_composer._auto_microbatch import ComposerMicrobatch
from keepstep_composer._sync_hooks import SyncHooks

_NEEDED = ("_train_loop", "_train_batch", "_train_microbatches", "_train_microbatch", "_eval_loop")


def _trainer_of(state: State) -> Any:
    """Callbacks are not given the Trainer, but INIT is fired from its constructor."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), Trainer)
    ):
        frame = frame.f_back
    trainer = frame.f_locals["self"] if frame else None
    return trainer if trainer and trainer.state is state else None


class Loops:
    def __init__(self, state: State, suite: Suite, cleanup: ExitStack) -> None:
        self._state, self._suite = state, suite
        self._stage: Stage | None = None
        trainer = _trainer_of(state)
        suite.check(partial(self._check, trainer))
        if suite.needs_team():
            # Weakly, and so without `replaced`: a Trainer closes its callbacks when it is collected.
            self._trainer, reference = weakref.proxy(trainer), weakref.ref(trainer)
            for name in ("_train_loop", "eval"):
                run = partial(self._run_stage, getattr(type(trainer), name), reference, name != "eval")
                setattr(trainer, name, run)
                cleanup.callback(_forget, reference, name)

    def _check(self, trainer: Any, guard: Guard) -> None:
        if guard.needs_team:
            require(trainer, _NEEDED, "this Composer")

    def _check_stage(self, guard: Guard) -> None:
        if guard.needs_team and isinstance(self._state.device_train_microbatch_size, float):
            raise UnsupportedError("a fractional microbatch size splits samples across ranks.")

    def _run_stage(
        self, loop: Callable[..., Any], trainer: Any, training: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if self._stage:
            return loop(trainer(), *args, **kwargs)
        self._suite.check(self._check_stage)
        device = self._state.device.tensor_to_device(torch.empty(0)).device
        try:
            with self._suite.stage(device, dist.get_world_size(), training) as self._stage:
                if self._stage:
                    self._take_over(self._stage)
                return loop(trainer(), *args, **kwargs)
        finally:
            self._stage = None

    def _take_over(self, stage: Stage) -> None:
        if not self._suite.find(ComposerMicrobatch):
            return
        trainer, patch = self._trainer, stage.cleanup.enter_context
        if hooks := self._suite.find(SyncHooks):
            patch(replaced(hooks, "is_superseded", True))
        if getattr(self._state, "automicrobatch_fsdp_hook_handles", None):
            _upstream.remove_sync_hooks(self._state)
        patch(replaced(trainer, "_train_batch", partial(self._train_batch, trainer._train_batch)))
        patch(replaced(trainer, "_train_microbatches", self._train_microbatches))
        patch(replaced(trainer, "_eval_loop", partial(self._eval_loop, trainer._eval_loop)))

    def _train_batch(self, train_batch: Callable[[bool], Any], use_grad_scaling: bool) -> Any:
        """Composer's own retries and thrashing check would repeat the optimizer's step, so they are off."""
        spec = self._trainer._train_data_spec
        whole = replaced(spec, "split_batch", partial(_Whole, spec.split_batch))
        with whole, replaced(self._state, "auto_microbatching", False), optimizer_step():
            return train_batch(use_grad_scaling)

    def _splitter(self, spec: Any, split: Callable[..., Sequence[Any]], by_tokens: bool = False) -> Splitter:
        guard = self._suite.find(ComposerMicrobatch)
        own = guard.splitter if guard else Splitter()
        tokens = partial(spec.get_num_tokens_in_batch, token_type="loss_generating") if by_tokens else None
        return Splitter(
            own.split or split, own.weight or tokens, None if own.split else spec.get_num_samples_in_batch
        )

    def _size(self, loop: str, value: int) -> Size:
        guard = self._suite.find(ComposerMicrobatch)
        size = (
            guard.sizes.setdefault(loop, Size(grow_after=guard.grow_after))
            if guard
            else Size(can_shrink=False)
        )
        size.value, size.limit = value, max(value, size.limit or 0)
        return size

    def _train_microbatches(self, whole: "_Whole", losses: dict[str, Any], ddp_sync: bool = True) -> Any:
        trainer, state, stage = self._trainer, self._state, self._stage
        assert stage and state.scaler and state.device_train_microbatch_size
        spec, by_tokens = trainer._train_data_spec, trainer.accumulate_train_batch_on_tokens
        scales = trainer._use_grad_scaling(state.precision, state.scaler)
        measure = (
            partial(spec.get_num_tokens_in_batch, token_type="loss_generating")
            if by_tokens
            else spec.get_num_samples_in_batch
        )
        is_forced = str(getattr(trainer._ddp_sync_strategy, "value", "")) == "forced_sync"
        trainer.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        for optimizer in state.optimizers:
            optimizer.zero_grad()
        batch = state.batch

        def run(step: Pass) -> Any:
            state.batch = spec.microbatch_transforms(state.device.batch_to_device(step.batch))
            # Composer multiplies the loss by the microbatch's size over this divisor.
            factor = step.share * step.rank_share
            divisor = (measure(state.batch) or 1) / factor if factor else float("inf")
            # A forced sync sits in a `finally` clause, where a failing rank would run it too.
            found = trainer._train_microbatch(scales, divisor, step.is_last and not is_forced)
            if step.is_last and is_forced:
                with ddp_sync_context(state, True, trainer._ddp_sync_strategy):
                    pass
            return found

        def finish(outcomes: list[Outcome], _: object) -> dict[str, Any]:
            totals = {key: torch.zeros_like(value) for key, value in losses.items()}
            for outcome in outcomes:
                for key, value in outcome.value.items():
                    totals[f"loss/train/{key}"] = totals.get(f"loss/train/{key}", 0) + value.float().reshape(
                        1
                    )
            return totals

        size = self._size("train", int(state.device_train_microbatch_size))
        task = Task(whole.batch, run, finish, size, self._splitter(spec, whole.split, by_tokens))
        task.metrics, task.rank_weight = list((state.train_metrics or {}).values()), int(measure(whole.batch))
        task.release = partial(_release, state)
        with ExitStack() as stack:
            if not ddp_sync:  # SAM's first pass
                stack.enter_context(stage.engine.accumulating())
            losses.update(
                {
                    k: losses.get(k, 0) + v
                    for k, v in stage.stepper.train(task, opens=True, closes=True).items()
                }
            )
        state.batch, state.device_train_microbatch_size = batch, size.value
        for optimizer in state.optimizers if scales else ():
            state.scaler.unscale_(optimizer)
        trainer.engine.run_event(Event.AFTER_TRAIN_BATCH)
        return losses["loss/train/total"]

    def _eval_loop(
        self, eval_loop: Callable[..., None], evaluator: Any, metrics: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Composer's loop is left with no microbatches: they have all been run when it asks for them."""
        spec, trainer, was_auto = evaluator.dataloader, self._trainer, evaluator.auto_microbatching
        split, accumulate, padding = (
            spec.split_batch,
            trainer._accumulate_time_across_ranks,
            _Padding(spec.dataloader),
        )

        def evaluate(batch: Any, size: int) -> list[Any]:
            samples = spec.get_num_samples_in_batch(batch)
            counts = not (padding.ends(samples) and samples == 1)
            batch = split(batch, samples - 1)[0] if padding.dropped and counts else batch
            limit = self._size(f"eval/{evaluator.label}", size)
            task = Task(
                batch,
                partial(self._eval_pass, spec, metrics),
                lambda *_: None,
                limit,
                self._splitter(spec, split),
            )
            task.metrics, task.counts, task.release = (
                list(metrics.values()),
                counts,
                partial(_release, self._state),
            )
            assert self._stage
            self._stage.stepper.evaluate(task)
            evaluator.device_eval_microbatch_size = limit.value
            if was_auto:
                trainer.logger.log_metrics(
                    {f"trainer/{evaluator.label}/device_eval_microbatch_size": limit.value}
                )
            return []

        def accumulate_real(num_samples: int, **others: Any) -> Any:
            return accumulate(num_samples=num_samples - padding.dropped, **others)

        with ExitStack() as stack:
            stack.enter_context(replaced(spec, "split_batch", evaluate))
            stack.enter_context(replaced(trainer, "_accumulate_time_across_ranks", accumulate_real))
            stack.enter_context(replaced(evaluator, "auto_microbatching", False))
            stack.enter_context(replaced(self._state, "auto_microbatching", False))
            eval_loop(evaluator, metrics, *args, **kwargs)

    def _eval_pass(self, spec: Any, metrics: Any, step: Pass) -> None:
        state, engine, model = self._state, self._trainer.engine, self._trainer._original_model
        state.batch = spec.microbatch_transforms(state.device.batch_to_device(step.batch))
        engine.run_event(Event.EVAL_BEFORE_FORWARD)
        with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
            state.outputs = model.eval_forward(state.batch)
        engine.run_event(Event.EVAL_AFTER_FORWARD)
        with get_precision_context(state.precision, state.precision_config):
            for metric in metrics.values():
                state.metric_outputs = model.update_metric(state.batch, state.outputs, metric) or {}


def _forget(trainer: Callable[[], Any], name: str) -> None:
    getattr(trainer(), "__dict__", {}).pop(name, None)


def _release(state: Any) -> None:
    """The state would keep an abandoned pass's activations alive."""
    state.outputs = state.loss = None


class _Whole:
    """A batch that Composer takes for its list of microbatches."""

    def __init__(self, split: Callable[..., Sequence[Any]], batch: Any, _: int) -> None:
        self.split, self.batch = split, batch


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
        self.dropped = 0

    def ends(self, samples: int) -> bool:
        if self._remaining is not None:
            self._remaining -= samples
            self.dropped = int(self._remaining <= 0)
        return bool(self.dropped)
