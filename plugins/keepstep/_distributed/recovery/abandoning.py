"""Abandons a step on all ranks when one fails: freeze the ranks, then drain their process groups.

The first rank to fail leads. Every rank's listener freezes it, so that its next collective raises, and
reports how far it has come. The leader tells all which collectives only some have issued. The others issue
those with zeros, which releases whoever is blocked, and leaves every group usable.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from keepstep._distributed.c10d.dummies import Dummies
from keepstep._distributed.c10d.log import CollectiveLog
from keepstep._distributed.log import journal
from keepstep._distributed.log.progress import Collective, GroupId, Progress, merge_progress, uneven
from keepstep._distributed.recovery.drain import Backlog, Issuers, dummy, merge_backlogs, own_backlog, plan
from keepstep._distributed.transport.mailbox import NO_ANSWER, Mailbox, Question, Topic
from keepstep._distributed.transport.tree import Tree
from keepstep._errors import RankFailedError
from keepstep._report import rank_ranges

_CATCH_UP_AFTER = 1.0  # seconds
_Frozen = tuple[Progress, str]  # with an obstacle to draining


class Abandoned(Exception):
    """Unwinds a rank whose peer has failed. The user never sees it."""


class Undrainable(Exception):
    """Dummies would not release the peers. Its text says why."""


def _merge_frozen(one: _Frozen, other: _Frozen) -> _Frozen:
    return merge_progress(one[0], other[0]), one[1] or other[1]


class Abandonment:
    def __init__(
        self, log: CollectiveLog, mailbox: Mailbox, tree: Tree, seconds: float, give_up: Callable[[], Any]
    ) -> None:
        self.is_frozen = self._has_unwound = False
        self._log, self._mailbox, self._tree = log, mailbox, tree
        self._seconds, self._give_up = seconds, give_up
        self._attempt = 0
        self._early_question: Question | None = None
        self._plan: list[Issuers] | None = None
        self._reads = dict.fromkeys(tree.links, 0)  # of each neighbour's journal
        mailbox.topics["freeze"] = Topic(self._on_freeze, _merge_frozen)
        mailbox.topics["ahead"] = Topic(self._on_ahead, merge_backlogs)
        mailbox.topics["drain"] = Topic(self._on_drain)
        for link in tree.links.values():
            link.expose(log.journal.memory)

    def begin_attempt(self) -> None:
        with self._log.lock:
            self._attempt += 1
            self._log.journal.begin(self._attempt)
            question, self._early_question = self._early_question, None
            if question is not None:
                self._mailbox.answer(question, self._freeze())

    def drain(self, dummies: Dummies) -> None:
        """Every rank calls it once, after its attempt has unwound. Collective."""
        if self._log.obstacle:
            raise Undrainable(self._log.obstacle)
        self._tree.cancel(is_final=False)
        with self._log.lock:
            self._has_unwound = True
            if self._log.gate is _refuse:
                self._log.gate = None
        for own in self._log.take_unissued():
            dummies.start(own)
        began = time.monotonic()

        def meanwhile() -> Any:
            if time.monotonic() > began + _CATCH_UP_AFTER and not self._give_up():
                self._catch_up(dummies)
            return self._give_up()

        if not self.is_frozen and self._mailbox.is_first(f"abandon/{self._attempt}"):
            self._lead(meanwhile)
        if not self._mailbox.wait(lambda: self._plan is not None, self._seconds, meanwhile):
            raise RankFailedError("A rank was lost while the others were abandoning a step.")
        planned, self._plan, self.is_frozen, self._has_unwound = self._plan or [], None, False, False
        dummies.finish(self._owed(planned), _used(self._log))
        self._tree.resume()
        self._renew_reads()

    def _lead(self, meanwhile: Callable[[], Any]) -> None:
        progress, obstacle = self._ask("freeze", self._attempt, meanwhile)
        if obstacle:
            raise Undrainable(obstacle)
        ranges = uneven(progress)
        self._mailbox.send_all("drain", plan(self._ask("ahead", ranges, meanwhile)) if ranges else [])

    def _ask(self, topic: str, content: Any, meanwhile: Callable[[], Any]) -> Any:
        merged, silent = self._mailbox.ask(topic, content, self._seconds, meanwhile)
        if silent:
            who = rank_ranges(silent).capitalize()
            raise RankFailedError(f"{who} was lost while the others were abandoning a step.")
        return merged

    def _owed(self, planned: list[Issuers]) -> Iterator[Collective]:
        groups = self._log.groups()
        for issuers in planned:
            group_id, number = next(iter(issuers.values()))[:2]
            place, size = groups.get(group_id._replace(pair=()), (-1, 0))
            if place in (group_id.pair[:2] or range(size)) and number > self._log.count(group_id):
                yield dummy(issuers, place, size)

    def _catch_up(self, dummies: Dummies) -> None:
        """Issues what the neighbours have, because one that waits for it with the GIL held cannot answer."""
        groups = self._log.groups()
        for peer, link in self._tree.links.items():
            if not link.may_read(self._reads[peer]):
                continue
            self._reads[peer], busy = self._reads[peer] + 1, set[GroupId]()
            for theirs in journal.read(link.read_exposed(journal.JOURNAL_BYTES), self._attempt):
                group_id = theirs.group_id
                if group_id in groups.keys() - busy and theirs.number == self._log.count(group_id) + 1:
                    if dummies.is_idle(group_id, 0.2):
                        dummies.start(dummy({0: theirs}, *groups[group_id]))
                    else:
                        busy.add(group_id)

    def _renew_reads(self) -> None:
        """Each rank offers its journal again as often as a neighbour has read it."""
        reads, self._reads = self._reads, dict.fromkeys(self._reads, 0)
        for peer, count in self._tree.swap(reads).items():
            self._tree.links[peer].expose(self._log.journal.memory, count)

    def _freeze(self) -> _Frozen:
        self.is_frozen = True
        if not self._has_unwound:
            self._log.gate = self._log.gate or _refuse
        return self._log.progress(), self._log.obstacle

    def _on_freeze(self, question: Question, attempt: int) -> Any:
        with self._log.lock:
            if attempt == self._attempt:
                return self._freeze()
            self._early_question = question  # this rank has yet to finish the previous attempt
            return NO_ANSWER

    def _on_ahead(self, _: Question, ranges: dict[GroupId, tuple[int, int]]) -> Backlog:
        log, places = self._log, {key: place for key, (place, _) in self._log.groups().items()}
        with log.lock:
            ahead = log.beyond({key: least for key, (least, _) in ranges.items()})
            own = [
                key for key in ranges if places.get(key._replace(pair=())) in key.pair[:2] or key in places
            ]
            first_owed = [(key, log.count(key) + 1) for key in own if log.count(key) < ranges[key][1]]
        return own_backlog(ahead, places, first_owed)

    def _on_drain(self, _: Question, planned: list[Issuers]) -> None:
        self._plan = planned


def _used(log: CollectiveLog) -> Iterator[GroupId]:
    """Lazy, because a dummy may be this rank's first collective in a group."""
    yield from (group_id for group_id, count in log.counts().items() if count)


def _refuse(*_: object) -> None:
    raise Abandoned
