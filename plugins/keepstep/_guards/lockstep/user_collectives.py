"""The collectives that the user's own code issues during one pass.

A rank can stand in for an engine's collective, whose contents it knows, but not for one of the user's. So
all ranks meet before each of those, and must have come there for the same purpose.
"""

from collections.abc import Iterable

from keepstep._distributed.c10d.operators import OPERATORS
from keepstep._engines import StandIn
from keepstep._errors import UnsupportedError
from keepstep._frames import calling_line, calling_module
from keepstep._report import listing


class UserCollectives:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        self._last_purpose = ""
        # A collective in backward is usually the mirror of one in forward, where the ranks have compared its
        # module. This counts those that have no such mirror, and the latest one's line is kept for the error.
        self._unpaired = 0
        self._unpaired_line = ""

    def purpose_of(self, operator: str, is_backward: bool) -> str | None:
        """Returns what the ranks meet for before this collective, or None if they need not meet again."""
        is_point_to_point = operator in ("send", "recv_")
        label = OPERATORS[operator].label
        if is_point_to_point:
            label = "send or recv"
        if is_backward:
            # No module's call is on the stack in backward.
            purpose = f"{label} in backward{self._stand_in.progress()}"
        else:
            purpose = f"{label} in {calling_module(self._stand_in.names)}, forward"
        # Ranks differ in how many sends and receives they make, so they meet only before the first.
        if is_point_to_point and purpose == self._last_purpose:
            return None
        self._last_purpose = purpose

        if not is_backward:
            self._unpaired -= 1
            return purpose
        self._unpaired += 1
        if self._unpaired > 0:
            self._unpaired_line = calling_line()
        return purpose

    def refuse_unpaired(self, diverging: Iterable[str]) -> None:
        """Where the ranks have diverged, an unpaired collective may have mixed two modules' data."""
        if self._unpaired > 0:
            raise UnsupportedError(
                f"Lockstep cannot tell if the {self._last_purpose}, at {self._unpaired_line}, is that of "
                f"one module on all ranks. They diverged at {listing(sorted(diverging))}."
            )
