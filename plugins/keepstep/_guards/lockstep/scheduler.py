"""Makes all ranks execute one sequence of events, whichever of them each rank needs itself.

Ranks follow a shared plan with no vote, and serve the events that they skip. A rank that needs an event
which is not ahead of it serves to the end of the plan, where all ranks *meet*, and asks for it there. A
meeting ends when no rank asks for anything. That is one exchange if the plan was enough.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from keepstep._distributed import Coordinator, Tally
from keepstep._engines.stand_in import REDUCE, USE, Event, StandIn, bits
from keepstep._errors import UnsupportedError
from keepstep._guards.lockstep.plan import Plan
from keepstep._report import fingerprint, rank_table

_MOST_PATHS = 4  # learnt from at one meeting


class _Say(NamedTuple):
    """What a rank has come to a vote for: a request, or the meeting."""

    request: tuple[int, int] | None  # the event's order, and its fingerprint
    purpose: str = ""
    novelty: int = 0
    yes: bool = False


class Meeting(NamedTuple):
    first_ranks: dict[bool, int]  # the lowest that has said yes, and no
    sums: Sequence[int]
    some: int  # of the bits that the ranks have given
    every: int
    diverged: bool  # ranks needed different events
    is_regular: bool  # all ranks followed the whole plan, and nothing else


class Scheduler:
    def __init__(self, coordinator: Coordinator, stand_in: StandIn) -> None:
        self.served = 0
        self._coordinator, self._stand_in = coordinator, stand_in
        self.forget()
        self.begin(None, None, backward=False)

    def forget(self) -> None:
        self.diverging: set[str] = set()  # names of modules, for the caller to collect
        self.is_unpredictable = False
        self._plans: dict[Hashable, Plan] = {}
        self._latest: dict[Hashable, Plan] = {}
        self._known: dict[int, Event] = {}  # the same on all ranks
        self._fetched: dict[int, Any] = {}  # by position

    def begin(self, kind: Hashable, variant: Hashable, backward: bool) -> None:
        """Starts the stretch up to the next meeting. A new variant starts from the last plan of its kind."""
        kind = kind, self._stand_in.is_managed
        plan = self._plans.get((kind, variant))
        if plan is None:
            plan = self._plans[kind, variant] = Plan(self._latest.get(kind, Plan()).events)
        self._plan = self._latest[kind] = plan
        self._events, self._cursor = plan.events, 0
        self._backward = backward
        self._path: list[Event] = []
        self._needed: list[int] = []
        self._fetched = {}
        self._has_deviated = self._was_asked = False

    def need(self, event: Event) -> Any:
        self._path.append(event)
        position: int | None = self._cursor
        if self._cursor >= len(self._events) or self._events[self._cursor] != event:
            position = self._reach(event)
        if position is None:
            return self._stand_in.fetch([event[1]])[0] if event[0] == USE else None
        self._cursor = position + 1
        self._needed.append(position)
        return self._take(position) if event[0] == USE else None

    def _reach(self, event: Event) -> int | None:
        """Serves up to the event. Returns its position, or None if it was granted outside the plan."""
        self._has_deviated = True
        while (position := self._plan.find(event, self._cursor)) is None:
            self._serve_until(len(self._events))
            request = self._order(event), fingerprint(event)
            if self._grant(self._vote(_Say(request))[0], event):
                return None
        self._serve_until(position)
        return position

    def _order(self, event: Event) -> int:
        """Low for the event that a rank on the usual path comes to first."""
        place = self._stand_in.place(event)
        return -2 * place + (event[0] == REDUCE) if self._backward else place

    def _vote(self, say: _Say, sums: Sequence[int] = (), mask: int = 0) -> tuple[dict[_Say, int], Tally]:
        """With the lowest rank that says each thing."""
        tally = self._coordinator.vote(tuple(say), sums, mask, kind="meeting")
        return {_Say(*each): rank for each, rank in tally.firsts().items()}, tally

    def _grant(self, said: Mapping[_Say, int], own: Event | None) -> bool:
        """Acts on the ranks' requests, alike on all. True if it is now the turn of this rank's own."""
        self._was_asked = True
        requests = {say.request for say in said if say.request}
        if self._stand_in.is_managed:
            positions = {request: self._plan.first_position(request[1]) for request in requests}
            requests = {request for request, position in positions.items() if position is None}
            if not requests:
                self._cursor = min(position or 0 for position in positions.values())
                return False
        chosen = min(requests)[1]
        askers = [rank for say, rank in said.items() if say.request and say.request[1] == chosen]
        if chosen not in self._known:
            is_common = len(askers) == len(said)
            self._known[chosen] = own if own and is_common else self._coordinator.share(own, askers[0])
        if own and fingerprint(own) == chosen:
            return True
        event = self._known[chosen]
        self.served += 1
        if event[0] == USE:
            self._stand_in.drop(self._stand_in.fetch([event[1]])[0])
        else:
            self._stand_in.serve(event)
        return False

    def _serve_until(self, end: int) -> None:
        while self._cursor < end:
            position, event = self._cursor, self._events[self._cursor]
            self._cursor, self._has_deviated, self.served = position + 1, True, self.served + 1
            if event[0] == USE:
                self._stand_in.drop(self._take(position))
            else:
                self._stand_in.serve(event)

    def _take(self, position: int) -> Any:
        """The weights for a USE. All ranks fetch the same ones at the same points, wanted or not."""
        if position not in self._fetched:
            self._fetch_from(position)
        fetched = self._fetched.pop(position)
        if not self._fetched and (self._backward or self._stand_in.prefetches_in_forward):
            self._fetch_from(position + 1)
        return fetched

    def _fetch_from(self, start: int) -> None:
        positions, room = list[int](), self._stand_in.prefetch_budget
        for position in range(start, len(self._events)):
            if self._events[position][0] == USE:
                room -= self._stand_in.size(self._events[position][1])
                if positions and room < 0:
                    break
                positions.append(position)
        if positions:
            fetched = self._stand_in.fetch([self._events[position][1] for position in positions])
            self._fetched.update(zip(positions, fetched, strict=True))

    def meet(self, purpose: str, yes: bool, sums: Sequence[int], mask: Callable[[], int]) -> Meeting:
        """Serves the peers until all have come here for the same purpose. Collective."""
        width = len(self._events) if self._stand_in.is_managed else 0
        while True:
            self._serve_until(len(self._events))
            needed = sum(1 << position for position in set(self._needed)) if width else 0
            said, tally = self._vote(
                _Say(None, purpose, self._novelty(), yes), sums, mask() << width | needed
            )
            if not any(say.request for say in said):
                break
            self._grant(said, None)
        if any(say.purpose != purpose for say in said):
            raise UnsupportedError(
                "Lockstep cannot stand in for a collective that the model or the loss issues itself.\n"
                + rank_table({rank: _Say(*each).purpose for rank, each in enumerate(tally.of_each_rank())})
                + "\nEvery rank must reach it: move it out of the module or branch that some ranks skip."
            )
        first_ranks, plan_bits = {say.yes: rank for say, rank in reversed(said.items())}, (1 << width) - 1
        teachers = {say.novelty: rank for say, rank in said.items()}
        learnt = self._learn(list(teachers.items()), tally.some & plan_bits, tally.every & plan_bits)
        return Meeting(first_ranks, tally.sums, tally.some >> width, tally.every >> width, *learnt)

    def _novelty(self) -> int:
        """0 if this rank's path has nothing to teach the plan."""
        if not self._stand_in.is_managed:
            return fingerprint(self._path) if self._has_deviated else 0
        if len(self._needed) == len(self._path) and not self._was_asked:
            return 0
        merged = self._plan.with_path(self._path, self._order)
        return fingerprint(merged) if merged != self._events else 0

    def _learn(self, teachers: list[tuple[int, int]], some: int, every: int) -> tuple[bool, bool]:
        """Takes each novelty with a rank that has it, and the events that some and all ranks needed."""
        if not (self._stand_in.is_managed or any(novelty for novelty, _ in teachers)):
            self._plan.surprises = 0
            return False, True
        plan = self._plan
        if not self._stand_in.is_managed:
            plan.surprises += 1
            self.is_unpredictable |= plan.surprises > 2
            if len(teachers) > 1:
                paths = [self._coordinator.share(self._path, rank) for _, rank in teachers[:2]]
                names = [Counter(n for e in path for n in self._stand_in.modules(e)) for path in paths]
                self.diverging.update((names[0] - names[1]) + (names[1] - names[0]))
            else:
                plan.replace(self._path)
            return len(teachers) > 1, False
        self.diverging.update(n for p in bits(some & ~every) for n in self._stand_in.modules(self._events[p]))
        is_regular = every == (1 << len(self._events)) - 1 and not self._was_asked
        plan.note_needed(some)
        for _, rank in [teacher for teacher in teachers if teacher[0]][:_MOST_PATHS]:
            plan.replace(plan.with_path(self._coordinator.share(self._path, rank), self._order))
        return some != every or len(teachers) > 1, is_regular
