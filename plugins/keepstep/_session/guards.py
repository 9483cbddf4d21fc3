"""The guards that are switched on for a job."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import methodcaller
from typing import TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from keepstep._config import Origin, Request
from keepstep._engines.topology import Topology
from keepstep._errors import UnsupportedError
from keepstep._guards import ExactResume, Guard
from keepstep._report import say_on, warn
from keepstep._step import Host

GuardT = TypeVar("GuardT", bound=Guard)

# The guards that were last announced for each model, so that an evaluation after training adds no line.
_announced: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


class Guards:
    """A guard never runs half-working. If it cannot serve the job, it stops the job or switches off."""

    def __init__(self, host: Host, on_change: Callable[[], None]) -> None:
        self._host = host
        self._on_change = on_change
        self._guards: list[Guard] = []

    def __iter__(self) -> Iterator[Guard]:
        return iter(self._guards)

    def create(self, kinds: Sequence[type[Guard]], requests: Mapping[str, Request]) -> None:
        for kind in kinds:
            if kind.__name__ in requests:
                self._guards.append(kind(self._host, requests))
        self._on_change()

    def find(self, kind: type[GuardT]) -> GuardT | None:
        for guard in self._guards:
            if isinstance(guard, kind):
                return guard
        return None

    def call(self, hook: str, *args: object) -> None:
        """Calls the hook of that name on each guard."""
        self.for_each(methodcaller(hook, *args))

    def for_each(self, call: Callable[[Guard], object]) -> None:
        for guard in self._guards:
            try:
                call(guard)
            except UnsupportedError as error:
                self.switch_off(guard)
                if guard.origin is Origin.NAMED:
                    raise UnsupportedError(f"{type(guard).__name__} cannot run: {error}") from error
                warn(f"{type(guard).__name__} is off: {error}")

    def switch_off(self, guard: Guard) -> None:
        # The list is replaced, because a caller may be iterating over it.
        self._guards = [other for other in self._guards if other is not guard]
        self._on_change()
        guard.cleanup.close()

    def check_trainer(self) -> None:
        """Turns away the guards that cannot work with the trainer as it is set up."""

        def check(guard: Guard) -> None:
            if guard.communicates or isinstance(guard, ExactResume):
                self._host.check(for_steps=guard.runs_steps)

        self.for_each(check)

    def check_engine(self, is_training: bool) -> None:
        """Turns away the guards that cannot work with the engine."""
        # Finding the topology may raise UnsupportedError too, which each guard that needs it must meet.
        topology = functools.cache(lambda: Topology(self._host.wrapped()))

        def check(guard: Guard) -> None:
            if guard.communicates:
                guard.check(topology(), is_training)

        self.for_each(check)

    def announce(self) -> None:
        """Says in one line which guards are on. A user who has only installed keepstep is not told."""
        if all(guard.origin is Origin.INSTALLED for guard in self._guards):
            return
        names = sorted(type(guard).__name__ for guard in self._guards)
        if _announced.get(self._host.model) != names:
            _announced[self._host.model] = names
            say_on(", ".join(names))

    def clear(self) -> None:
        self._guards = []
        self._on_change()
