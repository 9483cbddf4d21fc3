"""Makes every rank raise the same error when one has failed for good, wherever the others are.

An exception that ends a rank's run takes the gentle way, which tries to keep the process groups:

1. "stop": the first failed rank sends its error and its counts of collectives. Peers may still issue what it
   had issued, and their first collective beyond that raises. So does their next vote.
2. Each peer answers, once it has unwound, whether it has issued exactly the same.
3. "stopped": the failed rank tells all whether they have. If not, all abort their groups.

A peer that is beyond the failed rank already aborts its groups at once. To feed it zeros instead could put
those in a checkpoint. After a death, a deadlock or a timeout the groups are past saving: "abort" tells all
ranks the cause, and "stopped" then has them abort.
"""

import contextlib
import ctypes
import enum
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keepstep._distributed.c10d import groups
from keepstep._distributed.failures import Failure, is_lost_peer, is_lost_rank_error, is_timeout
from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._distributed.log.collectives import GroupId
from keepstep._distributed.recovery.deaths import Deaths
from keepstep._distributed.recovery.gate import Abandoned, Gate, Stopped
from keepstep._distributed.recovery.last_resort import exit_unless_released
from keepstep._distributed.signals import holding_sigterm
from keepstep._distributed.transport.mailbox import Mailbox, Question, Topic
from keepstep._distributed.transport.tree import Cancellation, Tree
from keepstep._errors import COMMON_ERRORS, RankFailedError

# A failed rank stays this long, so that the others can raise before a launcher kills them.
_GRACE_SECONDS = 8.0
_ABORT_ANSWER_SECONDS = 2.0


class Phase(enum.Enum):
    RUNNING = enum.auto()
    ABORTING = enum.auto()  # The groups are about to be aborted, so no new collective may start.
    ABORTED = enum.auto()
    FINISHED = enum.auto()  # Every rank has ended its run, so one that leaves has not died.


class _StopRequest(NamedTuple):
    cause: Failure
    counts: dict[GroupId, int]  # These are the failed rank's.


class _StopAnswer(NamedTuple):
    has_same_counts: bool
    checksum: int


def _merge_stop_answers(one: _StopAnswer, other: _StopAnswer) -> _StopAnswer:
    return _StopAnswer(one.has_same_counts and other.has_same_counts, one.checksum + other.checksum)


class Stop:
    """One rank's part in ending a run. The methods whose names begin with `_on` run on the listener."""

    def __init__(self, log: CollectiveLog, gate: Gate, mailbox: Mailbox, tree: Tree) -> None:
        self.cause: Failure | None = None
        self.phase = Phase.RUNNING
        self.deaths = Deaths(mailbox, tree, lambda: self.phase in (Phase.ABORTED, Phase.FINISHED))
        # One rank of the job calls this with the cause, before it tells the others.
        self.on_cause: Callable[[Failure], object] = lambda _: None
        # These run before an abort after which the host could go on with unfinished results, as under NCCL.
        self.before_abort: list[Callable[[], None]] = []
        self._log = log
        self._gate = gate
        self._mailbox = mailbox
        self._tree = tree
        self._failed_ranks_counts: dict[GroupId, int] = {}
        # This is the main thread, until it has unwound or is about to raise by itself.
        self._thread_to_interrupt: int | None = threading.get_ident()
        self._has_unwound = threading.Event()
        self._unanswered_stop: Question | None = None
        self._has_heard_stopped = False
        self._stop_topic = mailbox.subscribe("stop", self._on_stop, _merge_stop_answers)
        self._abort_topic = mailbox.subscribe("abort", self._on_abort)
        self._stopped_topic: Topic[bool, None] = mailbox.subscribe("stopped", self._on_stopped)

    def has_cause(self) -> bool:
        """Whether this rank has heard why the job stops."""
        return self.cause is not None

    def lost_peer(self) -> Failure | None:
        """The loss of a rank, if this one has seen any. A watchdog asks while the main thread is still."""
        return self.deaths.seen()

    def error_for(self, error: BaseException) -> BaseException:
        """Takes the exception that has ended this rank's run, and returns the one to raise.

        Collective: every rank calls it once. It returns when all ranks know the cause and what has become of
        the groups, or when the grace period is over.
        """
        with self._log.lock:
            self._thread_to_interrupt = None
        self._has_unwound.set()
        self._tree.cancel(Cancellation.RUN)

        failure = Failure.of(error, self._mailbox.rank)
        is_effect = isinstance(error, Abandoned | Stopped) or is_lost_peer(error) or is_lost_rank_error(error)
        is_exit = isinstance(error, SystemExit | KeyboardInterrupt | GeneratorExit)
        # A launcher sends SIGTERM to the survivors of a dead rank before they have said why they stop. After
        # an abort the signal is dropped, since the error ends the job.
        with holding_sigterm(is_dropped=lambda: self.phase is Phase.ABORTED):
            if is_timeout(error):
                # gloo has closed that group, so every peer may look dead.
                self.abort_all(failure)
            elif is_effect or (is_exit and self.deaths.seen() is not None):
                death = self.deaths.search(is_explained=self.has_cause)
                if death is not None:
                    self.abort_all(death)
            try:
                self._stop_together(failure, is_error=not is_exit)
            except RuntimeError:  # The store is gone.
                self._abort_groups()

        if is_effect and self.cause is not None:
            return self.cause.exception().with_traceback(error.__traceback__)
        if isinstance(error, (RankFailedError, *COMMON_ERRORS)) or not isinstance(error, Exception):
            return error
        return failure.exception(error)

    def _stop_together(self, failure: Failure, is_error: bool) -> None:
        """Takes the gentle way, as the rank that leads it or as one that answers."""
        mailbox = self._mailbox
        if self._has_heard_stopped:
            return
        if self.cause is None and mailbox.is_first("stop"):
            if is_error:
                self.on_cause(failure)
            request = _StopRequest(failure, self._log.counts())
            answers = mailbox.ask(self._stop_topic, request, _GRACE_SECONDS, self.deaths.has_dead_neighbour)
            are_groups_usable = not answers.silent and answers.merged == _StopAnswer(True, 0)
            mailbox.send_all(self._stopped_topic, are_groups_usable)
        elif mailbox.wait(self.has_cause, _GRACE_SECONDS) and self._unanswered_stop is not None:
            mailbox.answer(self._unanswered_stop, self._stop_answer())
        has_heard = mailbox.wait(lambda: self._has_heard_stopped, _GRACE_SECONDS + 2)
        if not has_heard or self.phase is Phase.ABORTING:
            self._abort_groups()

    def _on_stop(self, question: Question, request: _StopRequest) -> _StopAnswer | None:
        with self._log.lock:
            if self.cause is None:
                self.cause = request.cause
            self._failed_ranks_counts = request.counts
            self._gate.limit(request.counts)
            is_ahead = any(lead > 0 for lead in self._leads_over_failed_rank())
            # A main thread that is still running may issue more, so it answers itself once it has unwound.
            can_answer = self._thread_to_interrupt is None
            if not can_answer:
                self._unanswered_stop = question
        if is_ahead:
            self._abort_groups()
        if can_answer:
            return self._stop_answer()
        return None

    def _leads_over_failed_rank(self) -> list[int]:
        """How many more collectives this rank has issued than the failed one, in each group of both."""
        theirs = self._failed_ranks_counts
        own = self._log.counts()
        return [own[group_id] - theirs[group_id] for group_id in own if group_id in theirs]

    def _stop_answer(self) -> _StopAnswer:
        are_groups_intact = self.phase is not Phase.ABORTED and not self._log.has_lost_count
        has_same_counts = are_groups_intact and not any(self._leads_over_failed_rank())
        checksum = self._log.checksum()
        if checksum is None:
            checksum = 0
        return _StopAnswer(has_same_counts, checksum)

    def _on_stopped(self, _: Question | None, are_groups_usable: bool) -> None:
        if not are_groups_usable:
            self._abort_groups()
        self._has_heard_stopped = True

    def abort_all(self, cause: Failure, interrupts: bool = True) -> None:
        """Ends every rank's run with `cause`, and aborts the groups. Any thread but the listener may call it.

        A main thread that is about to raise by itself passes `interrupts=False`.
        """
        mailbox = self._mailbox
        if not interrupts:
            with self._log.lock:
                self._thread_to_interrupt = None
        try:
            if mailbox.is_first("abort"):
                self.on_cause(cause)
                # All ranks must know the cause before the first connection breaks.
                mailbox.ask(self._abort_topic, cause, _ABORT_ANSWER_SECONDS, self.deaths.has_dead_neighbour)
                mailbox.send_all(self._stopped_topic, False)
            elif not mailbox.wait(self.has_cause, _GRACE_SECONDS):
                # The first rank's cause is waited for, because this rank's own may be a mere effect of it.
                self.abort_alone(cause)
        except RuntimeError:  # The store is gone.
            self.abort_alone(cause)

    def abort_alone(self, cause: Failure) -> None:
        """Does what `abort_all` does, on a rank that can no longer reach the others."""
        self._on_abort(None, cause)
        if self._reports_alone():
            self.on_cause(cause)
        self._on_stopped(None, are_groups_usable=False)

    def _reports_alone(self) -> bool:
        """With no store to elect a rank, rank 0 reports the cause, or rank 1 if rank 0 is dead."""
        if 0 in self.deaths.neighbours():
            return self._mailbox.rank == 1
        return self._mailbox.rank == 0

    @contextlib.contextmanager
    def aborting_if_late(self, error: BaseException) -> Iterator[None]:
        """Surrounds telling the peers of an error in a way that needs them all, although one may be stuck."""
        timer = threading.Timer(_GRACE_SECONDS, self.abort_all, [Failure.of(error, self._mailbox.rank)])
        timer.name = "keepstep-grace"
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _on_abort(self, _: Question | None, cause: Failure) -> bool:
        """Answers only to show that this rank knows the cause."""
        with self._log.lock:
            if self.cause is None:
                self.cause = cause
            self._gate.shut()
            if self.phase is Phase.RUNNING:
                self.phase = Phase.ABORTING
        return True

    def _abort_groups(self) -> None:
        """Releases this rank's main thread from whatever collective or vote it is in, for good."""
        with self._log.lock:
            if self.phase is Phase.ABORTED:
                return
            self.phase = Phase.ABORTED
            self._gate.shut()
            if groups.any_is_asynchronous():
                # A host that waits in a device sync gets no error from an aborted collective, only garbage.
                for callback in self.before_abort:
                    callback()
                self._interrupt_main_thread()
        with contextlib.suppress(RuntimeError, ValueError):
            groups.abort_all()
        for link in list(self._tree.links.values()):
            link.abort()

    def _interrupt_main_thread(self) -> None:
        """Makes the main thread raise Stopped as soon as it runs Python code again."""
        thread = self._thread_to_interrupt
        if thread is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Stopped))
            exit_unless_released(thread, self._has_unwound, lambda: self.cause)
