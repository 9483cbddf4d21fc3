"""The Trainer's `training_step`. Overrides that call it run once for a batch, and it runs for each pass."""

from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from keepstep import UnsupportedError
from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import (
    NO_BATCH,
    Backward,
    Event,
    LossObserver,
    Microbatch,
    Participation,
    Result,
    RunningMetrics,
    Session,
    StepSpec,
    mapped,
    tensors,
)
from keepstep_transformers._data import TrainingData
from keepstep_transformers._host import seam
from keepstep_transformers._known import watching_stock_losses
from keepstep_transformers._steps import TrainerStep, prepares_own_inputs, split_spec

_ONE_BACKWARD = (
    "Under DeepSpeed, a training_step must call accelerator.backward, and only once, because that call steps "
    "the optimizer. Add the losses up, or use KeepStep(auto_microbatch=False, lockstep=False)."
)


class _ReachedBackward(BaseException):
    """Ends a probe. The step's own `except Exception` must not catch it."""


class Training:
    def __init__(self, trainer: Any, session: Session, data: TrainingData, patches: ExitStack) -> None:
        self.trainer, self.session, self._data = trainer, session, data
        self.has_updated = self.is_in_loss = self.returned_none = False
        self._participation: Participation | None = None  # during a batch
        self._before_update = patches.enter_context(ExitStack())
        self.has_own_step = (owner := seam(trainer)) is not Trainer
        self.engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        if session.needs.steps:
            patches.enter_context(
                wrapped(owner, "training_step", self._step if owner is trainer else self._method)
            )
        patches.enter_context(wrapped(trainer, "training_step", self._batch))
        self._own_compute_loss = vars(trainer).get("compute_loss")
        patches.enter_context(overridden(trainer, "compute_loss", self._compute_loss))

    def _batch(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Around all overrides."""
        participation = self._data.next_participation()
        with replaced(self, "_participation", participation):
            loss = step(model, inputs, *args, **kwargs)
        self.has_updated |= self.trainer.accelerator.sync_gradients
        if not self.session.needs.steps:
            self.session.emit(Event.AFTER_BACKWARD)
        if participation.is_padding and isinstance(
            inputs, MutableMapping
        ):  # the loop goes on to count its tokens
            inputs.update(mapped(dict(inputs), lambda each: each[:0] if each.ndim else each))
        if self.trainer.accelerator.sync_gradients and not self.engine:
            # Just for one call, because a scheduler looks for its own patch of `step`.
            self._before_update.enter_context(wrapped(self.trainer.optimizer, "step", self._update))
        return loss

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """Only here has the step called `model.train()`, which TrainMode may have to mend."""
        # The class's method is looked up for each call, because the passes of a split batch watch it.
        compute = self._own_compute_loss or type(self.trainer).compute_loss.__get__(self.trainer)
        if self._participation is None:
            return compute(*args, **kwargs)
        self.session.emit(Event.BEFORE_FORWARD)
        with replaced(self, "is_in_loss", True):
            loss = compute(*args, **kwargs)
        self.returned_none = loss is None and self.session.needs.uneven_ranks
        return torch.zeros((), device=self.trainer.args.device) if self.returned_none else loss

    def _method(self, method: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It is patched on a class, where `super()` looks."""
        step = partial(method, trainer)
        return self._step(step, *args, **kwargs) if trainer is self.trainer else step(*args, **kwargs)

    def _step(self, function: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, participation = self.trainer, self._participation
        if participation is None:  # the user's own call, between batches
            return function(model, inputs, *args, **kwargs)
        if prepares_own_inputs(trainer):
            model.train()
            inputs = trainer._prepare_inputs(inputs)
        # TRL gathers its metrics in `compute_loss`, so a rank with no batch must run that all the same.
        is_absent = participation.is_padding and not RunningMetrics.are_kept_by(trainer)
        step = _TrainingStep(
            NO_BATCH if is_absent else inputs, self, participation, partial(function, model), args, kwargs
        )
        if self.engine:
            self.engine.set_gradient_accumulation_boundary(step.spec.closes_window)
        result = self.session.train(step)
        step.report(result.outputs)
        if self.engine and step.spec.closes_window:
            self._update(self.engine.step)
        if result.loss is None:
            return torch.zeros((), device=trainer.args.device)
        return result.loss if participation.weight == 1 else result.loss * participation.weight

    def _update(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_update.close()
        self.has_updated = True
        with self.session.update() as update:
            if update.is_allowed():
                return step(*args, **kwargs)
            if scaler := self.trainer.accelerator.scaler:  # which must forget that it has unscaled
                scaler.update(scaler.get_scale())
        return None


class _TrainingStep(TrainerStep):
    def __init__(
        self,
        batch: Any,
        training: Training,
        participation: Participation,
        function: Any,
        args: Any,
        kwargs: Any,
    ) -> None:
        trainer = training.trainer
        spec = StepSpec(
            closes_window=trainer.accelerator.sync_gradients,
            counts=not participation.is_padding,
            splitting=split_spec(trainer, batch),
        )
        super().__init__(batch, spec, trainer, participation)
        self._training, self._session, self._function = training, training.session, function
        self._args, self._kwargs = args, kwargs
        self._accelerator_backward = trainer.accelerator.backward
        self._has_run_backward = False
        self._observer: LossObserver | None = None

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        if microbatch.batch is NO_BATCH:
            if backward:
                backward(None, self._run_backward)
            return Result()
        if backward is None:
            return self._probe(microbatch)
        with self.holding_back(microbatch) as reports, self._intercepting(partial(self._backward, backward)):
            loss = self._call(microbatch)
            if not self._has_run_backward:  # the step has skipped its batch
                self._backward(backward, self._run_backward, None)
        self._session.emit(Event.AFTER_BACKWARD)
        return Result(loss, reports)

    def _probe(self, microbatch: Microbatch) -> Result:
        with self.holding_back(microbatch) as reports, self._intercepting(self._end_probe):
            try:
                self._call(microbatch)
            except _ReachedBackward as reached:
                return Result(reached.args[0], reports)
        return Result(None, reports)

    @contextmanager
    def observed_by(self, observer: LossObserver) -> Iterator[None]:
        """The stock `training_step` only divides what `compute_loss` returns. Any other may do anything."""

        def tell(original: Any, *args: Any, **kwargs: Any) -> Any:
            observer.returned(loss := original(*args, **kwargs))
            return loss

        with ExitStack() as patches:
            patches.enter_context(watching_stock_losses(self.trainer, observer, self.batch))
            if not self._training.has_own_step:
                patches.enter_context(wrapped(self.trainer, "compute_loss", tell))
            self._observer = observer
            try:
                yield
            finally:
                self._observer = None

    def _items_for(self, items: Any, microbatch: Microbatch) -> Any:
        items = self.scaled(items, microbatch)
        if self._observer:
            self._observer.num_items = items
        return items

    def _run_backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Not accelerate's under DeepSpeed, which would step the optimizer too."""
        (self._training.engine.backward if self._training.engine else self._accelerator_backward)(
            loss, **kwargs
        )

    def _call(self, microbatch: Microbatch) -> Any:
        self._has_run_backward = self._training.returned_none = False
        if self._training.has_own_step:  # which may not call `compute_loss`
            self._session.emit(Event.BEFORE_FORWARD)
        args = [self._items_for(items, microbatch) for items in self._args[:1]] + list(self._args[1:])
        kwargs = {
            k: self._items_for(v, microbatch) if k == "num_items_in_batch" else v
            for k, v in self._kwargs.items()
        }
        return self._function(microbatch.batch, *args, **kwargs)

    @contextmanager
    def _intercepting(self, handler: Any) -> Iterator[None]:
        """Hands the step's call of backward to `handler(backward, loss, ...)`."""
        accelerator, training = self.trainer.accelerator, self._training

        def directly(backward: Any, *args: Any, **kwargs: Any) -> Any:
            if self._has_run_backward or training.is_in_loss:  # a loss that caches gradients runs its own
                return backward(*args, **kwargs)
            if training.engine:
                raise UnsupportedError(_ONE_BACKWARD)
            return handler(backward, *args, **kwargs)

        with ExitStack() as patches:
            patches.enter_context(replaced(accelerator, "backward", partial(handler, self._run_backward)))
            # In a replay, the loop has moved on to a later batch.
            patches.enter_context(
                replaced(accelerator.gradient_state, "sync_gradients", self.spec.closes_window)
            )
            if training.has_own_step:
                patches.enter_context(wrapped(torch.autograd, "backward", directly))
            yield

    def _loss_in(self, terms: Any) -> Tensor | None:
        return None if self._training.returned_none else next((each for _, each in tensors(terms)), None)

    def _end_probe(self, backward: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
        raise _ReachedBackward(self._loss_in(loss))

    def _backward(self, backward: Backward, run: Any, terms: Any, *args: Any, **kwargs: Any) -> None:
        """A second call changes the gradients after backward, which keeps the batch from being split."""
        if self._has_run_backward and self._training.engine:
            raise UnsupportedError(_ONE_BACKWARD)
        if self._has_run_backward:
            return run(terms, *args, **kwargs)  # type: ignore[no-any-return]
        self._has_run_backward = True
        loss = None if self.participation.is_padding else self._loss_in(terms)
        run(backward.begin(loss, None if loss is None else terms), *args, **kwargs)
        backward.end()
