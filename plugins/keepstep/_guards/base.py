"""The interface of a guard."""

from collections.abc import Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

from keepstep._config import Request
from keepstep._distributed import GroupCoordinator
from keepstep._engines.topology import Topology
from keepstep._remedies import Ladder
from keepstep._step import Host, LoopSetup, PassRunner, Result, Runner, Step, Window


class Checkpoint(NamedTuple):
    """What a guard may know of the trainer's checkpoint that is being saved or loaded."""

    # Whether it keeps each rank's place in the data. Saving that is collective, and nothing else is.
    has_position: bool = True
    # The list in which the trainer keeps the state of each of its stateful loaders, if it has one.
    loader_states: list[object] | None = None


class Guard:
    """One protection. It enters all that it installs on its `cleanup`, or on that of a loop.

    Any hook may raise UnsupportedError. The guard then stops the job if the user has asked for it by name,
    and otherwise switches off with a warning.
    """

    # Whether it needs the ranks connected, and whether it needs the batches run as Steps.
    communicates = False
    runs_steps = False
    # Its key in the checkpoint's `keepstep` entry.
    part = ""

    def __init__(self, host: Host, requests: Mapping[str, Request]) -> None:
        self.host = host
        self.requests = requests
        self.cleanup = ExitStack()
        request = requests[type(self).__name__]
        self.origin = request.origin
        self.options = SimpleNamespace(**request.options or {})
        self.set_up()

    # The session calls these itself.

    def set_up(self) -> None:
        """Is called when the session begins. The model may still be incomplete."""

    def connected(self, coordinator: GroupCoordinator) -> None:
        """Is called once the ranks can talk to each other, so never in a job of one process."""

    def check(self, topology: Topology, is_training: bool) -> None:
        """Raises UnsupportedError before a loop, if a guard that `communicates` cannot serve the engine."""

    def ladder(self) -> Ladder | None:
        """Returns the remedies for out-of-memory, if this guard provides them."""
        return None

    def pass_runner(self, setup: LoopSetup) -> PassRunner | None:
        """Returns what runs the passes of a loop that is about to start, if this guard provides that."""
        return None

    def loop_started(self, runner: Runner) -> None:
        """Is called on all ranks, if any guard `communicates`."""

    def before_batch(self, step: Step) -> None:
        """Is called on all ranks before a training batch that is run as a Step."""

    def after_batch(self, result: Result) -> None:
        """Is called on all ranks when that batch has its gradient, before the optimizer steps."""

    def allows_update(self, window: Window) -> bool:
        """Returns False to keep the optimizer from stepping. The answer must be the same on all ranks."""
        return True

    def loop_ended(self) -> None:
        """Is called on all ranks, unless an exception ends the loop."""

    def save(self, checkpoint: Checkpoint | None) -> object:
        """Returns its `part`, in types that load with `weights_only`, or None to leave an earlier job's.

        An empty part is not stored.
        With no `checkpoint`, the part is only remembered for the model's next job in this process.
        """

    def is_whole(self, state: object, checkpoint: Checkpoint) -> bool:
        """Tells whether a stored `part` has the form that `save` gives it."""
        return True

    def load(self, state: Any, checkpoint: Checkpoint | None) -> None:
        """Takes a `part` that is whole, or None if it is missing or damaged."""

    # An adapter has these called by emitting the `Event` of the same name, which says when that is.

    def before_sharding_children(self) -> None: ...

    def model_ready(self) -> None: ...

    def engine_ready(self) -> None: ...

    def microbatch_size_resumed(self, configured: int, saved: int) -> None: ...

    def before_start_hook(self) -> None: ...

    def after_start_hook(self) -> None: ...

    def before_train_mode(self) -> None: ...

    def after_train_mode(self) -> None: ...

    def batch_started(self) -> None: ...

    def trainers_attempt_started(self) -> None: ...

    def before_forward(self) -> None: ...

    def after_backward(self) -> None: ...

    def batch_ended(self) -> None: ...

    def before_saving(self) -> None: ...

    def weights_loaded(self) -> None: ...

    def training_ended(self) -> None: ...

    def release_model(self) -> None: ...
