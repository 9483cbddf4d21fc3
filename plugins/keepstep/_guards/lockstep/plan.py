"""The order of events that all ranks follow between two meetings, and how it is learnt. No communication."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from keepstep._engines.stand_in import Event
from keepstep._report import fingerprint

# A loop that runs longer, as in generation, goes through the plan again instead of making it grow.
_MOST_REPEATS = 4
_FORGET_AFTER = 64  # passes in which no rank needed an event


class Plan:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.surprises = 0  # passes in a row that it did not predict
        self.replace(events)

    def replace(self, events: Iterable[Event]) -> None:
        self.events = list(events)
        self._positions: dict[Event, list[int]] = {}
        for position, event in enumerate(self.events):
            self._positions.setdefault(event, []).append(position)
        self._first: dict[int, int] | None = None
        self._passes = self._needed = 0  # since the last pruning. `_needed` has a bit for each position.

    def find(self, event: Event, start: int) -> int | None:
        positions = self._positions.get(event, [])
        index = bisect_left(positions, start)
        return positions[index] if index < len(positions) else None

    def first_position(self, event_fingerprint: int) -> int | None:
        if self._first is None:
            self._first = {fingerprint(event): positions[0] for event, positions in self._positions.items()}
        return self._first.get(event_fingerprint)

    def with_path(self, path: Sequence[Event], order: Callable[[Event], int]) -> list[Event]:
        """The events, with those inserted that a rank on this path would not have found."""
        merged: list[Event] = []
        inserted: Counter[Event] = Counter()
        cursor = 0
        for event in path:
            found = self.find(event, cursor)
            if found is not None:
                merged += self.events[cursor : found + 1]
                cursor = found + 1
            elif len(self._positions.get(event, ())) + inserted[event] < _MOST_REPEATS:
                # Past the layers that this rank skipped on its way here, so that layers stay in order.
                is_new = event not in self._positions and not inserted[event]
                while is_new and cursor < len(self.events) and order(self.events[cursor]) < order(event):
                    merged.append(self.events[cursor])
                    cursor += 1
                merged.append(event)
                inserted[event] += 1
        return merged + self.events[cursor:]

    def note_needed(self, mask: int) -> None:
        self._needed |= mask
        self._passes += 1
        if self._passes == _FORGET_AFTER:
            self.replace([event for place, event in enumerate(self.events) if self._needed >> place & 1])
