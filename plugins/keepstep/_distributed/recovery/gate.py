"""Keeps a rank from starting collectives that a failed peer will never join."""

import enum
from collections.abc import Mapping

from keepstep._distributed.log.collectives import GroupId


class Abandoned(Exception):
    """Unwinds a rank's attempt because a peer has failed in it. The user never sees this exception."""


class Stopped(Exception):
    """Unwinds a rank's run because a peer has failed for good. `Stop.error_for` gives that failure."""

    def __str__(self) -> str:
        """A script sees this exception if keepstep only looks on."""
        return "keepstep has stopped the job. Its log and HangReport's file say why."


class _State(enum.Enum):
    OPEN = enum.auto()
    FROZEN = enum.auto()  # The attempt is being abandoned. Only this state can lead back to OPEN.
    LIMITED = enum.auto()  # The run is ending, and this rank may only catch up with the one that failed.
    SHUT = enum.auto()  # The groups are aborted, or are about to be.


class Gate:
    """Every collective passes it before it is recorded. In a healthy run it is open, and is not even called.

    The mailbox's listener closes it while the main thread runs on. Every caller holds the log's lock, so no
    collective can slip in between closing the gate and reading the log's counts.
    """

    def __init__(self) -> None:
        self.is_open = True  # Every collective reads this, so it is a field and not a property.
        self._state = _State.OPEN
        self._limits: Mapping[GroupId, int] = {}

    def admit(self, group_id: GroupId, number: int) -> None:
        """Raises unless the collective with this number may be issued in this group."""
        if self._state is _State.FROZEN:
            raise Abandoned
        if self._state is _State.SHUT:
            raise Stopped
        if self._state is _State.LIMITED:
            if group_id in self._limits:
                if number > self._limits[group_id]:
                    raise Stopped
            elif group_id.pair:
                # The failed rank lists only pairs that it has used, so it may be the other end of this one.
                raise Stopped

    def freeze(self) -> None:
        """Refuses every collective until `thaw`."""
        if self._state is _State.OPEN:
            self._enter(_State.FROZEN)

    def thaw(self) -> None:
        if self._state is _State.FROZEN:
            self._enter(_State.OPEN)

    def limit(self, counts: Mapping[GroupId, int]) -> None:
        """Refuses, for good, every collective beyond the given count of its group."""
        self._limits = counts
        if self._state is not _State.SHUT:
            self._enter(_State.LIMITED)

    def shut(self) -> None:
        """Refuses every collective, for good."""
        self._enter(_State.SHUT)

    def _enter(self, state: _State) -> None:
        self._state = state
        self.is_open = state is _State.OPEN
