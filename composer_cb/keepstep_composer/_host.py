"""Composer's Trainer as a Host, and the probes of its private names."""

import inspect
import weakref
from typing import Any

import torch
from composer import Logger, State, Trainer
from composer.callbacks import CheckpointSaver
from composer.utils import dist

from keepstep import UnsupportedError
from keepstep._patching import replaced, require, require_used
from keepstep._session import Advice, Branch, Host, HostSpec, LoopSpec, Whereabouts, unwrapped
from keepstep_composer._upstream import probe_sync_hooks

_ADVICE = Advice(
    for_user_calls={
        "save_checkpoint": "trainer.save_checkpoint is collective: call it on every rank.",
        "eval": "trainer.eval is collective: call it on every rank.",
    }
)


def loop_spec(state: State, is_training: bool) -> LoopSpec:
    return LoopSpec(is_training, splits_samples=_splits_samples(state))


def _splits_samples(state: State) -> bool:
    return isinstance(state.device_train_microbatch_size, float)


class ComposerHost(Host):
    def __init__(self, state: State, logger: Logger) -> None:
        super().__init__(unwrapped(state.model), HostSpec(dist.get_world_size(), advice=_ADVICE))
        self.state, self._logger = state, logger
        # Callbacks are not given the Trainer, but INIT is fired from its constructor.
        frame = inspect.currentframe()
        while frame and not (frame.f_code.co_name == "__init__" and _owns(frame.f_locals.get("self"), state)):
            frame = frame.f_back
        # Weakly, because a Trainer closes its callbacks when it is collected.
        self.trainer: Any = weakref.ref(frame.f_locals["self"]) if frame else lambda: None

    def wrapped(self) -> Any:
        return self.state.model

    def optimizers(self) -> Any:
        return self.state.optimizers

    def device(self) -> Any:
        return self.state.device.tensor_to_device(torch.empty(0)).device

    def step_count(self) -> int:
        return int(self.state.timestamp.batch)

    def at_step(self, count: int) -> Any:
        return replaced(self.state, "timestamp", self.state.timestamp.copy(batch=count))

    def whereabouts(self) -> Whereabouts:
        timestamp = self.state.timestamp
        batch = f"batch {int(timestamp.batch_in_epoch)} of epoch {int(timestamp.epoch)}"
        for callback in self.state.callbacks:
            if isinstance(callback, CheckpointSaver) and callback.saved_checkpoints:
                return Whereabouts(batch, str(callback.saved_checkpoints[-1]))
        return Whereabouts(batch, str(self.state.load_path or ""))

    def train_loaders(self) -> list[Any]:
        return [self.state.train_dataloader]

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self._logger.log_metrics(metrics)

    def branches(self) -> list[Branch]:
        advice = (
            "The ranks differ in max_duration. Call state.stop_training() on all of them, after one batch."
        )
        return [Branch(advice, str(self.state.max_duration))]

    def check(self, for_steps: bool) -> None:
        _probe_loops(self.trainer())
        if for_steps and _splits_samples(self.state):
            raise UnsupportedError("a fractional microbatch size splits samples across ranks.")


def _owns(trainer: object, state: State) -> bool:
    return isinstance(trainer, Trainer) and getattr(trainer, "state", None) is state


def _probe_loops(trainer: Any) -> None:
    require(trainer, "_train_loop _train_batch _train_microbatches _train_microbatch _eval_loop")
    require(trainer, "_eval_train_metrics _ensure_metrics_device_and_dtype")
    require(trainer, "_iter_dataloader _accumulate_time_across_ranks")
    require_used(Trainer, "_train_data_spec _original_model _ddp_sync_strategy _rng_state")
    require_used(State, "_dataloader _dataloader_len _get_state_metadata")


def probe() -> None:
    """For `python -m keepstep check`."""
    _probe_loops(Trainer)
    probe_sync_hooks()
