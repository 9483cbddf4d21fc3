"""A thread that notices when its rank has stopped moving, and finds out whether that is for good.

Four times a second it reads a counter and a stack frame, and swaps a few bytes with the rank's neighbours.
Only if those show that the ranks have diverged, or if a wait lasts long, does it survey all ranks.
"""

import sys
import threading
import time
from contextlib import suppress

from keepstep._distributed import Failure, GroupCoordinator
from keepstep._distributed.c10d import groups
from keepstep._distributed.log.progress import ranks_in
from keepstep._errors import HangError
from keepstep._frames import users_line
from keepstep._guards.hang_report import diagnosis
from keepstep._guards.hang_report.heartbeats import Heartbeats
from keepstep._guards.hang_report.stacks import is_waiting
from keepstep._guards.hang_report.surveys import Findings, Surveyor
from keepstep._report import fingerprint, logger, rank_ranges
from keepstep._step import Host

_TICK_SECONDS = 0.25
_BLOCKED_AFTER_SECONDS = 1.0
# However many ranks suspect a deadlock, the job makes one survey in this time.
_SURVEY_PERIOD_SECONDS = 3.0
_LONGEST_PERIOD_SECONDS = 30


class Watchdog:
    """It watches the thread that makes it, from then until `close`."""

    def __init__(
        self, coordinator: GroupCoordinator, host: Host | None, slow_after: float | None, has_lockstep: bool
    ) -> None:
        """A script's own loop has no `host`."""
        self._coordinator = coordinator
        self._host = host
        self._slow_after = slow_after
        self._main_thread = threading.get_ident()
        self._position: object = None
        self._still_since = time.monotonic()
        # These two are the times of the latest survey and warning, in seconds into the present wait.
        self._surveyed_at = 0.0
        self._warned_at = 0.0
        self._heartbeats = Heartbeats(coordinator.log, coordinator.tree, coordinator.stop.deaths.last_seen)
        self._surveyor = Surveyor(coordinator, host, has_lockstep, lambda: self.seconds_blocked() > 0)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="keepstep-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.wait(_TICK_SECONDS) and not self._coordinator.stop.has_cause():
            try:
                self._tick()
            except Exception:
                # A fault in the watchdog must not end the job.
                logger.debug("keepstep: a survey failed", exc_info=True)

    def seconds_blocked(self) -> float:
        """Gives 0 unless the main thread has stood still for a while, and may be waiting for its peers."""
        frame = sys._current_frames()[self._main_thread]
        position = (self._coordinator.log.total, id(frame.f_code), frame.f_lasti)
        if position != self._position:
            self._position = position
            self._still_since = time.monotonic()
            self._surveyed_at = 0.0
            self._warned_at = 0.0
        seconds = time.monotonic() - self._still_since
        if seconds < _BLOCKED_AFTER_SECONDS:
            return 0.0
        # With NCCL, the host waits wherever it next syncs with the device, so any line may be a wait.
        if is_waiting(frame) or groups.any_is_asynchronous():
            return seconds
        return 0.0

    def _tick(self) -> None:
        seconds = self.seconds_blocked()
        line = users_line(sys._current_frames()[self._main_thread])
        has_diverged = False
        with suppress(RuntimeError):  # A link may be closed.
            has_diverged = self._heartbeats.beat(seconds > 0, line)
        if not seconds:
            return

        # A heartbeat that is awaited does not fail when its sender dies, so the links are tested too.
        death = self._coordinator.stop.lost_peer()
        if death is not None:
            self._stop_after(death)
        elif self._slow_after and seconds >= max(self._slow_after, 2 * self._warned_at):
            self._warned_at = seconds
            findings = self._survey("slow", min(self._slow_after, _LONGEST_PERIOD_SECONDS))
            if findings is not None:
                self._warn_of_stragglers(findings, seconds, self._slow_after)
        elif has_diverged and seconds >= self._next_survey_at():
            self._surveyed_at = seconds
            self._survey("diverged", _SURVEY_PERIOD_SECONDS)

    def _next_survey_at(self) -> float:
        """Surveys back off, because ranks such as a pipeline's stages may diverge for long and be healthy."""
        return self._surveyed_at + min(self._surveyed_at, _LONGEST_PERIOD_SECONDS)

    def _stop_after(self, death: Failure) -> None:
        mailbox = self._coordinator.mailbox
        stop = self._coordinator.stop
        # A peer that has stopped for a reason looks dead too, and that reason may be on its way.
        if mailbox.wait(stop.has_cause, 2 * _TICK_SECONDS):
            return
        if mailbox.has_lost_store:
            stop.abort_alone(death)
        else:
            stop.abort_all(death)

    def _survey(self, reason: str, period: float) -> Findings | None:
        """Surveys the ranks unless a peer has in this period, and aborts the job if they are deadlocked.

        It returns the findings if they show no sign of a deadlock.
        """
        mailbox = self._coordinator.mailbox
        if not mailbox.is_listening or not mailbox.is_first(f"{reason}/{time.time() // period}"):
            return None
        first = self._surveyor.ask(self._closing.is_set)
        if not diagnosis.is_deadlock(first.survey, first.history) or self._closing.wait(_TICK_SECONDS):
            return first
        # Ranks answer at different instants, so only a second survey in which none has moved is proof.
        second = self._surveyor.ask(self._closing.is_set)
        blocked = second.survey.blocked()
        has_moved = second.survey.progress_of(blocked) != first.survey.progress_of(blocked)
        if not has_moved and diagnosis.is_deadlock(second.survey, second.history):
            report = self._surveyor.report(second.survey, second.history)
            self._coordinator.stop.abort_all(Failure.of(HangError(report)))
        return None

    def _warn_of_stragglers(self, findings: Findings, seconds: float, slow_after: float) -> None:
        survey, history, silent = findings
        stragglers = diagnosis.stragglers(survey)
        if not stragglers and not silent:
            return
        # One rank warns of each wait, and again whenever its length has doubled.
        wait_id = fingerprint((self._coordinator.log.verified_votes, survey.progress_of(survey.blocked())))
        doublings = int(seconds // slow_after).bit_length()
        if not self._coordinator.mailbox.is_first(f"warned/{wait_id}/{doublings}"):
            return

        awaited = rank_ranges([*ranks_in(stragglers), *silent])
        when = ""
        if self._host is not None:
            step = min([self._host.step_count(), *(state.step for state in survey.states)])
            when = f", at step {step}"
        lines = [f"keepstep: HangReport: waited {int(seconds)} s for {awaited}{when}."]
        if stragglers:
            lines.append(diagnosis.table(survey, history, stragglers))
        if silent:
            lines.append(f"  {rank_ranges(silent)}   alive, but too busy to answer")
        logger.warning("\n".join(lines))
