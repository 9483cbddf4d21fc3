"""Composer's training batch. Its own retries and thrashing check would repeat the optimizer's step."""

from contextlib import ExitStack, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from composer import Event
from composer.core import get_precision_context
from composer.distributed import ddp_sync_context

from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import (
    NO_BATCH,
    Backward,
    Logged,
    Microbatch,
    Result,
    Session,
    StepSpec,
    Update,
    tensors,
)
from keepstep_composer._batches import Batches
from keepstep_composer._steps import ComposerStep, split_spec


class Training:
    def __init__(
        self, trainer: Any, session: Session, device: torch.device, batches: Batches, patches: ExitStack
    ) -> None:
        self.trainer, self._state, self._session, self._batches = trainer, trainer.state, session, batches
        self.has_lockstep, self._is_auto = session.needs.uneven_ranks, False
        self._device = device
        # They are set during a batch, and during a training pass.
        self._update: Update | None = None
        self.backward: Backward | None = None
        self.scales = self.returned_none = False
        # A forced sync follows AFTER_BACKWARD, and sits in a `finally` clause that a failing rank runs too.
        self.is_forced = getattr(trainer._ddp_sync_strategy, "value", None) == "forced_sync"
        patches.enter_context(wrapped(trainer, "_train_batch", self._train_batch))
        patches.enter_context(overridden(trainer, "_train_microbatches", self._train_microbatches))
        if not (self.has_lockstep and self.is_forced):
            patches.enter_context(wrapped(trainer.engine, "run_event", self._run_event))

    def _run_event(self, run_event: Any, event: Event) -> Any:
        if event is Event.AFTER_BACKWARD and self.backward:
            self.backward.end()  # before any callback or algorithm looks at the gradients
        return run_event(event)

    def _train_batch(self, train_batch: Any, use_grad_scaling: bool) -> Any:
        self._is_auto, self.scales = bool(self._state.auto_microbatching), use_grad_scaling
        # What Composer takes for its list of microbatches is then the function that cuts, and the batch.
        uncut = wrapped(self.trainer._train_data_spec, "split_batch", lambda split, batch, _: (split, batch))
        with (
            uncut,
            replaced(self._state, "auto_microbatching", False),
            self._session.update() as self._update,
        ):
            return train_batch(use_grad_scaling)

    def _train_microbatches(self, uncut: Any, losses: dict[str, Any], ddp_sync: bool = True) -> Any:
        trainer, state, (split, batch) = self.trainer, self._state, uncut
        trainer.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        for optimizer in state.optimizers:
            optimizer.zero_grad()
        shown = state.batch
        if self._batches.is_padding:
            batch = NO_BATCH
        # The first of SAM's two passes asks for no sync.
        step = _TrainingStep(batch, self, split, self._is_auto, skips_sync=not ddp_sync)
        # SAM hands its second pass an empty dict.
        losses.setdefault("loss/train/total", torch.zeros(1, device=self._device))
        result = self._session.train(step)
        for entry in result.logged:
            name = f"loss/train/{entry.key[1]}"
            losses.setdefault(name, torch.zeros_like(losses["loss/train/total"])).add_(entry.value)
        state.batch = shown
        state.device_train_microbatch_size = result.microbatch_size
        assert self._update is not None
        if not self._update.is_allowed():
            self._keep_from_stepping()
        for optimizer in state.optimizers if self.scales else ():
            state.scaler.unscale_(optimizer)
        trainer.engine.run_event(Event.AFTER_TRAIN_BATCH)
        return losses["loss/train/total"]

    def _keep_from_stepping(self) -> None:
        """Composer always calls the optimizer, which leaves a weight with no gradient alone."""
        for optimizer in self._state.optimizers:
            optimizer.zero_grad()
            if self.scales:
                # A loss scaler needs some gradient, and its only way to skip a step is an overflow.
                first = optimizer.param_groups[0]["params"][0]
                first.grad = torch.full_like(first, torch.inf)

    def loss_or_zero(self, loss: Any, *args: Any, **kwargs: Any) -> Any:
        self.returned_none = (value := loss(*args, **kwargs)) is None
        return torch.zeros((), device=self._device) if value is None else value

    def total_loss(self) -> Any:
        """What Composer makes of `state.loss` for backward. None if the model has returned that."""
        loss = self._state.loss
        terms = [t for _, t in tensors(loss.get("total", loss) if isinstance(loss, dict) else loss)]
        total = (
            terms[0].mean() if len(terms) == 1 else sum((term.mean() for term in terms[1:]), terms[0].mean())
        )
        return None if self.returned_none else total

    def before_backward(self) -> None:
        if self.backward:
            self._state.loss = self.backward.begin(self.total_loss(), self._state.loss, is_weighted=True)


def _weight_of(trainer: Any, data_spec: Any, batch: Any) -> Any:
    """Returns how much Composer counts a microbatch's loss."""
    if trainer.accumulate_train_batch_on_tokens:
        return data_spec.get_num_tokens_in_batch(batch, token_type="loss_generating")
    return data_spec.get_num_samples_in_batch(batch)


class _TrainingStep(ComposerStep):
    def __init__(self, batch: Any, training: Training, split: Any, is_auto: bool, skips_sync: bool) -> None:
        trainer = training.trainer
        data_spec = trainer._train_data_spec
        self._training = training
        self._measure = partial(_weight_of, trainer, data_spec)
        splitting = split_spec(data_spec, split, trainer.state.device_train_microbatch_size, is_auto)
        if trainer.accumulate_train_batch_on_tokens:
            splitting = splitting._replace(weight=self._measure)
        rank_weight = 0
        if batch is not NO_BATCH:
            rank_weight = int(self._measure(batch))
        metrics = list((trainer.state.train_metrics or {}).values())
        spec = StepSpec(skips_sync=skips_sync, rank_weight=rank_weight, metrics=metrics, splitting=splitting)
        super().__init__(batch, spec, trainer, data_spec)

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        if microbatch.batch is NO_BATCH:
            if backward:
                backward(None, self._backward_without_batch)
            return Result()
        if backward is None:
            return Result(self._probe(microbatch.batch))
        self._training.backward = backward
        try:
            return self._train(microbatch)
        finally:
            self._training.backward = None

    def _probe(self, batch: Any) -> Any:
        """Composer's pass but for backward, with the events at which algorithms change the batch or loss."""
        state, run_event, model = self.state, self.trainer.engine.run_event, self.trainer._original_model
        precision = partial(get_precision_context, state.precision, state.precision_config)
        self.load(batch)
        for_metrics = deepcopy(state.batch) if self.spec.metrics else None
        with replaced(self.trainer.logger, "destinations", ()):
            run_event(Event.BEFORE_FORWARD)
            with precision():
                state.outputs = state.model(state.batch)
            run_event(Event.AFTER_FORWARD)
            run_event(Event.BEFORE_LOSS)
            with precision():
                state.loss = self._training.loss_or_zero(model.loss, state.outputs, state.batch)
            run_event(Event.AFTER_LOSS)
            run_event(Event.BEFORE_BACKWARD)
            if self.spec.metrics:
                self.trainer._ensure_metrics_device_and_dtype(state.train_metrics)
                self.trainer._eval_train_metrics(for_metrics)
        return self._training.total_loss()

    def _train(self, microbatch: Microbatch) -> Result:
        trainer, training, is_last = self.trainer, self._training, microbatch.is_last
        self.load(microbatch.batch)
        training.returned_none = False
        # Composer multiplies the loss by the microbatch's size over this divisor.
        size = self._measure(self.state.batch) or 1
        divisor = size / microbatch.factor if microbatch.factor else torch.inf
        allows_none = wrapped(trainer._original_model, "loss", training.loss_or_zero)
        with allows_none if training.has_lockstep else nullcontext():
            losses = trainer._train_microbatch(training.scales, divisor, is_last and not training.is_forced)
        if is_last and training.is_forced and not training.has_lockstep:  # Lockstep completes any sync itself
            with ddp_sync_context(self.state, True, trainer._ddp_sync_strategy):
                pass
        logged = [Logged(("", name), value, "sum", shared={}) for name, value in losses.items()]
        return Result(losses.get("total"), logged=logged)

    def _backward_without_batch(self, loss: torch.Tensor) -> None:
        (self.state.scaler.scale(loss) if self._training.scales else loss).backward()
