"""Runs the trainer's `training_step` as a pass of the core.

That method does forward and backward in one. The ranks must meet between the two, and a probe must end there,
so its call of backward is intercepted.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import Trainer

from keepstep import UnsupportedError
from keepstep._patching import replaced, wrapped
from keepstep._session import (
    NO_BATCH,
    Backward,
    Event,
    LossObserver,
    Microbatch,
    Participation,
    Result,
    Session,
    StepSpec,
    tensors,
)
from keepstep_transformers._steps import ItemCount, TrainerStep, split_spec
from keepstep_transformers._stock_losses import watching_stock_losses

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_ONE_BACKWARD = (
    "Under DeepSpeed, a training_step must call accelerator.backward, and only once, because that call steps "
    "the optimizer. Add the losses up, or use KeepStep(auto_microbatch=False, lockstep=False)."
)


class _ReachedBackward(BaseException):
    """Unwinds a `training_step` at the end of a probe. The step's `except Exception` must not catch it."""

    def __init__(self, loss: Tensor | None) -> None:
        super().__init__()
        self.loss = loss


class LossCalls:
    """Runs the trainer's `compute_loss` within a batch, and keeps what the step's backward must know."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self.is_running = False
        # Whether the latest call had no loss, so that the step was given a zero in its place.
        self.returned_none = False
        self._trainer = trainer
        self._session = session

    def compute(self, compute_loss: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        # Only now has the step called `model.train()`, whose effect on frozen modules may have to be undone.
        self._session.emit(Event.BEFORE_FORWARD)
        was_running = self.is_running
        self.is_running = True
        try:
            loss = compute_loss(*args, **kwargs)
        finally:
            self.is_running = was_running
        self.returned_none = loss is None and self._session.needs.uneven_ranks
        if self.returned_none:
            # The stock step divides and detaches the loss, which it cannot do with None.
            return torch.zeros((), device=self._trainer.args.device)
        return loss


class StepContext(NamedTuple):
    """What all training steps of a job share."""

    trainer: Trainer
    session: Session
    loss_calls: LossCalls
    deepspeed: "DeepSpeedEngine | None"
    # Whether the `training_step` that runs backward is another than the stock one.
    has_own_step: bool


class TrainingStep(TrainerStep):
    """One training batch. Each pass calls `training_step(microbatch, *args, **kwargs)`."""

    def __init__(
        self,
        batch: object,
        context: StepContext,
        participation: Participation,
        training_step: Callable[..., Tensor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        trainer = context.trainer
        spec = StepSpec(
            closes_window=trainer.accelerator.sync_gradients,
            counts=not participation.is_padding,
            splitting=split_spec(trainer, batch),
        )
        super().__init__(batch, spec, trainer, participation)
        self._context = context
        self._training_step = training_step
        self._args = args
        self._kwargs = kwargs
        # It is read before a pass replaces it.
        self._accelerators_backward = trainer.accelerator.backward
        self._has_run_backward = False
        self._observer: LossObserver | None = None

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        if microbatch.batch is NO_BATCH:
            if backward is not None:
                backward(None, self._run_backward)
            return Result()
        if backward is None:
            return self._probe(microbatch)
        with self.holding_back(microbatch) as reports, self._intercepting(partial(self._backward, backward)):
            loss = self._call(microbatch)
            if not self._has_run_backward:
                # The step has skipped its batch, and the peers still wait for this rank.
                self._backward(backward, self._run_backward, None)
        self._context.session.emit(Event.AFTER_BACKWARD)
        return Result(loss, reports)

    @contextmanager
    def observed_by(self, observer: LossObserver) -> Iterator[None]:
        def compute_loss(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            loss = original(*args, **kwargs)
            observer.returned(loss)
            return loss

        with ExitStack() as patches:
            patches.enter_context(watching_stock_losses(self.trainer, observer, self.batch))
            # The stock step only divides what `compute_loss` returns. Any other may do anything to it, so
            # the observer must judge what that step runs backward on.
            if not self._context.has_own_step:
                patches.enter_context(wrapped(self.trainer, "compute_loss", compute_loss))
            self._observer = observer
            try:
                yield
            finally:
                self._observer = None

    def _probe(self, microbatch: Microbatch) -> Result:
        with self.holding_back(microbatch) as reports, self._intercepting(self._end_probe):
            try:
                self._call(microbatch)
            except _ReachedBackward as reached:
                return Result(reached.loss, reports)
        return Result(None, reports)

    def _call(self, microbatch: Microbatch) -> Tensor:
        self._has_run_backward = False
        self._context.loss_calls.returned_none = False
        if self._context.has_own_step:
            # Such a step may never call `compute_loss`, which would emit this.
            self._context.session.emit(Event.BEFORE_FORWARD)
        # The loop passes `num_items_in_batch` by position, and an override may pass it on by name.
        args = list(self._args)
        if args:
            args[0] = self._count_for(args[0], microbatch)
        kwargs = dict(self._kwargs)
        if "num_items_in_batch" in kwargs:
            kwargs["num_items_in_batch"] = self._count_for(kwargs["num_items_in_batch"], microbatch)
        return self._training_step(microbatch.batch, *args, **kwargs)

    def _count_for(self, items: ItemCount, microbatch: Microbatch) -> ItemCount:
        items = self.scaled_count(items, microbatch)
        if self._observer is not None:
            self._observer.num_items = items
        return items

    @contextmanager
    def _intercepting(self, handler: Callable[..., None]) -> Iterator[None]:
        """Turns the step's `backward(loss, ...)` into `handler(backward, loss, ...)`."""
        accelerator = self.trainer.accelerator
        context = self._context

        def autograd_backward(original: Callable[..., None], *args: object, **kwargs: object) -> None:
            # Our own backward comes through here, and so does that of a loss which caches its gradients.
            if self._has_run_backward or context.loss_calls.is_running:
                return original(*args, **kwargs)
            if context.deepspeed is not None:
                raise UnsupportedError(_ONE_BACKWARD)
            return handler(original, *args, **kwargs)

        with ExitStack() as patches:
            patches.enter_context(replaced(accelerator, "backward", partial(handler, self._run_backward)))
            # In a replay, the loop has already set this for a later batch.
            patches.enter_context(
                replaced(accelerator.gradient_state, "sync_gradients", self.spec.closes_window)
            )
            if context.has_own_step:
                # Such a step may call `loss.backward()` and pass accelerate by.
                patches.enter_context(wrapped(torch.autograd, "backward", autograd_backward))
            yield

    def _end_probe(
        self, run: Callable[..., None], terms: object, *args: object, **kwargs: object
    ) -> NoReturn:
        raise _ReachedBackward(self._loss_in(terms))

    def _backward(
        self, backward: Backward, run: Callable[..., None], terms: object, *args: object, **kwargs: object
    ) -> None:
        """Meets the other ranks, and then has `run` do the backward that the step has asked for."""
        if self._has_run_backward:
            if self._context.deepspeed is not None:
                raise UnsupportedError(_ONE_BACKWARD)
            # A second call changes the gradients after backward, which keeps the batch from being split.
            run(terms, *args, **kwargs)
            return
        self._has_run_backward = True
        loss = None
        if not self.participation.is_padding:
            loss = self._loss_in(terms)
        if loss is None:
            run(backward.begin(None, None), *args, **kwargs)
        else:
            run(backward.begin(loss, terms), *args, **kwargs)
        backward.end()

    def _loss_in(self, terms: object) -> Tensor | None:
        """`torch.autograd.backward` takes several tensors as well as one. The first counts as the loss."""
        if self._context.loss_calls.returned_none:
            return None
        return next((tensor for _, tensor in tensors(terms)), None)

    def _run_backward(self, loss: Tensor, **kwargs: object) -> None:
        if self._context.deepspeed is None:
            self._accelerators_backward(loss, **kwargs)
        else:
            # accelerate's would step the optimizer too, before the batch is known to have succeeded.
            self._context.deepspeed.backward(loss, **kwargs)
