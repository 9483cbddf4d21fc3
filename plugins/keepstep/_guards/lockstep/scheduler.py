"""Makes all ranks execute one sequence of events, whichever of them each rank needs itself.

Ranks follow a shared schedule with no vote, and serve the events that they skip. A rank that needs an event
which is not ahead of it serves to the end of the schedule, where all ranks *meet*, and asks for it there. A
meeting ends when no rank asks for anything. That takes one vote if the schedule was enough.

While the engine is not managed, the schedule is simply the path that all ranks took last time. Once it is
managed, the schedule merges the paths of different ranks.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from keepstep._distributed import Coordinator, VoteResult
from keepstep._engines.stand_in import REDUCE, USE, Event, StandIn, bits
from keepstep._errors import UnsupportedError
from keepstep._guards.lockstep.schedule import Schedule
from keepstep._report import fingerprint, rank_table

# One meeting learns from at most so many ranks' paths, since sharing each takes a vote.
_MOST_PATHS = 4
# After more wrong predictions in a row than this, even ranks that agree are better off with a managed engine.
_MOST_MISPREDICTIONS = 2


class _Message(NamedTuple):
    """What a rank says in a vote. It either asks for an event, or has come to the meeting."""

    request: tuple[int, int] | None  # the order and the fingerprint of the event that it asks for
    purpose: str = ""
    novelty: int = 0  # a fingerprint of what its path adds to the schedule, or 0 for nothing
    yes: bool = False


class Meeting(NamedTuple):
    """What all ranks know after a meeting."""

    first_ranks: dict[bool, int]  # the lowest rank that has said yes, and the lowest that has said no
    sums: Sequence[int]
    some: int  # the bits of the mask that any rank has set
    every: int  # the bits that all have set
    diverged: bool  # whether ranks needed different events
    is_regular: bool  # whether all ranks needed the whole schedule, and nothing else


class _Verdict(NamedTuple):
    """How the ranks' paths compare, as in `Meeting`."""

    diverged: bool
    is_regular: bool


class Scheduler:
    """One rank's progress through the schedules. A *stretch* is the part of a pass up to the next meeting."""

    def __init__(self, coordinator: Coordinator, stand_in: StandIn) -> None:
        self._coordinator = coordinator
        self._stand_in = stand_in
        self.served = 0  # counts the events that this rank has joined only for its peers
        # The caller reads and clears these two after each pass.
        self.diverging: set[str] = set()  # the names of the modules at which paths have differed
        self.is_unpredictable = False
        # These three are the same on all ranks.
        self._schedules: dict[Hashable, Schedule] = {}  # by kind of stretch and variant
        self._latest: dict[Hashable, Schedule] = {}  # by kind of stretch
        self._events_by_fingerprint: dict[int, Event] = {}
        # The remaining fields describe the stretch in progress.
        self._schedule = Schedule()
        self._events = self._schedule.events
        self._backward = False
        self._cursor = 0  # the position of the next event
        self._path: list[Event] = []
        self._needed: list[int] = []  # the positions at which the path has found its events
        self._fetched: dict[int, object] = {}  # prefetched weights, by position
        self._has_deviated = False  # whether the path differs from the schedule
        self._had_request = False  # from any rank

    def forget(self) -> None:
        """Drops all that has been learnt. All ranks call it after a failed attempt."""
        self.diverging = set()
        self.is_unpredictable = False
        self._schedules = {}
        self._latest = {}
        self._events_by_fingerprint = {}
        self._fetched = {}

    def begin(self, kind: Hashable, variant: Hashable, backward: bool) -> None:
        """Starts a stretch. A new variant starts from a copy of the latest schedule of its kind."""
        kind = (kind, self._stand_in.is_managed)
        schedule = self._schedules.get((kind, variant))
        if schedule is None:
            schedule = Schedule(self._latest.get(kind, Schedule()).events)
            self._schedules[kind, variant] = schedule
        self._latest[kind] = schedule
        self._schedule = schedule
        self._events = schedule.events
        self._backward = backward
        self._cursor = 0
        self._path = []
        self._needed = []
        self._fetched = {}
        self._has_deviated = False
        self._had_request = False

    # Following the schedule.

    def need(self, event: Event) -> object:
        """Returns when all ranks are at this event. For a USE, it returns the fetched weights."""
        self._path.append(event)
        position: int | None = self._cursor
        if self._cursor >= len(self._events) or self._events[self._cursor] != event:
            position = self._reach(event)
        if position is not None:
            self._cursor = position + 1
            self._needed.append(position)
        if event.kind != USE:
            return None
        if position is None:
            return self._stand_in.fetch([event])[0]
        return self._take(position)

    def _reach(self, event: Event) -> int | None:
        """Serves up to the event. Returns its position, or None if it was granted outside the schedule."""
        self._has_deviated = True
        while (position := self._schedule.find(event, self._cursor)) is None:
            self._serve_until(len(self._events))
            messages, _ = self._vote(_Message(request=(self._order(event), fingerprint(event))))
            if self._grant(messages, event):
                return None
        self._serve_until(position)
        return position

    def _serve_until(self, end: int) -> None:
        while self._cursor < end:
            position = self._cursor
            self._cursor += 1
            self._has_deviated = True
            self.served += 1
            event = self._events[position]
            if event.kind == USE:
                self._stand_in.drop(self._take(position))
            else:
                self._stand_in.serve(event)

    def _take(self, position: int) -> object:
        """Returns the weights for a USE. All ranks fetch the same ones at the same points, wanted or not."""
        if position not in self._fetched:
            self._fetch_from(position)
        fetched = self._fetched.pop(position)
        if not self._fetched and (self._backward or self._stand_in.prefetches_in_forward):
            self._fetch_from(position + 1)
        return fetched

    def _fetch_from(self, start: int) -> None:
        """Fetches for the first USE from `start` on, and for as many more as fit in the budget."""
        positions: list[int] = []
        room = self._stand_in.prefetch_budget
        for position in range(start, len(self._events)):
            event = self._events[position]
            if event.kind != USE:
                continue
            room -= self._stand_in.size(event)
            if positions and room < 0:
                break
            positions.append(position)
        if positions:
            fetched = self._stand_in.fetch([self._events[position] for position in positions])
            self._fetched.update(zip(positions, fetched, strict=True))

    # Asking for events that the schedule lacks.

    def _order(self, event: Event) -> int:
        """It is lowest for the event that a rank on the usual path comes to first."""
        if not self._backward:
            return event.place
        # Backward starts at the last module, and gathers a module's weights before it reduces their gradient.
        return -2 * event.place + int(event.kind == REDUCE)

    def _vote(
        self, message: _Message, sums: Sequence[int] = (), mask: int = 0
    ) -> tuple[dict[_Message, int], VoteResult]:
        """Returns each distinct message with the lowest rank that has sent it, and the whole result."""
        result = self._coordinator.vote(tuple(message), sums, mask, kind="meeting")
        return {_Message(*fields): rank for fields, rank in result.firsts().items()}, result

    def _grant(self, messages: Mapping[_Message, int], own: Event | None) -> bool:
        """Acts on the ranks' requests, alike on all. Returns whether it is the turn of this rank's `own`."""
        self._had_request = True
        requests = {message.request for message in messages if message.request is not None}
        if self._stand_in.is_managed:
            positions = {request: self._schedule.first_position(request[1]) for request in requests}
            requests = {request for request, position in positions.items() if position is None}
            if not requests:
                # The schedule has every event, so ranks are in a loop. All go through the schedule again.
                self._cursor = min(position for position in positions.values() if position is not None)
                return False
        _, chosen = min(requests)
        event = self._event_of(chosen, messages, own)
        if own is not None and fingerprint(own) == chosen:
            return True
        self.served += 1
        if event.kind == USE:
            self._stand_in.drop(self._stand_in.fetch([event])[0])
        else:
            self._stand_in.serve(event)
        return False

    def _event_of(self, chosen: int, messages: Mapping[_Message, int], own: Event | None) -> Event:
        """Returns the event that has this fingerprint. It takes a vote if some rank may not know it."""
        if chosen not in self._events_by_fingerprint:
            askers = [rank for each, rank in messages.items() if each.request and each.request[1] == chosen]
            if own is not None and len(askers) == len(messages):
                self._events_by_fingerprint[chosen] = own
            else:
                self._events_by_fingerprint[chosen] = self._coordinator.share(own, askers[0])
        return self._events_by_fingerprint[chosen]

    # Meeting, and learning from the ranks' paths.

    def meet(self, purpose: str, yes: bool, sums: Sequence[int], mask: Callable[[], int]) -> Meeting:
        """Serves the peers until all have come here for the same purpose. Collective.

        The vote carries `yes`, `sums` and `mask()` for the caller. The mask is read anew for each vote,
        because serving may change it.
        """
        # Under a managed engine, the low bits of the vote's mask tell which positions this rank has needed.
        width = 0
        needed = 0
        if self._stand_in.is_managed:
            width = len(self._events)
            needed = sum(1 << position for position in set(self._needed))
        while True:
            self._serve_until(len(self._events))
            own = _Message(None, purpose, self._novelty(), yes)
            messages, result = self._vote(own, sums, mask() << width | needed)
            if all(message.request is None for message in messages):
                break
            self._grant(messages, None)
        if any(message.purpose != purpose for message in messages):
            raise _different_purposes(result)

        first_ranks = {message.yes: rank for message, rank in reversed(messages.items())}
        novelties = {message.novelty: rank for message, rank in messages.items()}
        if self._stand_in.is_managed:
            low_bits = (1 << width) - 1
            verdict = self._learn_managed(novelties, result.some & low_bits, result.every & low_bits)
        else:
            verdict = self._learn_unmanaged(novelties)
        some = result.some >> width
        every = result.every >> width
        return Meeting(first_ranks, result.sums, some, every, verdict.diverged, verdict.is_regular)

    def _novelty(self) -> int:
        """Returns a fingerprint of what the schedule should become for this rank, or 0 if it will do."""
        if not self._stand_in.is_managed:
            if self._has_deviated:
                return fingerprint(self._path)
            return 0
        if len(self._needed) == len(self._path) and not self._had_request:
            return 0
        merged = self._schedule.with_path(self._path, self._order)
        if merged == self._events:
            return 0
        return fingerprint(merged)

    def _learn_unmanaged(self, novelties: Mapping[int, int]) -> _Verdict:
        """Takes each distinct novelty with a rank that has it. The schedule follows ranks that agree."""
        schedule = self._schedule
        if not any(novelties):
            schedule.mispredictions = 0
            return _Verdict(diverged=False, is_regular=True)
        schedule.mispredictions += 1
        self.is_unpredictable |= schedule.mispredictions > _MOST_MISPREDICTIONS
        if len(novelties) == 1:
            schedule.replace(self._path)
            return _Verdict(diverged=False, is_regular=False)
        # Two of the paths are enough to name the modules at which ranks have parted.
        one_rank, other_rank, *_ = novelties.values()
        one = self._modules_on_path_of(one_rank)
        other = self._modules_on_path_of(other_rank)
        self.diverging.update((one - other) + (other - one))
        return _Verdict(diverged=True, is_regular=False)

    def _modules_on_path_of(self, rank: int) -> Counter[str]:
        """Collective."""
        path = self._coordinator.share(self._path, rank)
        return Counter(name for event in path for name in self._stand_in.modules(event))

    def _learn_managed(self, novelties: Mapping[int, int], some: int, every: int) -> _Verdict:
        """Merges the new paths. `some` and `every` have the positions that some and all ranks have needed."""
        schedule = self._schedule
        for position in bits(some & ~every):
            self.diverging.update(self._stand_in.modules(self._events[position]))
        is_regular = every == (1 << len(self._events)) - 1 and not self._had_request
        schedule.note_needed(some)
        ranks_with_news = [rank for novelty, rank in novelties.items() if novelty]
        for rank in ranks_with_news[:_MOST_PATHS]:
            path = self._coordinator.share(self._path, rank)
            schedule.replace(schedule.with_path(path, self._order))
        return _Verdict(diverged=some != every or len(novelties) > 1, is_regular=is_regular)


def _different_purposes(result: VoteResult) -> UnsupportedError:
    purposes = {rank: _Message(*fields).purpose for rank, fields in enumerate(result.of_each_rank())}
    return UnsupportedError(
        "Lockstep cannot stand in for a collective that the model or the loss issues itself.\n"
        f"{rank_table(purposes)}\n"
        "Every rank must reach it: move it out of the module or branch that some ranks skip."
    )
