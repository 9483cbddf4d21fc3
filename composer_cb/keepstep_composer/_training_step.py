"""The passes of one of Composer's training batches.

`Trainer._train_microbatch` runs forward, the loss and backward in one call, with the user's algorithms and
callbacks in between. A pass calls that method, and meets the other ranks at the events around backward.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from composer import Event, State, Trainer
from composer.distributed import ddp_sync_context
from torch import Tensor

from keepstep._patching import replaced, wrapped
from keepstep._session import NO_BATCH, Backward, Logged, LossObserver, Microbatch, Result, StepSpec, tensors
from keepstep_composer._steps import ComposerStep, Split, split_spec

# A ComposerModel may return its loss in any of these forms.
_Loss = Tensor | Sequence[Tensor] | dict[str, Tensor]


class Pass:
    """The loss of one pass, on its way from the model to backward. A probe has no `backward`."""

    def __init__(
        self, state: State, device: torch.device, backward: Backward | None, observer: LossObserver | None
    ) -> None:
        self._state = state
        self._device = device
        self._backward = backward
        self._observer = observer
        self._has_loss = True

    def loss_or_zero(
        self, compute_loss: Callable[..., _Loss | None], *args: object, **kwargs: object
    ) -> _Loss:
        """Wraps the model's `loss`. Composer asserts that there is one, so a zero stands in for None."""
        loss = compute_loss(*args, **kwargs)
        self._has_loss = loss is not None
        if loss is None:
            return torch.zeros((), device=self._device)
        return loss

    def total_loss(self) -> Tensor | None:
        """Returns what Composer makes of `state.loss`: its "total", or else the sum of its terms' means."""
        if not self._has_loss:
            return None
        loss: object = self._state.loss
        if isinstance(loss, dict):
            loss = loss.get("total", loss)
        means = [term.mean() for _, term in tensors(loss)]
        return sum(means[1:], start=means[0])

    def before_backward(self) -> None:
        """Collective, unless this is a probe."""
        if self._observer is not None:
            self._observer.returned(self.total_loss())
        if self._backward is not None:
            # Composer itself applies the microbatch's factor, by way of the batch size that it was given.
            self._state.loss = self._backward.begin(self.total_loss(), self._state.loss, is_weighted=True)

    def after_backward(self) -> None:
        if self._backward is not None:
            self._backward.end()


@dataclass
class Fit:
    """What the steps of one loop share."""

    trainer: Trainer
    device: torch.device
    # Whether a rank may have no loss. The session then also completes any sync of the gradients.
    has_uneven_ranks: bool
    # Whether Composer all-reduces the gradients by itself after the last backward, in place of DDP.
    forces_sync: bool
    # Composer's events are for this pass. It is None between passes.
    running_pass: Pass | None = None


class BatchOptions(NamedTuple):
    """What Composer would have used to run a batch by itself."""

    split: Split
    is_size_automatic: bool
    scales_loss: bool


class TrainingStep(ComposerStep):
    """One training batch, whose microbatches are weighted as Composer weights them."""

    def __init__(self, batch: object, fit: Fit, options: BatchOptions, skips_sync: bool) -> None:
        trainer = fit.trainer
        assert trainer._train_data_spec is not None
        super().__init__(batch, _spec(trainer, batch, options, skips_sync), trainer, trainer._train_data_spec)
        self._fit = fit
        self._scales_loss = options.scales_loss
        self._observer: LossObserver | None = None

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        if microbatch.batch is NO_BATCH:
            if backward is not None:
                backward(None, self._backward_without_batch)
            return Result()
        this_pass = Pass(self._state, self._fit.device, backward, self._observer)
        self._fit.running_pass = this_pass
        try:
            self._load(microbatch.batch)
            if backward is None:
                return self._probe(this_pass)
            return self._train(this_pass, microbatch)
        finally:
            self._fit.running_pass = None

    @contextmanager
    def observed_by(self, observer: LossObserver) -> Iterator[None]:
        """The observer must have the loss before training metrics call the model again, in a probe too."""
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def _train(self, this_pass: Pass, microbatch: Microbatch) -> Result:
        trainer = self._trainer
        fit = self._fit
        batch_size = self._batch_size_for(microbatch.factor)
        # Composer's forced sync is in a `finally` clause, which a failing rank would enter alone. So Composer
        # is told that more microbatches follow, and the sync is run below.
        is_final = microbatch.is_last and not fit.forces_sync
        with ExitStack() as patches:
            if fit.has_uneven_ranks:
                patches.enter_context(wrapped(trainer._original_model, "loss", this_pass.loss_or_zero))
            losses = trainer._train_microbatch(self._scales_loss, batch_size, is_final)
        if microbatch.is_last and fit.forces_sync and not fit.has_uneven_ranks:
            with ddp_sync_context(self._state, True, trainer._ddp_sync_strategy):
                pass
        # Composer has weighted the losses, so those of the microbatches add up to the batch's.
        logged = [Logged(("", name), value, "sum", shared={}) for name, value in losses.items()]
        return Result(losses.get("total"), logged=logged)

    def _batch_size_for(self, factor: float) -> float:
        """Composer multiplies a loss by the microbatch's size over the batch's. This makes that `factor`."""
        size = _size_of(self._trainer, self._state.batch)
        if not size:
            # Composer's product is then zero whatever the divisor, as long as that is not zero too.
            size = 1
        if not factor:
            return torch.inf
        return size / factor

    def _probe(self, this_pass: Pass) -> Result:
        """Does what `_train_microbatch` does, but for backward. The events may change batch and loss."""
        trainer = self._trainer
        state = self._state
        run_event = trainer.engine.run_event
        # Metrics are computed on the batch as it was before any algorithm has changed it.
        batch_for_metrics = None
        if self.spec.metrics:
            batch_for_metrics = deepcopy(state.batch)
        # What the user's callbacks log in a probe must reach no logger.
        with replaced(trainer.logger, "destinations", ()):
            run_event(Event.BEFORE_FORWARD)
            with self._precision():
                state.outputs = state.model(state.batch)
            run_event(Event.AFTER_FORWARD)
            run_event(Event.BEFORE_LOSS)
            with self._precision():
                state.loss = this_pass.loss_or_zero(trainer._original_model.loss, state.outputs, state.batch)
            run_event(Event.AFTER_LOSS)
            run_event(Event.BEFORE_BACKWARD)
            if self.spec.metrics:
                assert state.train_metrics is not None
                trainer._ensure_metrics_device_and_dtype(state.train_metrics)
                trainer._eval_train_metrics(batch_for_metrics)
        return Result(this_pass.total_loss())

    def _backward_without_batch(self, placeholder: Tensor) -> None:
        if self._scales_loss:
            # A scaler makes its scale on first use, and `unscale_` fails without one.
            assert self._state.scaler is not None
            placeholder = self._state.scaler.scale(placeholder)
        placeholder.backward()


def _spec(trainer: Trainer, batch: object, options: BatchOptions, skips_sync: bool) -> StepSpec:
    state = trainer.state
    # The host's check has turned away a fractional size.
    size = cast(int | None, state.device_train_microbatch_size)
    assert trainer._train_data_spec is not None
    splitting = split_spec(trainer._train_data_spec, options.split, size, options.is_size_automatic)
    if trainer.accumulate_train_batch_on_tokens:
        splitting = splitting._replace(weight=partial(_size_of, trainer))
    rank_weight = 0
    if batch is not NO_BATCH:
        rank_weight = int(_size_of(trainer, batch))
    metrics = []
    if state.train_metrics:
        metrics = list(state.train_metrics.values())
    return StepSpec(skips_sync=skips_sync, rank_weight=rank_weight, metrics=metrics, splitting=splitting)


def _size_of(trainer: Trainer, batch: object) -> float:
    """Returns the count of tokens or of samples by which Composer weights a batch's loss."""
    data_spec = trainer._train_data_spec
    assert data_spec is not None
    if trainer.accumulate_train_batch_on_tokens:
        return data_spec.get_num_tokens_in_batch(batch, token_type="loss_generating")
    return data_spec.get_num_samples_in_batch(batch)
