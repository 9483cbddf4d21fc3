"""Abandons an attempt on all ranks when one fails: it freezes the ranks, and drains their process groups.

The first rank to fail leads, with three messages that every rank's listener handles:

1. "freeze": the rank closes its gate, so that its next collective raises, and reports how far it has come.
2. "ahead": the rank reports the collectives that it has issued and some peer has not.
3. "drain": the rank is given all of those, in order. Once its main thread has unwound, it issues the ones
   that it lacks with zeros. That releases whoever is blocked, and leaves every group usable.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from keepstep._distributed.c10d.link import EXPOSED_READS
from keepstep._distributed.failures import lost_rank_error
from keepstep._distributed.log import journal
from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._distributed.log.collectives import Collective, GroupId, Membership
from keepstep._distributed.log.progress import CountRange, Progress, merge_progress, uneven_groups
from keepstep._distributed.recovery.drain_plan import (
    Backlog,
    MemberCalls,
    any_call,
    dummy_for,
    merge_backlogs,
    own_backlog,
    plan_drain,
)
from keepstep._distributed.recovery.dummies import Dummies
from keepstep._distributed.recovery.gate import Gate, Stopped
from keepstep._distributed.transport.mailbox import Mailbox, Question, Topic
from keepstep._distributed.transport.tree import Cancellation, Tree
from keepstep._report import rank_ranges

ContentT = TypeVar("ContentT")
AnswerT = TypeVar("AnswerT")

_CATCH_UP_AFTER_SECONDS = 1.0
_DUMMY_PATIENCE_SECONDS = 0.2


class _Frozen(NamedTuple):
    """The answer to "freeze"."""

    progress: Progress
    obstacle: str


def _merge_frozen(one: _Frozen, other: _Frozen) -> _Frozen:
    progress = merge_progress(one.progress, other.progress)
    if one.obstacle:
        return _Frozen(progress, one.obstacle)
    return _Frozen(progress, other.obstacle)


class Abandonment:
    """One rank's part in the protocol. The methods whose names begin with `_on` run on the listener."""

    def __init__(
        self,
        log: CollectiveLog,
        gate: Gate,
        mailbox: Mailbox,
        tree: Tree,
        seconds: float,
        is_run_over: Callable[[], bool],
    ) -> None:
        """A rank waits `seconds` for its peers, or until `is_run_over` tells that they will never come."""
        self.is_frozen = False
        self._log = log
        self._gate = gate
        self._mailbox = mailbox
        self._tree = tree
        self._seconds = seconds
        self._is_run_over = is_run_over
        self._attempt = 0
        self._has_unwound = False
        self._early_freeze: Question | None = None
        self._plan: list[MemberCalls] | None = None
        self._journal_reads = dict.fromkeys(tree.links, 0)
        self._freeze_topic = mailbox.subscribe("freeze", self._on_freeze, _merge_frozen)
        self._ahead_topic = mailbox.subscribe("ahead", self._on_ahead, merge_backlogs)
        self._drain_topic: Topic[list[MemberCalls], None] = mailbox.subscribe("drain", self._on_drain)
        for link in tree.links.values():
            link.expose(log.journal.memory)

    def begin_attempt(self) -> None:
        """Every rank calls it before each attempt, so that all number their attempts alike."""
        with self._log.lock:
            self._attempt += 1
            self._log.journal.begin(self._attempt)
            question = self._early_freeze
            if question is not None:
                self._early_freeze = None
                self._mailbox.answer(question, self._freeze())

    def drain(self, dummies: Dummies) -> str:
        """Collective: every rank calls it once its attempt has unwound, and returns with nothing in flight.

        If dummies would not release the peers, it returns the reason instead, and the run must be aborted.
        """
        if self._log.drain_obstacle:
            return self._log.drain_obstacle
        # A peer that waits in a vote has no collective to raise from, so the vote is cancelled.
        self._tree.cancel(Cancellation.ATTEMPT)
        with self._log.lock:
            self._has_unwound = True
            self._gate.thaw()  # From here on, this rank issues only what the drain needs.
        for collective in self._log.take_unissued():
            dummies.start(collective)

        began = time.monotonic()

        def catch_up_or_give_up() -> bool:
            if time.monotonic() > began + _CATCH_UP_AFTER_SECONDS and not self._is_run_over():
                self._catch_up(dummies)
            return self._is_run_over()

        if not self.is_frozen and self._mailbox.is_first(f"abandon/{self._attempt}"):
            obstacle = self._lead(catch_up_or_give_up)
            if obstacle:
                return obstacle
        self._mailbox.wait(lambda: self._plan is not None, self._seconds, catch_up_or_give_up)
        plan = self._plan
        if plan is None:
            raise lost_rank_error("A rank")

        self._plan = None
        self.is_frozen = False
        self._has_unwound = False
        dummies.finish(self._owed(plan), self._log.counts)
        if not self._tree.resume():
            raise Stopped
        self._renew_journal_reads()
        return ""

    def _lead(self, give_up: Callable[[], bool]) -> str:
        """Sends the three messages. It returns an obstacle to draining if any rank has one."""
        frozen = self._ask(self._freeze_topic, self._attempt, give_up)
        if frozen.obstacle:
            return frozen.obstacle
        plan = []
        ranges = uneven_groups(frozen.progress)
        if ranges:
            plan = plan_drain(self._ask(self._ahead_topic, ranges, give_up))
        self._mailbox.send_all(self._drain_topic, plan)
        return ""

    def _ask(
        self, topic: Topic[ContentT, AnswerT], content: ContentT, give_up: Callable[[], bool]
    ) -> AnswerT:
        answers = self._mailbox.ask(topic, content, self._seconds, give_up)
        if answers.silent or answers.merged is None:
            raise lost_rank_error(rank_ranges(answers.silent).capitalize())
        return answers.merged

    def _on_freeze(self, question: Question, attempt: int) -> _Frozen | None:
        with self._log.lock:
            if attempt == self._attempt:
                return self._freeze()
            # This rank has yet to begin that attempt, and answers when it does.
            self._early_freeze = question
            return None

    def _freeze(self) -> _Frozen:
        self.is_frozen = True
        if not self._has_unwound:
            self._gate.freeze()
        return _Frozen(self._log.progress(), self._log.drain_obstacle)

    def _on_ahead(self, _: Question, ranges: dict[GroupId, CountRange]) -> Backlog:
        groups = self._log.groups()
        first_owed = []
        with self._log.lock:
            ahead = self._log.beyond({group_id: counts.least for group_id, counts in ranges.items()})
            for group_id, counts in ranges.items():
                own_count = self._log.count(group_id)
                if _takes_part(groups, group_id) and own_count < counts.most:
                    first_owed.append((group_id, own_count + 1))
        return own_backlog(ahead, groups, first_owed)

    def _on_drain(self, _: Question, plan: list[MemberCalls]) -> None:
        self._plan = plan

    def _owed(self, plan: list[MemberCalls]) -> Iterator[Collective]:
        """This rank's dummies for those collectives of the plan that it has not issued."""
        groups = self._log.groups()
        for calls in plan:
            peers_call = any_call(calls)
            group_id = peers_call.group_id
            if _takes_part(groups, group_id) and peers_call.number > self._log.count(group_id):
                yield dummy_for(calls, groups[group_id.whole()])

    def _catch_up(self, dummies: Dummies) -> None:
        """Issues what the neighbours' journals show, without waiting for the plan.

        A peer may wait for its device with the GIL held, as the allocator does inside FSDP's `resize_`. Its
        listener cannot answer until the collectives that it waits for have finished.
        """
        groups = self._log.groups()
        for peer, link in self._tree.links.items():
            if self._journal_reads[peer] >= EXPOSED_READS:
                continue
            self._journal_reads[peer] += 1
            busy_groups = set()
            for theirs in journal.read(link.read_exposed(journal.JOURNAL_BYTES), self._attempt):
                group_id = theirs.group_id
                if group_id not in groups or group_id in busy_groups:
                    continue
                if theirs.number != self._log.count(group_id) + 1:
                    continue
                if dummies.is_idle(group_id, _DUMMY_PATIENCE_SECONDS):
                    # The journal has no all-to-alls, and only those depend on the peer's group rank.
                    dummies.start(dummy_for({0: theirs}, groups[group_id]))
                else:
                    busy_groups.add(group_id)

    def _renew_journal_reads(self) -> None:
        """Collective: each rank offers its journal again as often as each neighbour has read it."""
        own_reads = self._journal_reads
        self._journal_reads = dict.fromkeys(own_reads, 0)
        their_reads = self._tree.swap(own_reads)
        if isinstance(their_reads, Cancellation):
            raise Stopped
        for peer, count in their_reads.items():
            self._tree.links[peer].expose(self._log.journal.memory, count)


def _takes_part(groups: dict[GroupId, Membership], group_id: GroupId) -> bool:
    """Whether the rank with these groups is a member of a group, or one end of a pair."""
    membership = groups.get(group_id.whole())
    if membership is None:
        return False
    return not group_id.pair or membership.group_rank in group_id.pair[:2]
