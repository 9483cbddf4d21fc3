"""The guards of one run, and the events that adapters send them."""

import functools
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from keepstep._distributed.coordinator import Coordinator, GroupCoordinator, connect
from keepstep._distributed.handshake import Handshake
from keepstep._engines.base import Engine
from keepstep._engines.choice import find_engine
from keepstep._errors import UnsupportedError
from keepstep._patching import replaced
from keepstep._report import say, warn
from keepstep._settings import Origin, Request
from keepstep._step import statistics
from keepstep._step.sizing import Size, Splitter
from keepstep._step.stepper import Stepper
from keepstep._tree import watching_registrations


@dataclass
class Run:
    """What a guard may know of the job. Engines wrap the model late, so some fields are getters."""

    model: nn.Module
    wrapped: Callable[[], nn.Module]
    optimizers: Callable[[], Sequence[Any]]
    world: int = 1
    step: Callable[[], int] = int
    directory: str = "."
    requested: frozenset[str] = frozenset()  # the names of the guards, also of those that were refused


@dataclass
class Stage:
    """One run of a trainer's loop, with the ranks connect and the model wrapped."""

    coordinator: Coordinator
    engine: Engine
    stepper: Stepper
    training: bool
    cleanup: ExitStack
    # AutoMicrobatch replaces these. Without it, batches stay whole.
    splitter: Splitter = field(default_factory=Splitter)
    sizes: dict[str, Size] = field(default_factory=lambda: defaultdict(lambda: Size(can_shrink=False)))
    runs_steps: bool = False  # whether the adapter is to put its steps on the stepper

    def hold_sigterm(self) -> None:
        """Until `deliver_signals`, or the end of the stage."""
        if self.coordinator.size > 1:
            self.coordinator.signals.hold([signal.SIGTERM])
            self.cleanup.push(self.coordinator.signals.release)

    def deliver_signals(self) -> None:
        """After a batch, runs the handlers of the signals that any rank has received. Collective."""
        if not self.runs_steps:  # otherwise the batch's own votes have carried them
            self.coordinator.exchange([])
        self.coordinator.signals.deliver()


class Guard:
    """One protection. All that it installs goes on `cleanup`, or on the stage's."""

    communicates = False

    def __init__(self, run: Run, origin: Origin) -> None:
        self.run = run
        self.origin = origin
        self.cleanup = ExitStack()

    def model_ready(self) -> None:
        """The model is complete and has its optimizers. Sent before the first step."""

    def connected(self, coordinator: GroupCoordinator, cleanup: ExitStack) -> None:
        """Sent if there are several ranks, and any guard needs a coordinator."""

    def engine_ready(self) -> None:
        """The engine has taken the model, for training or evaluation."""

    def check(self, engine: Engine, training: bool) -> None:
        """Raises UnsupportedError if the guard cannot work in the stage that is about to start."""

    def stage_started(self, stage: Stage) -> None:
        """Sent on all ranks, if any guard needs a coordinator."""

    def stage_ended(self) -> None:
        """Sent on all ranks, unless an exception ends the stage."""

    def before_forward(self) -> None:
        """A training forward pass is next."""

    def after_backward(self) -> None:
        """A backward pass has ended."""

    def batch_ended(self) -> None:
        """Sent on all ranks after each training batch, also on one that had none."""


GuardT = TypeVar("GuardT", bound=Guard)


class Suite:
    """Builds the guards that were asked for, in the order of `factories`, and relays events."""

    def __init__(
        self, run: Run, requests: Mapping[str, Request], factories: Mapping[str, Callable[..., Guard]]
    ) -> None:
        self.run, run.requested = run, frozenset(requests)
        self.coordinator: Coordinator | None = None
        self._guards: dict[str, Guard] = {}
        self._stage: Stage | None = None
        self._logged: dict[str, float] = {}
        try:
            for name, factory in factories.items():
                if (request := requests.get(name)) is None:
                    continue
                try:
                    self._guards[name] = factory(run, request.origin, **(request.options or {}))
                except UnsupportedError as error:
                    _refuse(name, request.origin, error)
            self._handshake = Handshake(requests) if run.world > 1 and self.communicates() else None
        except BaseException:
            self.close()
            raise

    def find(self, kind: type[GuardT]) -> GuardT | None:
        return next((guard for guard in self._guards.values() if isinstance(guard, kind)), None)

    def model_ready(self) -> None:
        self.check(lambda guard: guard.model_ready())

    def engine_ready(self) -> None:
        self.check(lambda guard: guard.engine_ready())

    def check(self, probe: Callable[[Guard], object]) -> None:
        """Turns away each guard for which `probe` raises UnsupportedError."""
        for name, guard in list(self._guards.items()):
            try:
                probe(guard)
            except UnsupportedError as error:
                self._guards.pop(name).cleanup.close()
                _refuse(name, guard.origin, error)

    def check_engine(self, training: bool) -> None:
        """Turns away the guards that cannot work with the engine as it is now."""
        engine = functools.cache(lambda: find_engine(self.run.wrapped()))
        self.check(lambda guard: guard.check(engine(), training) if guard.communicates else None)

    def communicates(self) -> bool:
        return any(guard.communicates for guard in self._guards.values())

    @contextmanager
    def connect(self, device: torch.device, patience: float) -> Iterator[None]:
        """Around all that the ranks do together. Peers get `patience` seconds to announce themselves."""
        handshake, self._handshake = self._handshake, None
        if handshake:
            handshake.verify(patience)
        if not self.communicates():
            yield
            return
        with ExitStack() as cleanup, connect(device, self.run.world) as coordinator:
            cleanup.enter_context(replaced(self, "coordinator", coordinator))
            if isinstance(coordinator, GroupCoordinator):
                self.check(lambda guard: guard.connected(coordinator, cleanup))
            yield

    @contextmanager
    def stage(self, training: bool) -> Iterator[Stage | None]:
        """Around a trainer's loop, inside `connect`. Gives None if no guard needs a coordinator."""
        self.check_engine(training)
        if not (self.coordinator and self.communicates()):
            yield None
            return
        with ExitStack() as cleanup:
            engine = find_engine(self.run.wrapped())
            stage = Stage(
                self.coordinator, engine, Stepper(self.coordinator, engine, self.run.model), training, cleanup
            )
            cleanup.enter_context(replaced(self, "_stage", stage))
            cleanup.enter_context(watching_registrations())
            for guard in self._guards.values():
                guard.stage_started(stage)
            yield stage
            stage.coordinator.end_together()
            for guard in self._guards.values():
                guard.stage_ended()
            stage.coordinator.exchange([])
            stage.coordinator.signals.deliver()
        if lines := statistics.summary(stage.stepper, stage.sizes):
            say("\n  ".join(["In this run:", *lines]))

    def batch_ended(self) -> None:
        for guard in self._guards.values():
            guard.batch_ended()

    def new_metrics(self) -> dict[str, float]:
        """What the guards have done, for the trainer's logger. Empty if that has not changed."""
        stage = self._stage
        found = statistics.metrics(stage.stepper, stage.sizes, bool(self._logged)) if stage else {}
        is_new, self._logged = found != self._logged, found
        return found if is_new else {}

    def before_forward(self) -> None:
        for guard in self._guards.values():
            guard.before_forward()

    def after_backward(self) -> None:
        for guard in self._guards.values():
            guard.after_backward()

    def close(self) -> None:
        with ExitStack() as stack:
            for guard in self._guards.values():
                stack.push(guard.cleanup)
            self._guards = {}


def _refuse(name: str, origin: Origin, error: UnsupportedError) -> None:
    """A guard never runs half-working: it raises if it was named, and otherwise switches off."""
    if origin is Origin.NAMED:
        raise UnsupportedError(f"{name} cannot run: {error}") from error
    warn(f"{name} is off: {error}")
