"""Runs Composer's training batches as Steps.

`Trainer._train_batch` splits a batch, has `_train_microbatches` run the pieces, and steps the optimizers. It
stays in charge of the optimizers, their closures and the loss scaler. The session takes over the rest.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from composer import Event, Trainer
from composer.distributed import DDPSyncStrategy
from torch import Tensor

from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import NO_BATCH, Session, Update
from keepstep_composer._batches import Batches
from keepstep_composer._steps import Split
from keepstep_composer._training_step import BatchOptions, Fit, TrainingStep

_TOTAL_LOSS = "loss/train/total"


class _UncutBatch(NamedTuple):
    """Composer takes this for its list of microbatches, and hands it on without looking inside."""

    batch: object
    options: BatchOptions
    update: Update


class Training:
    """The training batches of one loop. Its patches last until `patches` is closed."""

    def __init__(
        self, trainer: Trainer, session: Session, device: torch.device, batches: Batches, patches: ExitStack
    ) -> None:
        self._trainer = trainer
        self._state = trainer.state
        self._session = session
        self._batches = batches
        self._fit = Fit(
            trainer,
            device,
            has_uneven_ranks=session.needs.uneven_ranks,
            forces_sync=trainer._ddp_sync_strategy is DDPSyncStrategy.FORCED_SYNC,
        )
        patches.enter_context(wrapped(trainer, "_train_batch", self._train_batch))
        patches.enter_context(overridden(trainer, "_train_microbatches", self._train_microbatches))
        # A forced sync comes after AFTER_BACKWARD. Where the session does that sync, it must not be earlier.
        if not (self._fit.has_uneven_ranks and self._fit.forces_sync):
            patches.enter_context(wrapped(trainer.engine, "run_event", self._run_event))

    def before_backward(self) -> None:
        """Call it at BEFORE_BACKWARD, once all algorithms and callbacks have had their turn at the loss."""
        if self._fit.running_pass is not None:
            self._fit.running_pass.before_backward()

    def _run_event(self, run_event: Callable[[Event], object], event: Event) -> object:
        """Completes the gradients before any algorithm or callback sees them. Our own callback runs last."""
        if event is Event.AFTER_BACKWARD and self._fit.running_pass is not None:
            self._fit.running_pass.after_backward()
        return run_event(event)

    def _train_batch(
        self, train_batch: Callable[[bool], dict[str, Tensor]], use_grad_scaling: bool
    ) -> dict[str, Tensor]:
        is_size_automatic = bool(self._state.auto_microbatching)

        def leave_uncut(split: Split, batch: object, size: int) -> _UncutBatch:
            return _UncutBatch(batch, BatchOptions(split, is_size_automatic, use_grad_scaling), update)

        with (
            wrapped(self._trainer._train_data_spec, "split_batch", leave_uncut),
            # Composer's own retries, and its check for thrashing, would repeat the optimizer's step.
            replaced(self._state, "auto_microbatching", False),
            self._session.update() as update,
        ):
            return train_batch(use_grad_scaling)

    def _train_microbatches(
        self, uncut: _UncutBatch, losses: dict[str, Tensor], ddp_sync: bool = True
    ) -> Tensor:
        """Leaves the batch's gradients ready for the optimizers, and adds its losses to `losses`. Collective.

        SAM calls it twice for one step: first without `ddp_sync`, and then with `losses` that are empty.
        """
        state = self._state
        self._trainer.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        for optimizer in state.optimizers:
            optimizer.zero_grad()

        batch = uncut.batch
        if self._batches.is_padding:
            batch = NO_BATCH
        step = TrainingStep(batch, self._fit, uncut.options, skips_sync=not ddp_sync)
        total = losses.setdefault(_TOTAL_LOSS, torch.zeros(1, device=self._fit.device))
        # Each pass puts its microbatch there, and the later events must see the whole batch again.
        whole_batch = state.batch
        result = self._session.train(step)
        state.batch = whole_batch
        if result.microbatch_size:
            state.device_train_microbatch_size = result.microbatch_size
        for logged in result.logged:
            _, name = logged.key
            losses.setdefault(f"loss/train/{name}", torch.zeros_like(total)).add_(logged.value)

        if not uncut.update.is_allowed():
            self._keep_from_stepping(uncut.options.scales_loss)
        if uncut.options.scales_loss:
            assert state.scaler is not None
            for optimizer in state.optimizers:
                state.scaler.unscale_(optimizer)
        self._trainer.engine.run_event(Event.AFTER_TRAIN_BATCH)
        return total

    def _keep_from_stepping(self, scales_loss: bool) -> None:
        """Composer always calls the optimizer, but that leaves a weight with no gradient alone."""
        for optimizer in self._state.optimizers:
            optimizer.zero_grad()
            if scales_loss:
                # A loss scaler needs some gradient, and its only way to skip a step is an overflow.
                first = optimizer.param_groups[0]["params"][0]
                first.grad = torch.full_like(first, torch.inf)
