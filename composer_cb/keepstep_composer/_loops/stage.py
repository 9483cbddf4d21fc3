"""Runs each `fit` and `eval` of a Trainer with the ranks connect."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from composer import State, Trainer

from keepstep._engines.base import require
from keepstep._errors import UnsupportedError
from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._guards.lockstep import Lockstep
from keepstep._patching import replaced
from keepstep._suite import Guard, Stage, Suite
from keepstep_composer import _upstream
from keepstep_composer._loops.batches import Batches
from keepstep_composer._loops.evaluation import Evaluation
from keepstep_composer._loops.training import Training
from keepstep_composer._sync_hooks import SyncHooks

_NEEDED = ("_train_loop", "_train_batch", "_train_microbatches", "_train_microbatch", "_eval_loop")


def require_private_names(trainer: Any) -> None:
    require(trainer, [*_NEEDED, "_iter_dataloader", "_accumulate_time_across_ranks"], "this Composer")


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
        self.training: Training | None = None
        trainer = _trainer_of(state)
        suite.check(partial(self._check, trainer))
        if suite.communicates():
            # Weakly, and so without `replaced`: a Trainer closes its callbacks when it is collected.
            self._trainer, reference = weakref.proxy(trainer), weakref.ref(trainer)
            for name in ("_train_loop", "eval"):
                run = partial(self._run_stage, getattr(type(trainer), name), reference, name != "eval")
                setattr(trainer, name, run)
                cleanup.callback(_forget, reference, name)

    def _check(self, trainer: Any, guard: Guard) -> None:
        if guard.communicates:
            require_private_names(trainer)

    def _check_stage(self, guard: Guard) -> None:
        if isinstance(guard, AutoMicrobatch | Lockstep) and isinstance(
            self._state.device_train_microbatch_size, float
        ):
            raise UnsupportedError("a fractional microbatch size splits samples across ranks.")

    def _run_stage(
        self, loop: Callable[..., Any], trainer: Any, training: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if self._suite.coordinator:
            return loop(trainer(), *args, **kwargs)
        self._suite.check(self._check_stage)
        device = self._state.device.tensor_to_device(torch.empty(0)).device
        try:
            with self._suite.connect(device, patience=30), self._suite.stage(training) as self._stage:
                if self._stage:
                    self._stage.hold_sigterm()
                if self._stage and self._stage.runs_steps:
                    self._take_over(self._stage)
                return loop(trainer(), *args, **kwargs)
        finally:
            self._stage = self.training = None

    def deliver_signals(self) -> None:
        if self._stage:
            self._stage.deliver_signals()

    def _take_over(self, stage: Stage) -> None:
        if hooks := self._suite.find(SyncHooks):
            stage.cleanup.enter_context(replaced(hooks, "is_superseded", True))
        if getattr(self._state, "automicrobatch_fsdp_hook_handles", None):
            _upstream.remove_sync_hooks(self._state)
        batches = Batches(self._trainer, stage, pads=self._suite.find(Lockstep) is not None)
        self.training = Training(self._trainer, stage, batches)
        Evaluation(self._trainer, stage, batches)


def _forget(trainer: Callable[[], Any], name: str) -> None:
    getattr(trainer(), "__dict__", {}).pop(name, None)
