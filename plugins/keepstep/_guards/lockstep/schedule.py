"""The order of events that all ranks follow between two meetings, and how it is learnt.

Nothing here communicates. Every rank makes the same calls, and so holds the same schedule.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from keepstep._engines.stand_in import Event
from keepstep._report import fingerprint

# A loop that runs longer, as in generation, goes through the schedule again and does not make it grow.
_MOST_REPEATS = 4
# An event leaves the schedule if no rank has needed it in so many passes.
_FORGET_AFTER = 64


class Schedule:
    """A list of events, in which one may occur several times. A *path* is the events that one rank needs."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: list[Event] = []
        self.mispredictions = 0  # counts the passes in a row that have not followed it
        self._positions: dict[Event, list[int]] = {}
        self._first_by_fingerprint: dict[int, int] | None = None  # made on first use, as hashing is slow
        self._passes = 0  # since the events last changed
        self._needed = 0  # a bit for each position that some rank has needed in those passes
        self.replace(events)

    def replace(self, events: Iterable[Event]) -> None:
        """Makes a new list of `events`, so that whoever is reading the old one can go on."""
        self.events = list(events)
        self._positions = {}
        for position, event in enumerate(self.events):
            self._positions.setdefault(event, []).append(position)
        self._first_by_fingerprint = None
        self._passes = 0
        self._needed = 0

    def find(self, event: Event, start: int) -> int | None:
        """Returns the event's first position from `start` on."""
        positions = self._positions.get(event, [])
        index = bisect_left(positions, start)
        if index == len(positions):
            return None
        return positions[index]

    def first_position(self, event_fingerprint: int) -> int | None:
        """Finds an event of which a peer has sent only the fingerprint."""
        if self._first_by_fingerprint is None:
            self._first_by_fingerprint = {
                fingerprint(event): positions[0] for event, positions in self._positions.items()
            }
        return self._first_by_fingerprint.get(event_fingerprint)

    def with_path(self, path: Sequence[Event], order: Callable[[Event], int]) -> list[Event]:
        """Returns the events, with those inserted that a rank on this path would not have found ahead."""
        merged: list[Event] = []
        inserted: Counter[Event] = Counter()
        cursor = 0
        for event in path:
            found = self.find(event, cursor)
            if found is not None:
                merged += self.events[cursor : found + 1]
                cursor = found + 1
                continue
            occurrences = len(self._positions.get(event, ())) + inserted[event]
            if occurrences >= _MOST_REPEATS:
                continue
            if occurrences == 0:
                # A new event goes after the layers that the rank has skipped on its way, so that the layers
                # stay in order for a rank that runs them all.
                while cursor < len(self.events) and order(self.events[cursor]) < order(event):
                    merged.append(self.events[cursor])
                    cursor += 1
            merged.append(event)
            inserted[event] += 1
        return merged + self.events[cursor:]

    def note_needed(self, positions: int) -> None:
        """Takes a bit for each position that some rank has needed in a pass, and drops unused events."""
        self._needed |= positions
        self._passes += 1
        if self._passes == _FORGET_AFTER:
            self.replace(event for position, event in enumerate(self.events) if self._needed >> position & 1)
