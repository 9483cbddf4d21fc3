"""A session's connection to the other ranks."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from keepstep._config import Origin, Request
from keepstep._distributed import Coordinator, GroupCoordinator, Handshake, Phase, Unreachable, connect
from keepstep._errors import ConfigurationError
from keepstep._guards import HangReport
from keepstep._report import warn
from keepstep._session.guards import Guards
from keepstep._step import Host
from keepstep._unsaveable import refuse_to_save


class Ranks:
    """An adapter may use `connect`, `any`, `require_same` and `were_aborted`. The rest is the session's."""

    def __init__(self, host: Host, guards: Guards) -> None:
        self.coordinator: Coordinator | None = None
        # Closing it disconnects. An exception that leaves it on one rank is raised on all.
        self.connection = ExitStack()
        # Whether the process groups were destroyed to release a stuck rank. Any collective now fails.
        self.were_aborted = False
        self._host = host
        self._guards = guards
        self._handshake: Handshake | None = None

    def announce(self, requests: Mapping[str, Request]) -> None:
        """Tells the peers which guards this rank runs, without waiting for them."""
        if self._host.spec.world_size > 1 and any(guard.communicates for guard in self._guards):
            self._handshake = Handshake(requests)

    def connect(self, patience: float = 120) -> None:
        """From here on, one rank's exception reaches all. Peers get `patience` seconds to turn up.

        `Session.loop` connects by itself. This is for a trainer that runs collectives before its loop.
        """
        handshake = self._handshake
        self._handshake = None
        if handshake:
            handshake.verify(patience)
        if not any(guard.communicates for guard in self._guards):
            return
        try:
            coordinator = self.connection.enter_context(
                connect(self._host.device(), self._host.spec.world_size)
            )
        except Unreachable as failure:
            self._go_on_without_votes(failure)
            return
        self.coordinator = coordinator
        self.connection.callback(self._forget_coordinator)
        if isinstance(coordinator, GroupCoordinator):
            # An abort leaves gathered weights unfinished, and a save on the way out must not keep them.
            coordinator.stop.before_abort.append(lambda: refuse_to_save(self._host.wrapped()))
            self._guards.call("connected", coordinator)

    def _forget_coordinator(self) -> None:
        self.coordinator = None

    def _go_on_without_votes(self, failure: Unreachable) -> None:
        voting = [guard for guard in self._guards if guard.communicates]
        problem = (
            f"keepstep's ranks talk through gloo, which {failure}\n"
            "Set GLOO_SOCKET_IFNAME to a network interface through which all hosts reach each other."
        )
        for guard in voting:
            if guard.origin is Origin.NAMED:
                raise ConfigurationError(f"{type(guard).__name__} cannot run: {problem}") from None
        for guard in voting:
            self._guards.switch_off(guard)
        if not failure.is_repeated:
            names = ", ".join(type(guard).__name__ for guard in voting)
            warn(f"The job goes on without {names}, and without all checks that compare ranks: {problem}")

    def any(self, flag: bool) -> bool:
        """Tells whether the flag is set on any rank. The ranks must be connected. Collective."""
        assert self.coordinator is not None
        return self.coordinator.any(flag)

    def require_same(self, flags: Mapping[str, bool], advice: Callable[[], str]) -> None:
        """Raises on all ranks if they differ in flags on which the trainer will branch. Collective."""
        if report := self._guards.find(HangReport):
            report.compare(flags, advice)

    def disconnect(self, error: BaseException | None) -> None:
        """With an error, it tells all ranks of that, and raises the form of it that they share."""
        coordinator = self.coordinator
        try:
            if error is None:
                self.connection.close()
            else:
                self.connection.__exit__(type(error), error, error.__traceback__)
        finally:
            if isinstance(coordinator, GroupCoordinator):
                self.were_aborted = coordinator.stop.phase is Phase.ABORTED
