"""The coordinator of a job of several ranks: how a vote is held, and how an attempt ends."""

import pickle
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.interceptor import Interceptor
from keepstep._distributed.collective_checks import CollectiveChecks
from keepstep._distributed.coordinator import Coordinator, FailedAttempt, is_fatal, release_nothing
from keepstep._distributed.failures import Failure, is_lost_peer, is_out_of_memory, is_timeout, release_frames
from keepstep._distributed.log.mismatches import DEADLOCK, GARBAGE, mismatch_report
from keepstep._distributed.recovery.abandoning import Abandonment
from keepstep._distributed.recovery.abort import Phase, Stop
from keepstep._distributed.recovery.dummies import Dummies
from keepstep._distributed.recovery.gate import Abandoned, Stopped
from keepstep._distributed.transport.mailbox import Mailbox
from keepstep._distributed.transport.tree import Cancellation, Tree
from keepstep._distributed.votes import DeferredVote, VoteMessage, VoteResult, merge_votes
from keepstep._errors import HangError, OutOfMemoryError
from keepstep._frames import calling_line, runs_a_step
from keepstep._report import rank_table

T = TypeVar("T")

_SAME_LOOPS = "Every rank must run the same loops for the same number of steps."


class _Purpose(NamedTuple):
    """The kind of a vote whose only aim is to check that all ranks are doing the same."""

    doing: str
    advice: str


class GroupCoordinator(Coordinator):
    """All ranks of the default process group. `Coordinator` documents the methods that this overrides."""

    def __init__(
        self,
        device: torch.device,
        interceptor: Interceptor,
        mailbox: Mailbox,
        tree: Tree,
        kind_of_stop: type[Stop] = Stop,
    ) -> None:
        super().__init__(device)
        self.rank = tree.rank
        self.size = tree.world
        self.interceptor = interceptor
        self.log = interceptor.log
        self.mailbox = mailbox
        self.tree = tree
        self.stop = kind_of_stop(self.log, interceptor.gate, mailbox, tree)
        self.cleanup = ExitStack()  # It is closed when the ranks disconnect.
        # This tells a hang report what the main thread is doing, where its stack does not.
        self.note = ""
        # HangReport sets this to word the error of ranks that disagree in a vote. It is collective, and takes
        # the end of the error's headline.
        self.explain: Callable[[str], str] | None = None
        self._deferred: list[DeferredVote] = []
        self._checks = CollectiveChecks(self)
        seconds = groups.default_timeout().total_seconds()
        self._abandonment = Abandonment(self.log, interceptor.gate, mailbox, tree, seconds, self._is_run_over)
        interceptor.before = self._checks.before

    def vote(
        self, value: Hashable, sums: Sequence[int] = (), mask: int = 0, kind: Hashable = None
    ) -> VoteResult:
        """Every vote also carries the held signals, the checksum of the log and the deferred votes."""
        own: VoteMessage = (
            {kind},
            {self.signals.counts},
            self.log.checksum(),
            [[(deferred.value, 1)] for deferred in self._deferred],
            [(value, 1)],
            sums,
            mask,
            mask,
        )
        kinds, signals, checksum, deferred_runs, runs, totals, some, every = self.all_reduce(own, merge_votes)
        self.signals.hear(signals)
        if checksum:
            self._abort_if_collectives_differ()
        else:
            self.log.mark_verified()
        if len(kinds) > 1:
            raise self._disagreement(kind, kinds)
        for values in deferred_runs:
            self._deferred.pop(0).heard = VoteResult(values, (), 0, 0)
        return VoteResult(runs, totals, some, every)

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Gives every rank the merged value of all, or unwinds the rank if a peer has failed.

        Collective: call it only right after a vote, which shows that all ranks have come to the same point.
        """
        with self.log.lock:
            self.log.record(self.log.vote)
        try:
            merged = self.tree.all_reduce(value, merge)
        except RuntimeError as error:
            # A timeout closes the link, and the neighbour would then take this rank for dead.
            if is_timeout(error) and self.stop.cause is None and self.stop.phase is not Phase.FINISHED:
                self.stop.abort_all(Failure.of(error, self.rank))
            raise
        if not isinstance(merged, Cancellation):
            return merged
        self.log.take_back()
        if merged is Cancellation.RUN:
            raise Stopped from None
        raise Abandoned from None

    def meet(self) -> None:
        """Collective: it waits for all ranks. Unlike a vote, it compares nothing."""
        self.all_reduce(None, lambda *_: None)

    def send_along(self, value: Hashable) -> DeferredVote:
        deferred = DeferredVote(value)
        self._deferred.append(deferred)
        return deferred

    def share(self, value: object, source: int) -> Any:
        own = b""
        if self.rank == source:
            own = pickle.dumps(value)
        runs = self.vote(own, kind="share").runs
        return pickle.loads(next(data for data, _ in runs if data))

    def agree(self, doing: str, advice: str) -> None:
        """Collective: ranks call it before what all must do. Unless all are `doing` the same, all raise."""
        self.vote(None, kind=_Purpose(doing, advice))

    def end_together(self) -> None:
        self.agree("ending the run", _SAME_LOOPS)

    def _abort_if_collectives_differ(self) -> None:
        """Collective: all ranks have found the checksum off, which may only mean that some are ahead."""
        message = mismatch_report(self.log, self.all_reduce)
        if not message:
            return
        if self.explain is not None:
            message = self.explain(GARBAGE)
        self._abort(HangError(message))

    def _disagreement(self, own_kind: Hashable, kinds: set[Hashable]) -> HangError:
        """Collective: all ranks have met in votes of different kinds, and all get the same error."""
        purposes = [kind for kind in kinds if isinstance(kind, _Purpose)]
        has_one_cause = len(purposes) == len(kinds) and len({purpose.advice for purpose in purposes}) == 1
        if has_one_cause:
            advice = purposes[0].advice
        elif self.explain is not None:
            return HangError(self.explain(DEADLOCK))
        else:
            advice = _SAME_LOOPS
        doing = f"in a step, from {calling_line()}"
        if isinstance(own_kind, _Purpose):
            doing = own_kind.doing
        table = rank_table(dict(enumerate(self.gather(doing))))
        return HangError(f"Ranks disagree on what comes next.\n{table}\n{advice}")

    def _abort(self, error: Exception) -> NoReturn:
        """Ends the run on all ranks. Devices may be stuck in collectives, so the groups cannot be kept."""
        self.stop.abort_all(Failure.of(error), interrupts=False)
        raise error

    @runs_a_step
    def attempt(
        self, body: Callable[[], None], release: Callable[[], object] = release_nothing
    ) -> FailedAttempt | None:
        self.is_committed = False
        self._checks.outer_error = sys.exc_info()[1]
        self._abandonment.begin_attempt()
        self._checks.is_in_attempt = True
        own_error = None
        try:
            body()
            if not self.is_committed:
                self.vote(None, kind="closing")
            return None
        except Exception as error:
            if not self._can_abandon(error):
                raise
            if self._is_own_failure(error):
                own_error = error
            if not is_fatal(own_error):
                release_frames(error)
        finally:
            self._checks.is_in_attempt = False

        if own_error is not None and is_fatal(own_error):
            return self._abandon_for_good(own_error, release)
        return self._abandon(own_error, release)

    def _can_abandon(self, error: Exception) -> bool:
        """Whether the peers are still in the attempt, and the groups can still be drained."""
        if self.is_committed or self.log.has_lost_count or self.stop.has_cause():
            return False
        return not isinstance(error, Stopped) and not is_lost_peer(error)

    def _is_own_failure(self, error: Exception) -> bool:
        if is_out_of_memory(error):
            return True
        # Once the rank is frozen, any other error may be the effect of a peer's zeros.
        return not self._abandonment.is_frozen and not isinstance(error, Abandoned)

    def _is_run_over(self) -> bool:
        return self.stop.has_cause() or bool(self.tree.dead_neighbours())

    def _abandon(self, own_error: Exception | None, release: Callable[[], object]) -> FailedAttempt:
        """Ends an attempt on a rank that has no fatal error of its own."""
        obstacle = self._abandonment.drain(Dummies(self.device, release))
        if not obstacle:
            return self._agree_on_failure(own_error)
        message = f"Cannot redo the step: {obstacle}\n"
        if own_error is None:
            # The rank that has failed knows more, so it is given time to announce the cause first.
            self.mailbox.wait(self.stop.has_cause, 2)
        else:
            message += str(own_error)
        self._abort(OutOfMemoryError(message))

    def _abandon_for_good(self, own_error: Exception, release: Callable[[], object]) -> FailedAttempt:
        """Ends an attempt on a rank with a fatal error. The drain keeps the groups for a last save."""
        # Whatever goes wrong from here on says less than the rank's own error does.
        with suppress(Exception), self.stop.aborting_if_late(own_error):
            obstacle = self._abandonment.drain(Dummies(self.device, release))
            if not obstacle:
                return self._agree_on_failure(own_error)
        raise own_error

    def _agree_on_failure(self, own_error: Exception | None) -> FailedAttempt:
        """Collective: after the drain, all ranks learn whether any has a fatal error.

        A rank that has one keeps its own. The others get that of the lowest such rank.
        """
        first_failed = self.vote(is_fatal(own_error), kind="abandoning").firsts().get(True)
        if first_failed is None:
            return FailedAttempt.of(own_error, fatal=None)
        if own_error is not None and is_fatal(own_error):
            own_failure = Failure.of(own_error, self.rank)
            self.share(own_failure, first_failed)
            return FailedAttempt.of(own_error, own_failure.exception(own_error))
        first_failure: Failure = self.share(None, first_failed)
        return FailedAttempt.of(own_error, first_failure.exception())
