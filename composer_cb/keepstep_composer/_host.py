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
from keepstep._session import Branch, Host, unwrapped
from keepstep_composer._upstream import probe_sync_hooks


class ComposerHost(Host):
    hang_advice = {  # noqa: RUF012
        "save_checkpoint": "trainer.save_checkpoint is collective: call it on every rank.",
        "eval": "trainer.eval is collective: call it on every rank.",
    }

    def __init__(self, state: State, logger: Logger) -> None:
        super().__init__(unwrapped(state.model), dist.get_world_size())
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

    def batch_name(self) -> str:
        return f"batch {int(self.state.timestamp.batch_in_epoch)} of epoch {int(self.state.timestamp.epoch)}"

    def last_checkpoint(self) -> str:
        savers = [each for each in self.state.callbacks if isinstance(each, CheckpointSaver)]
        return str(
            next(
                (each.saved_checkpoints[-1] for each in savers if each.saved_checkpoints),
                self.state.load_path or "",
            )
        )

    def train_loaders(self) -> list[Any]:
        return [self.state.train_dataloader]

    def splits_samples(self) -> bool:
        return isinstance(self.state.device_train_microbatch_size, float)

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self._logger.log_metrics(metrics)

    def branches(self) -> list[Branch]:
        advice = (
            "The ranks differ in max_duration. Call state.stop_training() on all of them, after one batch."
        )
        return [Branch(advice, str(self.state.max_duration))]

    def check_loops(self) -> None:
        _probe_loops(self.trainer())

    def check_steps(self) -> None:
        if self.splits_samples():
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
