"""What one rank has issued: a count and a running hash for each group, and the latest collectives."""

import threading
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from keepstep._distributed.log.collectives import ALL_TO_ALLS, VOTES, Collective, GroupId, Membership
from keepstep._distributed.log.journal import Entry, Journal
from keepstep._distributed.log.progress import GroupProgress, History, Issued, Progress, union
from keepstep._frames import Line
from keepstep._report import fingerprint

# A host cannot run this far ahead of its device, and so no rank can be this far ahead of another.
_HISTORY = 2048


@dataclass(slots=True)
class GroupCounter:
    """The number and the running hash of this rank's collectives in one group."""

    # The members' weights add up to 0, and so do their weighted hashes as long as those are equal.
    weight: int = 0
    pair_ranks: int = 0
    count: int = 0
    digest: int = 0


@dataclass(slots=True)
class Call:
    """All that stays the same when a collective is issued again, so that it is worked out only once."""

    collective: Collective
    signature: str
    counter: GroupCounter
    digest: int = 0
    # Unlike the digest, this hash is also equal on ranks that do the same in parallel groups of a mesh.
    pattern: int = 0
    journal_entry: Entry | None = None
    staged_bytes: int = 0  # This is the size of the copy that gloo makes of a large gather's output.
    is_sized_by_all: bool = False  # Every rank of the job must then pass the same number of elements.


# A record is a call, its number and the user's line. A named tuple would slow down every collective.
_Record = tuple[Call, int, Line | None]


class Unverified(NamedTuple):
    """What a rank has issued since the last vote that showed all ranks to agree."""

    verified_votes: int
    length: int
    patterns: list[int]  # The list is shorter than `length` if the history has overflowed.


class CollectiveLog:
    """The main thread and autograd's threads write to it. The mailbox's thread and the watchdog read it."""

    def __init__(self, rank: int, world: int, groups: Callable[[], dict[GroupId, Membership]]) -> None:
        """`groups` lists the process groups that this rank is in at the time of the call."""
        self.rank = rank
        self.world = world
        self.groups = groups
        self.lock = threading.RLock()
        self.journal = Journal()
        self.vote = Call(Collective(VOTES, 0, "vote", [], {}), "vote", GroupCounter())
        self.total = 0  # This counts the collectives of all groups, and the votes.
        self.verified_votes = 0
        self.sees_all = True  # This turns false once collectives may run that are not recorded.
        self.has_lost_count = False  # A backend has numbered a collective that it never ran.
        self.drain_obstacle = ""  # This tells the user why dummy collectives cannot drain the groups.
        self._counters: dict[GroupId, GroupCounter] = {}
        self._records: deque[_Record] = deque(maxlen=_HISTORY)
        self._verified_total = 0
        self._unissued: list[_Record] = []

    def new_call(
        self,
        collective: Collective,
        signature: str,
        group_index: int,
        membership: Membership,
        pair_ranks: Iterable[int] = (),
    ) -> Call:
        """Prepares a collective for `record`.

        `group_index` is the group's position among this rank's, or -1 if torch does not list the group.
        """
        group_id = collective.group_id
        if group_id.pair or group_index < 0:
            weight = 0
        elif membership.group_rank == 0:
            weight = 1 - membership.size
        else:
            weight = 1
        counter = GroupCounter(weight, union(1 << rank for rank in pair_ranks))
        call = Call(collective, signature, self._counters.setdefault(group_id, counter))
        call.pattern = fingerprint((group_index, group_id.pair, signature))
        if not group_id.pair:
            call.digest = fingerprint((group_id, signature))
            # The journal has only those collectives of which one peer's call is enough to make a dummy.
            if collective.operator not in (*ALL_TO_ALLS, "barrier"):
                call.journal_entry = Entry(collective)
        return call

    def record(self, call: Call, line: Line | None = None) -> int:
        """Counts a collective that is about to be issued, and returns its number in its group.

        The caller holds `lock`, and releases it before the collective, which may block.
        """
        counter = call.counter
        number = counter.count + 1
        counter.count = number
        counter.digest += call.digest * number
        self._records.append((call, number, line))
        self.total += 1
        return number

    def take_back(self) -> None:
        """Forgets the latest record, because its collective or vote did not take place after all."""
        with self.lock:
            _uncount(self._records.pop())
            self.total -= 1

    def mark_unissued(self) -> None:
        """Like `take_back`, for a collective that peers may have been told of. This rank still owes it."""
        with self.lock:
            self._unissued.append(self._records[-1])

    def take_unissued(self) -> list[Collective]:
        """Hands over the collectives that were marked as unissued, for the caller to issue."""
        with self.lock:
            records = self._unissued
            self._unissued = []
            for record in records:
                _uncount(record)
        return [call.collective._replace(number=number) for call, number, _ in records]

    def checksum(self) -> int | None:
        """The ranks' checksums add up to 0 if the members of each group have issued the same collectives."""
        if not self.sees_all:
            return None
        return sum(counter.weight * counter.digest for counter in self._counters.values())

    def mark_verified(self) -> None:
        """Notes that a vote has found the checksums to add up, so no report needs what came before it."""
        with self.lock:
            self._verified_total = self.total
            self.verified_votes += 1

    def vote_count(self) -> int:
        return self.vote.counter.count

    def count(self, group_id: GroupId) -> int:
        if group_id not in self._counters:
            return 0
        return self._counters[group_id].count

    def counts(self) -> dict[GroupId, int]:
        """The number of collectives in each group that this rank is still in."""
        counts = {}
        for group_id, group in self.progress().items():
            ((count, _),) = group.ranks
            counts[group_id] = count
        return counts

    def progress(self, with_votes: bool = False) -> Progress:
        """This rank's share of the job's progress, to be merged with the others'."""
        groups = self.groups()
        own_rank = 1 << self.rank
        progress = {}
        with self.lock:
            counters = dict.fromkeys(groups, GroupCounter()) | self._counters
            for group_id, counter in counters.items():
                if group_id.whole() not in groups:
                    continue
                size = 2 if group_id.pair else groups[group_id].size
                ranks = {(counter.count, counter.digest): own_rank}
                progress[group_id] = GroupProgress(size, ranks, counter.pair_ranks)
            if with_votes:
                progress[VOTES] = GroupProgress(self.world, {(self.vote_count(), 0): own_rank})
        return progress

    def beyond(self, counts: Mapping[GroupId, int]) -> list[Collective]:
        """The collectives after the given count in each of the given groups, in the order of issue."""
        with self.lock:
            records = list(self._records)
        later = []
        for call, number, _ in records:
            group_id = call.collective.group_id
            if group_id in counts and number > counts[group_id]:
                later.append(call.collective._replace(number=number))
        return later

    def history(self, group_ids: Container[GroupId]) -> History:
        """What this rank has issued in the given groups since the checksums last added up."""
        history = {}
        for call, number, line in self._unverified_records():
            group_id = call.collective.group_id
            if group_id in group_ids:
                text = "" if line is None else str(line)
                history[Issued(group_id, number, call.signature, text)] = 1 << self.rank
        return history

    def unverified(self) -> Unverified:
        with self.lock:
            patterns = [call.pattern for call, _, _ in self._unverified_records()]
            return Unverified(self.verified_votes, self.total - self._verified_total, patterns)

    def _unverified_records(self) -> list[_Record]:
        with self.lock:
            latest_first = list(islice(reversed(self._records), self.total - self._verified_total))
        return latest_first[::-1]


def _uncount(record: _Record) -> None:
    call, number, _ = record
    call.counter.count -= 1
    call.counter.digest -= call.digest * number
