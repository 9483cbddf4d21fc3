"""Hands the training loop's batches and optimizer steps to the session.

A subclass may wrap `training_step` in overrides, which must run once for a batch, while the one that runs
backward must run for each pass. So there are patches at three depths:

    Training._around_batch          on the trainer, around all overrides
        Training._run_batch         on the owner of the `training_step` that runs backward
            LossCalls.compute       on the trainer, in place of `compute_loss`, in each pass
"""

from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from keepstep._patching import overridden, wrapped
from keepstep._session import NO_BATCH, Event, Participation, RunningMetrics, Session, mapped
from keepstep_transformers._data import TrainingData
from keepstep_transformers._overrides import prepares_own_inputs, training_step_owner
from keepstep_transformers._training_step import LossCalls, StepContext, TrainingStep


class Training:
    """It is made when training begins, once the engine and the optimizer exist."""

    def __init__(self, trainer: Trainer, session: Session, data: TrainingData, patches: ExitStack) -> None:
        # Whether the optimizer may have touched the weights. It is the same on all ranks.
        self.has_updated = False
        self._trainer = trainer
        self._session = session
        self._data = data
        # It is None between batches, when only the user can be calling the trainer's methods.
        self._participation: Participation | None = None
        self._optimizer_patch = patches.enter_context(ExitStack())
        self._deepspeed = None
        if trainer.is_deepspeed_enabled:
            self._deepspeed = trainer.model_wrapped
        self._instances_compute_loss = vars(trainer).get("compute_loss")
        self._loss_calls = LossCalls(trainer, session)
        owner = training_step_owner(trainer)
        self._context = StepContext(
            trainer, session, self._loss_calls, self._deepspeed, has_own_step=owner is not Trainer
        )

        if session.needs.steps and owner is trainer:
            patches.enter_context(wrapped(trainer, "training_step", self._run_batch))
        elif session.needs.steps:
            patches.enter_context(wrapped(owner, "training_step", self._run_batch_if_ours))
        patches.enter_context(wrapped(trainer, "training_step", self._around_batch))
        patches.enter_context(overridden(trainer, "compute_loss", self._compute_loss))

    def _around_batch(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: object, *args: object, **kwargs: object
    ) -> Tensor:
        participation = self._data.next_participation()
        outer = self._participation
        self._participation = participation
        try:
            loss = step(model, inputs, *args, **kwargs)
        finally:
            self._participation = outer

        closes_window = self._trainer.accelerator.sync_gradients
        if closes_window:
            self.has_updated = True
        if not self._session.needs.steps:
            self._session.emit(Event.AFTER_BACKWARD)
        if participation.is_padding and isinstance(inputs, MutableMapping):
            # The loop goes on to count the tokens and the operations of these inputs.
            inputs.update(mapped(dict(inputs), _without_rows))
        if closes_window and self._deepspeed is None:
            # The patch lasts for one call, because a scheduler looks for its own patch of `step`.
            self._optimizer_patch.enter_context(wrapped(self._trainer.optimizer, "step", self._update))
        return loss

    def _run_batch_if_ours(
        self, method: Callable[..., Tensor], trainer: Trainer, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        """This patch is on a class, where `super()` looks, so other trainers come through it too."""
        if trainer is not self._trainer:
            return method(trainer, *args, **kwargs)
        return self._run_batch(partial(method, trainer), *args, **kwargs)

    def _run_batch(
        self,
        training_step: Callable[..., Tensor],
        /,
        model: nn.Module,
        inputs: object,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        trainer = self._trainer
        participation = self._participation
        if participation is None:
            return training_step(model, inputs, *args, **kwargs)
        if prepares_own_inputs(trainer):
            # The stock step has this order too, and GRPO tells training from evaluation by the mode.
            model.train()
            inputs = trainer._prepare_inputs(inputs)
        batch = inputs
        # TRL gathers its metrics in `compute_loss`, so there a rank must run its padding batch.
        if participation.is_padding and not RunningMetrics.are_gathered_by(trainer):
            batch = NO_BATCH
        step = TrainingStep(batch, self._context, participation, partial(training_step, model), args, kwargs)

        # accelerate's `backward` would make both calls to DeepSpeed, but once for each pass.
        if self._deepspeed is not None:
            self._deepspeed.set_gradient_accumulation_boundary(step.spec.closes_window)
        result = self._session.train(step)
        step.report(result.outputs)
        if self._deepspeed is not None and step.spec.closes_window:
            self._update(self._deepspeed.step)

        if result.loss is None:
            return torch.zeros((), device=trainer.args.device)
        if participation.weight == 1:
            return result.loss
        # The loop logs the mean over all ranks, in which a rank with no batch is a zero.
        return result.loss * participation.weight

    def _compute_loss(self, *args: object, **kwargs: object) -> object:
        compute = self._instances_compute_loss
        if compute is None:
            # It is looked up for each call, because `watching_stock_losses` patches the class for a pass.
            compute = type(self._trainer).compute_loss.__get__(self._trainer)
        if self._participation is None:
            return compute(*args, **kwargs)
        return self._loss_calls.compute(compute, *args, **kwargs)

    def _update(self, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Steps the optimizer, unless the session rules that out, as when no rank has had a loss."""
        self._optimizer_patch.close()
        self.has_updated = True
        with self._session.update() as update:
            if update.is_allowed():
                return step(*args, **kwargs)
            if scaler := self._trainer.accelerator.scaler:
                # Clipping has unscaled the gradients, and the scaler refuses to do so again until an update.
                scaler.update(scaler.get_scale())
        return None


def _without_rows(tensor: Tensor) -> Tensor:
    if tensor.ndim == 0:
        return tensor
    return tensor[:0]
