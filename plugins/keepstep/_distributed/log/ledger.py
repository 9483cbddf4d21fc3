"""What one rank has issued: a count and a running hash for each group, and the recent collectives."""

import threading
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from keepstep._distributed.log.journal import Entry, Journal
from keepstep._distributed.log.progress import VOTES, Collective, GroupId, History, Issued, Progress, Standing
from keepstep._distributed.recovery.drain import UNEVEN
from keepstep._frames import Line
from keepstep._report import fingerprint

# More than a host can run ahead of its device, which is the most that one rank can be ahead of another.
_HISTORY = 2048


@dataclass(slots=True)
class Account:
    weight: int  # the members' weights add up to 0, and so do their weighted hashes if those are equal
    ends: int  # the ranks of a pair, as a mask
    count: int = 0
    digest: int = 0


@dataclass(slots=True)
class Call:
    """A collective but for its number."""

    collective: Collective
    signature: str
    account: Account
    digest: int
    pattern: int  # also equal on ranks that do the same in different groups, as along a mesh
    entry: Entry | None  # for the journal, if one peer's is enough to make a dummy
    staged_bytes: int = 0
    is_sized_by_all: bool = False  # whether every rank of the job must pass as many elements


_Record = tuple[Call, int, Line | None]


class Ledger:
    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world, self.lock, self.journal = rank, world, threading.RLock(), Journal()
        self.total = self.verified_votes = 0
        self.sees_all = True  # False once collectives may run that are not noted
        # Runs under the lock, and raises to keep a collective from being issued. Takes group and number.
        self.gate: Callable[[GroupId, int], None] | None = None
        self._accounts: dict[GroupId, Account] = {}
        self._records: deque[_Record] = deque(maxlen=_HISTORY)
        self._verified = 0  # the total when the checksum was last right
        self._unissued: list[_Record] = []
        self.vote = Call(Collective(VOTES, 0, "vote", [], {}), "vote", Account(0, 0), 0, 0, None)

    def groups(self) -> dict[GroupId, tuple[int, int]]:
        """This rank's place in each of its process groups, and the group's size."""
        raise NotImplementedError

    def call(
        self, collective: Collective, signature: str, index: int, member: tuple[int, int], ends: Sequence[int]
    ) -> Call:
        """`index` is the group's among this rank's, or -1. `member` is as in `groups`."""
        group_id, (place, size) = collective.group_id, member
        weight = 0 if group_id.pair or index < 0 else 1 if place else 1 - size
        account = self._accounts.setdefault(group_id, Account(weight, sum({1 << rank for rank in ends})))
        digest = 0 if group_id.pair else fingerprint((group_id, signature))
        is_copied = not (group_id.pair or collective.operator in (*UNEVEN, "barrier"))
        pattern = fingerprint((index, group_id.pair, signature))
        return Call(collective, signature, account, digest, pattern, Entry(collective) if is_copied else None)

    def note(self, call: Call, line: Line | None = None) -> int:
        """Before the collective is issued, which may block and so must not hold the lock."""
        account = call.account
        with self.lock:
            number = account.count + 1
            if self.gate is not None and call is not self.vote:
                self.gate(call.collective.group_id, number)
            account.count = number
            account.digest += call.digest * number
            self._records.append((call, number, line))
            self.total += 1
        return number

    def take_back(self) -> None:
        """The latest was not issued after all, as when the backend cannot allocate its own buffers."""
        with self.lock:
            if self.gate is None or self._records[-1][0] is self.vote:
                _uncount(self._records.pop())
                self.total -= 1
            else:  # peers may already have been told that it was issued
                self._unissued.append(self._records[-1])

    def take_unissued(self) -> list[Collective]:
        """What peers were told of, and is still to be issued."""
        with self.lock:
            records, self._unissued = self._unissued, []
            for record in records:
                _uncount(record)
        return [call.collective._replace(number=number) for call, number, _ in records]

    def checksum(self) -> int | None:
        """All ranks' add up to 0 if the members of each group have issued the same."""
        return sum(each.weight * each.digest for each in self._accounts.values()) if self.sees_all else None

    def mark_verified(self) -> None:
        with self.lock:
            self._verified, self.verified_votes = self.total, self.verified_votes + 1

    def count(self, group_id: GroupId) -> int:
        return self._accounts[group_id].count if group_id in self._accounts else 0

    def counts(self) -> dict[GroupId, int]:
        return {key: count for key, standing in self.progress().items() for count, _ in standing.ranks}

    def progress(self, with_votes: bool = False) -> Progress:
        groups, own = self.groups(), 1 << self.rank
        with self.lock:
            accounts = dict.fromkeys(groups, Account(0, 0)) | self._accounts
            found = {
                key: Standing(2 if key.pair else groups[key][1], {(each.count, each.digest): own}, each.ends)
                for key, each in accounts.items()
                if key._replace(pair=()) in groups
            }
            votes = Standing(self.world, {(self.vote.account.count, 0): own})
        return found | {VOTES: votes} if with_votes else found

    def beyond(self, counts: Mapping[GroupId, int]) -> list[Collective]:
        """The collectives of some groups after the given counts, in the order of issue."""
        with self.lock:
            records = list(self._records)
        found = (call.collective._replace(number=number) for call, number, _ in records)
        return [each for each in found if each.number > counts.get(each.group_id, each.number)]

    def _unverified(self) -> list[_Record]:
        with self.lock:
            return list(islice(reversed(self._records), self.total - self._verified))[::-1]

    def history(self, group_ids: Container[GroupId]) -> History:
        """What this rank has issued in some groups since the checksum was last right."""
        return {
            Issued(call.collective.group_id, number, call.signature, str(line or "")): 1 << self.rank
            for call, number, line in self._unverified()
            if call.collective.group_id in group_ids
        }

    def trail(self) -> tuple[int, int, list[int]]:
        """The verified votes, how many collectives and votes have followed, and the latest ones' patterns."""
        with self.lock:
            return (
                self.verified_votes,
                self.total - self._verified,
                [r[0].pattern for r in self._unverified()],
            )


def _uncount(record: _Record) -> None:
    call, number, _ = record
    call.account.count -= 1
    call.account.digest -= call.digest * number
