"""Composer's training batch. Its own retries and thrashing check would repeat the optimizer's step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from composer import Event
from composer.distributed import ddp_sync_context

from keepstep._guards.auto_microbatch import optimizer_step
from keepstep._guards.lockstep.losses import placeholder
from keepstep._guards.lockstep.passes import Passes
from keepstep._patching import overridden, replaced, wrapped
from keepstep._step.fields import mapped, tensors
from keepstep._step.tasks import IDLE, Pass
from keepstep._suite import Stage
from keepstep_composer._loops.batches import Batches


class _Whole(NamedTuple):
    """A batch that Composer takes for its list of microbatches."""

    split: Callable[..., Sequence[Any]]
    batch: Any
    size: int


class Training:
    def __init__(self, trainer: Any, stage: Stage, batches: Batches) -> None:
        self._trainer, self._state, self._stage, self._batches = trainer, trainer.state, stage, batches
        self._rules = stage.stepper.rules
        self._is_auto = self._scales = self._returned_none = False
        self._weight = 1
        stage.cleanup.enter_context(wrapped(trainer, "_train_batch", self._train_batch))
        stage.cleanup.enter_context(overridden(trainer, "_train_microbatches", self._train_microbatches))
        # A forced sync follows AFTER_BACKWARD, and sits in a `finally` clause that a failing rank runs too.
        self._is_forced = getattr(trainer._ddp_sync_strategy, "value", None) == "forced_sync"
        if isinstance(self._rules, Passes) and not self._is_forced:
            stage.cleanup.enter_context(wrapped(trainer.engine, "run_event", self._run_event))

    def _run_event(self, run_event: Callable[[Event], Any], event: Event) -> Any:
        if event is Event.AFTER_BACKWARD:
            self._rules.backward_ended()  # before any callback or algorithm looks at the gradients
        return run_event(event)

    def _train_batch(self, train_batch: Callable[[bool], Any], use_grad_scaling: bool) -> Any:
        self._is_auto, self._scales = bool(self._state.auto_microbatching), use_grad_scaling
        whole = wrapped(self._trainer._train_data_spec, "split_batch", _Whole)
        with whole, replaced(self._state, "auto_microbatching", False), optimizer_step():
            return train_batch(use_grad_scaling)

    def _measure(self, batch: Any) -> Any:
        spec = self._trainer._train_data_spec
        if self._trainer.accumulate_train_batch_on_tokens:
            return spec.get_num_tokens_in_batch(batch, token_type="loss_generating")
        return spec.get_num_samples_in_batch(batch)

    def _train_microbatches(self, whole: _Whole, losses: dict[str, Any], ddp_sync: bool = True) -> Any:
        trainer, state, stage = self._trainer, self._state, self._stage
        trainer.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        for optimizer in state.optimizers:
            optimizer.zero_grad()
        batch, size = (
            state.batch,
            self._batches.size("train", state.device_train_microbatch_size, self._is_auto),
        )
        task = self._batches.task(whole.batch, self._run, trainer._train_data_spec, whole.split, size)
        if trainer.accumulate_train_batch_on_tokens:
            task.splitter.weight = task.splitter.weight or self._measure
        task.metrics = list((state.train_metrics or {}).values())
        task.ends_with_backward = False  # AFTER_BACKWARD and the metrics follow
        task.rank_weight = self._weight = 0 if task.batch is IDLE else int(self._measure(whole.batch))
        with nullcontext() if ddp_sync else stage.engine.accumulating():  # SAM's first pass does not sync
            outcomes = stage.stepper.train(task, opens=True, closes=True)
        state.batch, state.device_train_microbatch_size = batch, size.value
        self._add_up(losses, [outcome.value for outcome in outcomes])
        for optimizer in state.optimizers if self._scales else ():
            if not self._rules.has_gradient:  # the scaler's only way to skip a step is an overflow
                first = optimizer.param_groups[0]["params"][0]
                first.grad = torch.full_like(first, torch.inf)
            state.scaler.unscale_(optimizer)
        trainer.engine.run_event(Event.AFTER_TRAIN_BATCH)
        return losses["loss/train/total"]

    def _add_up(self, losses: dict[str, Any], parts: Sequence[dict[str, Any]]) -> None:
        names = [name for part in parts for name in part]
        if self._rules.is_uneven:  # Composer all-reduces each key in turn
            names = [name for listed in self._stage.coordinator.gather(names) for name in listed]
        for name in dict.fromkeys(names):
            total = losses.setdefault(f"loss/train/{name}", torch.zeros_like(losses["loss/train/total"]))
            for part in parts:
                total += part.get(name, 0)

    def _run(self, step: Pass) -> dict[str, Any]:
        trainer, state = self._trainer, self._state
        if step.batch is IDLE:
            self._rules.loss_factor(None, 0)
            nothing = placeholder(self._stage.coordinator.device)
            (state.scaler.scale(nothing) if self._scales else nothing).backward()
            return {}
        state.batch = trainer._train_data_spec.microbatch_transforms(state.device.batch_to_device(step.batch))
        # Composer multiplies the loss by the microbatch's size over this divisor.
        factor = step.share * step.rank_share
        divisor = (self._measure(state.batch) or 1) / factor if factor else float("inf")
        stands_in = isinstance(self._rules, Passes)  # and then completes any sync itself
        with wrapped(trainer._original_model, "loss", self._loss) if stands_in else nullcontext():
            losses: dict[str, Any] = trainer._train_microbatch(
                self._scales, divisor, step.is_last and not self._is_forced
            )
        if step.is_last and self._is_forced and not stands_in:
            with ddp_sync_context(state, True, trainer._ddp_sync_strategy):
                pass
        return losses

    def _loss(self, loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        value = loss(*args, **kwargs)
        self._returned_none = value is None
        return placeholder(self._stage.coordinator.device) if value is None else value

    def before_backward(self) -> None:
        if not isinstance(self._rules, Passes):
            return
        loss = self._state.loss
        terms = (
            [loss["total"]] if isinstance(loss, dict) and "total" in loss else [t for _, t in tensors(loss)]
        )
        total = terms[0] if len(terms) == 1 else sum((term.mean() for term in terms[1:]), terms[0].mean())
        factor = self._rules.loss_factor(None if self._returned_none else total, self._weight)
        if factor != 1:
            self._state.loss = (
                mapped(loss, partial(torch.mul, other=factor)) if factor else placeholder(total.device)
            )
