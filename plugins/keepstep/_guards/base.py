"""The interface of a guard."""

from collections.abc import Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from keepstep._config import Request
from keepstep._engines.topology import Topology
from keepstep._step import Host, Result, Runner, Step


class Guard:
    """One protection. It puts all that it installs on `cleanup`, or on the runner's.

    A hook may raise UnsupportedError. The guard then stops the job if it was named, or else switches off.
    """

    communicates = False  # whether it needs the ranks connected
    runs_steps = False  # whether it needs the batches run as Steps
    part = ""  # its key in the checkpoint's `keepstep` entry

    def __init__(self, host: Host, requests: Mapping[str, Request]) -> None:
        self.host, self.requests, self.cleanup = host, requests, ExitStack()
        _, options, self.origin = requests[type(self).__name__]
        self.options = SimpleNamespace(**options or {})
        self.set_up()

    def set_up(self) -> None:
        """The session has begun. The model may still be incomplete."""

    def before_sharding_children(self) -> None:
        """The trainer is about to shard each child of the model on its own, so they must share nothing."""

    def model_ready(self) -> None:
        """The model is complete and has its optimizers."""

    def engine_ready(self) -> None:
        """The engine has taken the model, for training or evaluation."""

    def connected(self, coordinator: Any) -> None:
        """The ranks have a GroupCoordinator. One process has none."""

    def check(self, topology: Topology, is_training: bool) -> None:
        """Before a loop, for a guard that `communicates`."""

    def loop_started(self, runner: Runner) -> None:
        """On all ranks, if any guard `communicates`."""

    def before_batch(self, step: Step) -> None:
        """On all ranks, before a training batch that is run as a Step."""

    def after_batch(self, result: Result) -> None:
        """On all ranks, when that batch has its gradient, and before the optimizer steps."""

    def before_forward(self) -> None:
        """A training pass is next."""

    def after_backward(self) -> None:
        """A backward pass has ended."""

    def batch_ended(self) -> None:
        """On all ranks after each training batch, also on one that had none."""

    def before_syncing(self, name: str) -> None:
        """The ranks are about to reduce a logged value."""

    def before_saving(self) -> None:
        """On all ranks, before the trainer writes a checkpoint."""

    def before_train_mode(self) -> None:
        """The trainer is about to call `train()` on the whole model."""

    def after_train_mode(self) -> None:
        """The trainer has called `train()` on the whole model."""

    def training_ended(self) -> None:
        """No training step remains."""

    def release_model(self) -> None:
        """The model is the user's again, although the session goes on."""

    def loop_ended(self) -> None:
        """On all ranks, unless an exception ends the loop."""

    def save(self, checkpoint: dict[str, Any]) -> Any:
        """Its `part`, in types that load with `weights_only`. Anything false is left out."""

    def is_whole(self, state: Any, checkpoint: dict[str, Any]) -> bool:
        return True

    def load(self, state: Any, checkpoint: dict[str, Any]) -> None:
        """`state` is None if its `part` is missing or damaged."""
