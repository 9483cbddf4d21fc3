"""A thread that notices when its rank has stopped moving, and finds out whether that is for good.

It reads a counter and a stack frame four times a second, and swaps a few bytes with the rank's neighbours.
"""

import sys
import threading
import time
from contextlib import suppress

from keepstep._distributed import Failure, GroupCoordinator
from keepstep._distributed.c10d import groups
from keepstep._distributed.log.progress import History, ranks_in
from keepstep._errors import HangError
from keepstep._guards.hang_report import diagnosis
from keepstep._guards.hang_report.diagnosis import Survey
from keepstep._guards.hang_report.pulses import Pulses
from keepstep._guards.hang_report.surveys import Surveys
from keepstep._guards.hang_report.whereabouts import is_waiting
from keepstep._report import fingerprint, logger, rank_ranges
from keepstep._step import Host

_TICK, _STILL, _SURVEY_EVERY = 0.25, 1.0, 3.0  # seconds


class Watch:
    def __init__(
        self, coordinator: GroupCoordinator, host: Host, slow_after: float | None, has_lockstep: bool
    ) -> None:
        self._coordinator, self._host, self._slow_after = coordinator, host, slow_after
        self._surveys = Surveys(coordinator, host, has_lockstep, lambda: self._seconds_blocked() > 0)
        self._pulses = Pulses(coordinator.log, coordinator.tree)
        self._main, self._since = threading.get_ident(), time.monotonic()
        self._place: object = None
        self._surveyed_at = self._told_at = 0.0  # seconds into the present wait
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="keepstep-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _seconds_blocked(self) -> float:
        """0 unless the main thread has stood still for a while, and may be waiting for a collective."""
        frame = sys._current_frames()[self._main]
        if (place := (self._coordinator.log.total, id(frame.f_code), frame.f_lasti)) != self._place:
            self._place, self._since = place, time.monotonic()
            self._surveyed_at = self._told_at = 0.0
        seconds = time.monotonic() - self._since
        # With NCCL, the host waits wherever it next syncs with the device.
        return seconds if seconds >= _STILL and (is_waiting(frame) or groups.any_is_asynchronous()) else 0.0

    def _run(self) -> None:
        while not self._closing.wait(_TICK) and self._coordinator.stop.cause is None:
            try:
                self._look(self._seconds_blocked())
            except Exception:  # a fault in the watching must not end the job
                logger.debug("keepstep: a survey failed", exc_info=True)

    def _look(self, seconds: float) -> None:
        mailbox, stop, has_parted = self._coordinator.mailbox, self._coordinator.stop, False
        with suppress(RuntimeError):  # a link is closed
            has_parted = self._pulses.has_parted(seconds > 0)
        if not seconds:
            return
        if loss := stop.loss_of_ranks():  # a pulse that is awaited does not fail when its sender dies
            if not mailbox.wait(lambda: stop.cause, 2 * _TICK):  # a peer that has stopped looks dead too
                stop.abort(loss) if mailbox.is_cut_off else stop.abort_all(loss)
        elif self._slow_after and seconds >= max(self._slow_after, 2 * self._told_at):
            self._told_at = seconds
            self._survey("slow", min(self._slow_after, 30), seconds)
        elif has_parted and seconds >= min(2 * self._surveyed_at, self._surveyed_at + 30):
            self._surveyed_at = seconds
            self._survey("parted", _SURVEY_EVERY)

    def _survey(self, reason: str, period: float, slow_seconds: float = 0) -> None:
        """One rank asks for all, and at most once in a period."""
        coordinator = self._coordinator
        if not coordinator.mailbox.is_first(f"{reason}/{time.time() // period}"):
            return
        survey, history, silent = self._surveys.ask(self._closing.is_set)
        if diagnosis.is_deadlock(survey, history) and not self._closing.wait(_TICK):
            again, history, _ = self._surveys.ask(self._closing.is_set)  # ranks answer at different instants
            if _blocked_progress(again, again) == _blocked_progress(survey, again) and diagnosis.is_deadlock(
                again, history
            ):
                coordinator.stop.abort_all(Failure.of(HangError(self._surveys.report(again, history))))
        elif slow_seconds:
            self._tell_who_is_slow(survey, history, silent, slow_seconds)

    def _tell_who_is_slow(self, survey: Survey, history: History, silent: list[int], seconds: float) -> None:
        slow, doublings = diagnosis.stalled(survey), int(seconds // (self._slow_after or 1)).bit_length()
        wait = fingerprint((self._coordinator.log.verified_votes, _blocked_progress(survey, survey)))
        if (slow or silent) and self._coordinator.mailbox.is_first(f"told/{wait}/{doublings}"):
            lines = [diagnosis.table(survey, history, slow)] if slow else []
            lines += [f"  {rank_ranges(silent)}   alive, but too busy to answer"] if silent else []
            waited = rank_ranges([*ranks_in(slow), *silent])
            step = min([self._host.step_count(), *(place.step for place in survey.places)])
            headline = f"keepstep: HangReport: waited {int(seconds)} s for {waited}, at step {step}."
            logger.warning("\n".join([headline, *lines]))


def _blocked_progress(survey: Survey, blocked_in: Survey) -> object:
    blocked = blocked_in.blocked()
    found = (
        (key, at, ranks & blocked)
        for key, each in survey.progress.items()
        for at, ranks in each.ranks.items()
    )
    return sorted((key, at, f"{ranks:x}") for key, at, ranks in found if ranks)
