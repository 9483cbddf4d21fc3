"""Lightning's training step. Only its closure spans forward and backward, and not the optimizer."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import torch

from keepstep._patching import wrapped
from keepstep._session import (
    NO_BATCH,
    Backward,
    Logged,
    LossObserver,
    Microbatch,
    Result,
    Session,
    Step,
    Update,
    ZeroGrad,
)
from keepstep_lightning import _logs
from keepstep_lightning._data import PaddedTrainingFetcher, TrainingData
from keepstep_lightning._host import is_hooked, is_users, module_of


class _NothingToApply(Exception):
    """Leaves `optimizer.step` from its closure."""


class Training:
    def __init__(self, trainer: Any, session: Session, data: TrainingData, patches: ExitStack) -> None:
        self.trainer, self.loop = trainer, trainer.fit_loop.epoch_loop.automatic_optimization
        self.returned_none, self.warnings = False, module_of(self.loop).WarningCache()
        # It is set during a training pass.
        self.backward: Backward | None = None
        self.hooks_zero_grad = is_hooked(trainer, "on_before_zero_grad")
        self.has_own_backward = is_users(trainer.lightning_module.backward)
        self._session, self._nothing = session, torch.zeros((), device=trainer.strategy.root_device)
        self._batches: PaddedTrainingFetcher | None = None
        if session.needs.padding:
            self._batches = PaddedTrainingFetcher(trainer, data, patches)
        patches.enter_context(wrapped(self.loop, "_make_closure", self._make_closure))
        patches.enter_context(wrapped(trainer.strategy, "optimizer_step", self._optimizer_step))
        patches.enter_context(wrapped(trainer.precision_plugin, "backward", self._backward))
        if (
            session.needs.backward_without_loss
        ):  # otherwise Lightning's own rules for a step that returns None stay
            patches.enter_context(wrapped(trainer.strategy, "training_step", self._training_step))

    def _training_step(self, step: Any, *args: Any) -> Any:
        self.returned_none = (output := step(*args)) is None
        return self._nothing if output is None else output  # Lightning refuses None from several ranks

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        if self.backward:
            self.backward.end()  # before on_after_backward looks at the gradients

    def _optimizer_step(self, step: Any, optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        with self._session.update() as update, suppress(_NothingToApply):
            return step(optimizer, partial(self._checked, update, closure), *args, **kwargs)
        return None

    def _checked(self, update: Update, closure: Any, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if not self._session.needs.backward_without_loss:
            return loss if update.is_allowed() else None
        if not update.is_allowed():
            raise _NothingToApply
        return self._nothing if loss is None else loss  # given None, this rank alone would skip the step

    def _make_closure(self, make: Any, kwargs: Any, optimizer: Any, batch_index: int) -> Any:
        closure = make(kwargs, optimizer, batch_index)
        closure.closure = partial(self._train, kwargs, copy.copy(closure), optimizer)
        return closure

    def _train(self, kwargs: Any, closure: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        batch = NO_BATCH if self._batches and self._batches.is_padding else kwargs["batch"]
        with torch.enable_grad():
            result = self._session.train(step := _TrainingStep(batch, self, kwargs, closure, optimizer))
        _logs.release(self.trainer, [*result.logged, *step.logged_by_zero_grad])
        outputs = dict(result.outputs or {})
        return self.loop.output_result_cls(outputs.pop("loss", None), extra=outputs)


class _TrainingStep(Step):
    def __init__(self, batch: Any, training: Training, kwargs: Any, closure: Any, optimizer: Any) -> None:
        trainer = training.trainer
        zero_grad = ZeroGrad.AFTER_FORWARD
        if closure._zero_grad_fn is None:
            zero_grad = ZeroGrad.ELSEWHERE
        elif training.hooks_zero_grad:
            zero_grad = ZeroGrad.AFTER_FORWARD_WITH_HOOKS
        spec = _logs.step_spec(trainer, trainer.train_dataloader)._replace(
            closes_window=not trainer.fit_loop._should_accumulate(),
            zero_grad=zero_grad,
            has_own_backward=training.has_own_backward,
        )
        super().__init__(batch, spec)
        self.logged_by_zero_grad: list[Logged] = []  # which runs once, so it outlasts a failed attempt
        self._training = training
        self._optimizer = optimizer
        # A step outlives its batch's turn, and must not keep the batch on the device.
        self._kwargs = kwargs | {"batch": None}
        self._closure = copy.copy(closure)
        self._closure._step_fn = None

    def zero_grad(self) -> None:
        with _logs.held_back(self._training.trainer) as self.logged_by_zero_grad:
            self._closure._zero_grad_fn()

    def reaches(self) -> list[object]:
        trainer = self._training.trainer
        hooks = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
        found = [getattr(callback, name) for callback in trainer.callbacks for name in hooks]
        # A step gets these through Lightning's own code, and so names no place that holds them.
        return [*found, *(each.scheduler for each in trainer.lr_scheduler_configs), trainer.datamodule]

    def observed_by(self, observer: LossObserver) -> AbstractContextManager[object]:
        """Lightning goes on to divide the loss by the window's length."""

        def tell(step: Any, *args: Any) -> Any:
            output = step(*args)
            observer.returned(output.get("loss") if isinstance(output, Mapping) else output)
            return output

        return wrapped(self._training.trainer.strategy, "training_step", tell)

    def before_replay(self) -> None:
        if (
            self.spec.zero_grad is not ZeroGrad.ELSEWHERE
        ):  # DeepSpeed's windows may start elsewhere than Lightning's
            self._optimizer.zero_grad()

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        loss = None
        outputs = None
        self._training.backward = backward
        try:
            with _logs.held_back(self._training.trainer) as logged:
                if microbatch.batch is not NO_BATCH:
                    loss, outputs = self._forward(microbatch.batch)
                if backward:
                    backward(loss, self._backward)
        finally:
            self._training.backward = None
        return Result(loss, outputs, logged)

    def _forward(self, batch: Any) -> tuple[Any, Any]:
        result = self._training.loop._training_step(self._kwargs | {"batch": batch})
        if result.closure_loss is not None and not self._training.returned_none:
            return result.closure_loss, result.asdict()
        # A closure with no backward and no zero_grad only warns of the None, in Lightning's own words.
        notice = type(self._closure)(lambda: type(result)(None))
        notice.warning_cache = self._training.warnings
        notice.closure()
        return None, result.extra

    def _backward(self, loss: torch.Tensor) -> None:
        if self._closure._backward_fn:
            self._closure._backward_fn(loss)
