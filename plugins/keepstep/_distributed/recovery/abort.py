"""Makes every rank raise when one has failed for good, wherever the others are.

Peers may still issue what the failed rank had issued; their first collective beyond that raises. If a
peer is already beyond it, the groups are aborted. Feeding it zeros instead could put them in a checkpoint.
A peer that only waits in a vote is released without that.
"""

import contextlib
import ctypes
import enum
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.log import CollectiveLog
from keepstep._distributed.failures import Failure, is_lost_peer, is_timeout
from keepstep._distributed.log.progress import GroupId
from keepstep._distributed.recovery.abandoning import Abandoned
from keepstep._distributed.recovery.last_resort import exit_unless_released
from keepstep._distributed.transport.mailbox import NO_ANSWER, Mailbox, Question, Topic
from keepstep._distributed.transport.tree import Tree
from keepstep._errors import COMMON_ERRORS, HangError, RankFailedError
from keepstep._report import rank_ranges

# How long a failed rank stays, so that the others can raise before a launcher kills them.
_GRACE_SECONDS = 8.0
_DYING_SECONDS = 4.0  # from the first of a killed process's connections to close, to the last
_InStep = tuple[bool, int]  # whether ranks have issued what the failed one had, and their checksum
_USUAL_DEATHS = (
    "The usual causes are a host that ran out of memory (see dmesg), a kill by a scheduler, and a crash in "
    "native code, as gloo's when the ranks' collectives differ in size."
)


class Phase(enum.Enum):
    RUNNING = enum.auto()
    ABORTING = enum.auto()  # the groups are about to be aborted, so no new collective may start
    ABORTED = enum.auto()
    FINISHED = enum.auto()  # every rank has ended its run, so one that leaves has not died


class Stopped(Exception):
    """Unwinds a rank whose peer has failed for good. `Stop.error_for` turns it into that failure."""


def _death_of(ranks: Collection[int]) -> Failure | None:
    message = f"{rank_ranges(ranks).capitalize()} died without raising an exception. {_USUAL_DEATHS}"
    return Failure.of(HangError(message)) if ranks else None


class Stop:
    def __init__(self, log: CollectiveLog, mailbox: Mailbox, tree: Tree) -> None:
        self.cause: Failure | None = None
        self.phase = Phase.RUNNING
        self.on_cause: Callable[[Failure], None] = lambda _: None  # called on one rank
        self.before_abort: list[Callable[[], None]] = []  # called if unfinished results may then be used
        self._log, self._mailbox, self._tree = log, mailbox, tree
        self._limits: dict[GroupId, int] = {}
        self._main_thread: int | None = threading.get_ident()  # None once it has unwound
        self._has_unwound = threading.Event()
        self._question: Question | None = None
        self._is_settled = False  # whether all ranks know the cause
        mailbox.topics["stop"] = Topic(self._on_stop, lambda a, b: (a[0] and b[0], a[1] + b[1]))
        mailbox.topics["gone"] = Topic(lambda *_: set(self._gone()), set.union)
        mailbox.topics |= {"stopped": Topic(self._on_stopped), "abort": Topic(self._on_abort)}

    def error_for(self, error: BaseException) -> BaseException:
        """Every rank calls it once, with what ended its run. Returns what to raise."""
        with self._log.lock:
            self._main_thread = None
        self._has_unwound.set()
        self._tree.cancel(is_final=True)
        # keepstep's own notice that a peer is missing says less than that peer's failure does.
        is_notice = type(error) is RankFailedError and "was lost" in str(error)
        is_effect = isinstance(error, Abandoned | Stopped) or is_lost_peer(error) or is_notice
        failure = Failure.of(error, self._mailbox.rank)
        is_exit = isinstance(error, SystemExit | KeyboardInterrupt | GeneratorExit)
        with self._holding_sigterm():
            if is_timeout(error):  # gloo has closed that group, and every peer may look dead
                self.abort_all(failure)
            elif (is_effect or (is_exit and self.loss_of_ranks())) and (loss := self._unexplained_loss()):
                self.abort_all(loss)
            try:
                self._settle(failure, not is_exit)
            except RuntimeError:  # the store is gone
                self.abort_groups()
        if self.cause and is_effect:
            return self.cause.exception().with_traceback(error.__traceback__)
        if isinstance(error, (RankFailedError, *COMMON_ERRORS)) or not isinstance(error, Exception):
            return error
        return failure.exception(error)

    @contextlib.contextmanager
    def _holding_sigterm(self) -> Iterator[None]:
        """A launcher sends it to the survivors of a dead rank, before they have said why they stop."""
        handler, received = signal.getsignal(signal.SIGTERM), []
        if handler is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, handler)
            if received and self.phase is not Phase.ABORTED:  # after an abort, the error ends the job
                signal.raise_signal(signal.SIGTERM)

    @contextlib.contextmanager
    def unless_told_in_time(self, error: BaseException) -> Iterator[None]:
        """Around telling the peers of an error in a way that needs them all, although one may be stuck."""
        timer = threading.Timer(_GRACE_SECONDS, self.abort_all, [Failure.of(error, self._mailbox.rank)])
        timer.name, timer.daemon = "keepstep-grace", True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _unexplained_loss(self) -> Failure | None:
        end = time.monotonic() + _DYING_SECONDS
        loss = self.loss_of_ranks()
        while not (loss or self._mailbox.wait(lambda: self.cause, 0.2)) and time.monotonic() < end:
            time.sleep(0.2 * self._mailbox.is_cut_off)
            loss = self.loss_of_ranks() or self._distant_loss()
        # A peer that has aborted its groups looks dead too, but its reason is on its way.
        return None if self._mailbox.wait(lambda: self.cause, 1.0) else self.loss_of_ranks() or loss

    def _distant_loss(self) -> Failure | None:
        """Only its neighbours can see that a rank is dead, and they may be busy. One rank asks them."""
        with contextlib.suppress(RuntimeError):  # the store is gone
            if self._mailbox.is_first(f"gone/{time.time() // 1}"):
                return _death_of(self._mailbox.ask("gone", None, 0.5).merged or ())
        return None

    def _settle(self, failure: Failure, is_error: bool) -> None:
        mailbox = self._mailbox
        if self._is_settled:
            return
        if self.cause is None and mailbox.is_first("stop"):
            if is_error:
                self.on_cause(failure)
            merged, silent = mailbox.ask("stop", (failure, self._log.counts()), _GRACE_SECONDS, self._gone)
            mailbox.send_all("stopped", not silent and merged == (True, 0))
        elif mailbox.wait(lambda: self.cause, _GRACE_SECONDS) and self._question:
            mailbox.answer(self._question, self._is_in_step())
        if not mailbox.wait(lambda: self._is_settled, _GRACE_SECONDS + 2) or self.phase is Phase.ABORTING:
            self.abort_groups()

    def _gone(self) -> list[int]:
        return [] if self.phase in (Phase.ABORTED, Phase.FINISHED) else self._tree.gone()

    def loss_of_ranks(self) -> Failure | None:
        """As far as this rank can see."""
        gone, is_running = self._gone(), self.phase not in (Phase.ABORTED, Phase.FINISHED)
        may_be_first = 0 in gone or (self._mailbox.rank and 0 not in self._tree.links)
        if self._mailbox.is_cut_off and may_be_first and is_running:  # a rank that left could not say why
            message = (
                "Rank 0 died or left, and took the store along. Look for an error in its output, or in "
                f"HangReport's file. If there is none, it died. {_USUAL_DEATHS}"
            )
            return Failure.of(HangError(message))
        return _death_of(gone)

    def abort_all(self, cause: Failure, interrupts: bool = True) -> None:
        """Ends every rank's run, with no hope of keeping the groups. Any thread may call it.

        A main thread that is about to raise by itself needs no `interrupts`.
        """
        mailbox = self._mailbox
        with self._log.lock:
            self._main_thread = self._main_thread if interrupts else None
        try:
            if not mailbox.is_first("abort"):
                # Without the first rank's cause, this one would announce its own error, a mere effect.
                if not mailbox.wait(lambda: self.cause, _GRACE_SECONDS):
                    self.abort(cause)
                return
            self.on_cause(cause)
            # All must know the cause before the first connection breaks.
            mailbox.ask("abort", cause, 2.0, self._gone)
            mailbox.send_all("stopped", False)
        except RuntimeError:  # the store is gone
            self.abort(cause)

    def abort(self, cause: Failure) -> None:
        """Like `abort_all`, on a rank that can no longer reach the others."""
        self._on_abort(None, cause)
        if self._mailbox.rank == int(0 in self._gone()):
            self.on_cause(cause)
        self._on_stopped(None, False)

    def _on_abort(self, _: object, cause: Failure) -> None:
        with self._log.lock:
            self.cause, self._log.gate = self.cause or cause, self._gate
            if self.phase is Phase.RUNNING:
                self.phase = Phase.ABORTING

    def abort_groups(self) -> None:
        with self._log.lock:
            if self.phase is Phase.ABORTED:
                return
            self.phase = Phase.ABORTED
            # A host that waits in a device sync gets no error from an aborted collective, only garbage.
            is_silent = groups.any_is_asynchronous()
            for callback in self.before_abort if is_silent else ():
                callback()
            if is_silent and self._main_thread is not None:
                thread = ctypes.c_ulong(self._main_thread)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Stopped))
                exit_unless_released(self._main_thread, self._has_unwound, lambda: self.cause)
        with contextlib.suppress(RuntimeError, ValueError):
            groups.abort_all()
        for link in list(self._tree.links.values()):
            link.abort()

    def _is_in_step(self) -> _InStep:
        """Whether this rank has issued exactly what the failed rank had, so that the groups stay usable."""
        is_even = all(self._limits.get(group_id, n) == n for group_id, n in self._log.counts().items())
        is_whole = self.phase is not Phase.ABORTED and not self._log.is_skewed
        return is_even and is_whole, self._log.checksum() or 0

    def _gate(self, group_id: GroupId, number: int) -> None:
        is_beyond = number > self._limits.get(group_id, 0 if group_id.pair else number)
        if is_beyond or self.phase in (Phase.ABORTING, Phase.ABORTED):
            raise Stopped

    def _on_stop(self, question: Question, content: tuple[Failure, dict[GroupId, int]]) -> Any:
        with self._log.lock:
            self.cause, self._limits = self.cause or content[0], content[1]
            self._log.gate = self._gate
            is_ahead = any(n > self._limits.get(group_id, n) for group_id, n in self._log.counts().items())
            has_unwound = self._main_thread is None
            self._question = None if has_unwound else question
        if is_ahead:
            self.abort_groups()
        return self._is_in_step() if has_unwound else NO_ANSWER

    def _on_stopped(self, _: object, is_in_step: bool) -> None:
        if not is_in_step:
            self.abort_groups()
        self._is_settled = True
