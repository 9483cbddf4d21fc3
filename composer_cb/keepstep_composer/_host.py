"""Composer's Trainer, as the core sees it."""

import inspect
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from composer import Logger, State, Trainer
from composer.callbacks import CheckpointSaver
from composer.utils import dist
from torch import nn
from torch.optim import Optimizer

from keepstep import UnsupportedError
from keepstep._patching import replaced
from keepstep._session import Advice, Branch, Host, HostSpec, LoopSpec, Whereabouts, unwrapped
from keepstep_composer import _upstream, _votes

_ADVICE = Advice(
    for_user_calls={
        "save_checkpoint": "trainer.save_checkpoint is collective: call it on every rank.",
        "eval": "trainer.eval is collective: call it on every rank.",
    }
)
_DURATION_ADVICE = (
    "The ranks differ in max_duration. Call state.stop_training() on all of them, after one batch."
)


class ComposerHost(Host):
    """It must be made during the INIT event, when it can still find the Trainer."""

    def __init__(self, state: State, logger: Logger) -> None:
        super().__init__(unwrapped(state.model), HostSpec(dist.get_world_size(), advice=_ADVICE))
        self.state = state
        self._logger = logger
        # The reference is weak, because Composer closes a Trainer's callbacks when the Trainer is collected.
        self._trainer = _trainer_under_construction(state)

    def trainer(self) -> Trainer | None:
        """Returns None if the Trainer has been collected, or if the events come from none."""
        if self._trainer is None:
            return None
        return self._trainer()

    def loop_spec(self, is_training: bool) -> LoopSpec:
        return LoopSpec(is_training, splits_samples=self._splits_samples())

    def _splits_samples(self) -> bool:
        """Composer's microbatch size is a float under sequence parallelism, where ranks share samples."""
        return isinstance(self.state.device_train_microbatch_size, float)

    def wrapped(self) -> nn.Module:
        return self.state.model

    def optimizers(self) -> Sequence[Optimizer]:
        optimizers: Sequence[Optimizer] = self.state.optimizers
        return optimizers

    def device(self) -> torch.device:
        """Composer's Device has no public `torch.device`, so this asks where it puts a tensor."""
        return self.state.device.tensor_to_device(torch.empty(0)).device

    def step_count(self) -> int:
        return int(self.state.timestamp.batch)

    def at_step(self, count: int) -> AbstractContextManager[object]:
        return replaced(self.state, "timestamp", self.state.timestamp.copy(batch=count))

    def whereabouts(self) -> Whereabouts:
        timestamp = self.state.timestamp
        batch = f"batch {int(timestamp.batch_in_epoch)} of epoch {int(timestamp.epoch)}"
        return Whereabouts(batch, self._last_checkpoint())

    def _last_checkpoint(self) -> str:
        for callback in self.state.callbacks:
            if isinstance(callback, CheckpointSaver) and callback.saved_checkpoints:
                return str(callback.saved_checkpoints[-1])
        if self.state.load_path:
            return str(self.state.load_path)
        return ""

    def train_loaders(self) -> Sequence[object]:
        return [self.state.train_dataloader]

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self._logger.log_metrics(metrics)

    def branches(self) -> Sequence[Branch]:
        """`state.stop_training()` shortens `max_duration`, on the calling rank alone."""
        return [Branch(_DURATION_ADVICE, str(self.state.max_duration))]

    def check(self, for_steps: bool) -> None:
        _upstream.require_loops(self.trainer())
        if not for_steps:
            return
        if self._splits_samples():
            raise UnsupportedError("a fractional microbatch size splits samples across ranks.")
        # A loop that runs Steps begins by removing these hooks.
        if _votes.has_hooks(self.state):
            _upstream.require_votes()


def _trainer_under_construction(state: State) -> "weakref.ref[Trainer] | None":
    """Composer gives callbacks no Trainer, but it fires INIT from the constructor, which is on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and getattr(owner, "state", None) is state:
                return weakref.ref(owner)
        frame = frame.f_back
    return None
