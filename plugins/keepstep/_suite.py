"""The guards of one run, and the events that adapters send them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from keepstep._errors import UnsupportedError
from keepstep._report import warn
from keepstep._settings import Origin, Request


@dataclass
class Run:
    """What a guard may know of the job. Engines wrap the model late, so two fields are getters."""

    model: nn.Module
    wrapped: Callable[[], nn.Module]
    optimizers: Callable[[], Sequence[Any]]


class Guard:
    """One protection. All that it installs goes on `cleanup`."""

    def __init__(self, run: Run, origin: Origin) -> None:
        self.run = run
        self.origin = origin
        self.cleanup = ExitStack()

    def model_ready(self) -> None:
        """The model is complete and has its optimizers. Sent before the first step."""

    def before_forward(self) -> None:
        """A training forward pass is next."""

    def after_backward(self) -> None:
        """A backward pass has ended."""


GuardT = TypeVar("GuardT", bound=Guard)


class Suite:
    """Builds the guards that were asked for, in the order of `factories`, and relays events."""

    def __init__(
        self, run: Run, requests: Mapping[str, Request], factories: Mapping[str, Callable[..., Guard]]
    ) -> None:
        self._guards: dict[str, Guard] = {}
        try:
            for name, factory in factories.items():
                if (request := requests.get(name)) is None:
                    continue
                try:
                    self._guards[name] = factory(run, request.origin, **(request.options or {}))
                except UnsupportedError as error:
                    _refuse(name, request.origin, error)
        except BaseException:
            self.close()
            raise

    def find(self, kind: type[GuardT]) -> GuardT | None:
        return next((guard for guard in self._guards.values() if isinstance(guard, kind)), None)

    def model_ready(self) -> None:
        for name, guard in list(self._guards.items()):
            try:
                guard.model_ready()
            except UnsupportedError as error:
                self._guards.pop(name).cleanup.close()
                _refuse(name, guard.origin, error)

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
