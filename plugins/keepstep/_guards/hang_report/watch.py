"""A thread that notices when its rank has stopped moving, and then asks all ranks where they are.

It reads a counter and a stack frame twice a second. While the job moves, it sends nothing.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from keepstep._distributed import Failure, GroupCoordinator
from keepstep._distributed.drain import Position
from keepstep._errors import HangError
from keepstep._guards.hang_report import diagnosis
from keepstep._guards.hang_report.diagnosis import Report, is_waiting, whereabouts
from keepstep._report import logger, rank_ranges
from keepstep._step import Host
from keepstep._tree import ModuleTree

_TICK, _STILL, _SURVEY_EVERY, _ANSWER_WITHIN = 0.5, 1.5, 3.0, 2.0  # seconds
_HISTORY = 256


class Watch:
    def __init__(self, coordinator: GroupCoordinator, host: Host, slow_after: Any, no_lockstep: bool) -> None:
        self._coordinator, self._host, self._slow_after = coordinator, host, slow_after
        self._offers_lockstep = no_lockstep
        self._main, self._directory = threading.get_ident(), os.getcwd()
        self._place: object = None
        self._since = time.monotonic()
        self._closing = threading.Event()
        coordinator.mailbox.handlers["survey"] = self._on_survey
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
        seconds = time.monotonic() - self._since
        # With a GPU, the host waits wherever it next syncs with the device.
        may_wait = self._coordinator.device.type != "cpu"
        return seconds if seconds >= _STILL and (may_wait or is_waiting(frame)) else 0.0

    def _on_survey(self, *_: Any) -> Report:
        log = self._coordinator.log
        names = ModuleTree(self._host.wrapped()).names
        where = whereabouts(sys._current_frames()[self._main], names, self._directory)
        where = where._replace(text=f"{where.text}   {self._coordinator.note}".strip())
        with log.lock:
            position, recent = Position(log.counts(), log.places()), log.recent()[-_HISTORY:]
            return Report(self._host.step_count(), position, recent, self._seconds_blocked() > 0, where)

    def _run(self) -> None:
        coordinator, mailbox = self._coordinator, self._coordinator.mailbox
        while not self._closing.wait(_TICK) and coordinator.stop.cause is None:
            if not (seconds := self._seconds_blocked()):
                continue
            try:
                # One rank asks for all, so the store's traffic grows with the ranks and not their square.
                if not mailbox.is_cut_off and mailbox.is_first(f"survey/{time.time() // _SURVEY_EVERY}"):
                    self._survey(seconds)
            except Exception:  # a fault in the watching must not end the job
                logger.debug("keepstep: a survey failed", exc_info=True)
            if coordinator.mailbox.is_cut_off and (loss := coordinator.stop.loss_of_ranks()):
                coordinator.stop.abort(loss)

    def _ask(self) -> dict[int, Report]:
        ask, gone = self._coordinator.mailbox.ask, self._coordinator.gone
        return ask("survey", None, _ANSWER_WITHIN, lambda late: self._closing.is_set() or gone(late))

    def _survey(self, seconds: float) -> None:
        coordinator, reports = self._coordinator, self._ask()
        is_incomplete = len(reports) < coordinator.size and coordinator.stop.cause is None
        if is_incomplete and (loss := coordinator.stop.loss_of_ranks()):
            coordinator.stop.abort_all(loss)
        elif diagnosis.deadlock(reports) and not self._closing.wait(_TICK):
            again = self._ask()  # the reports were not all taken at one instant
            blocked = [rank for rank in again if again[rank].is_blocked and rank in reports]
            is_same = all(reports[rank].position == again[rank].position for rank in blocked)
            if is_same and (
                message := diagnosis.deadlock(again, self._offers_lockstep, self._host.hang_advice)
            ):
                coordinator.stop.abort_all(Failure.of(HangError(message)))
        elif self._slow_after and seconds >= self._slow_after:
            self._tell_who_is_slow(reports, seconds, int(math.log2(seconds / self._slow_after)))

    def _tell_who_is_slow(self, reports: Mapping[int, Report], seconds: float, doublings: int) -> None:
        awaited = set[int]().union(*diagnosis.awaited(reports).values())
        slow = {rank for rank in awaited if not reports[rank].is_blocked}
        silent = [rank for rank in range(self._coordinator.size) if rank not in reports]
        progress = sum(sum(report.position.counts.values()) for report in reports.values())
        if (slow or silent) and self._coordinator.mailbox.is_first(f"slow/{progress}/{doublings}"):
            lines = [diagnosis.table(reports, sorted(slow), {})] if slow else []
            lines += [f"  {rank_ranges(silent)}   alive, but too busy to answer"] if silent else []
            waited, step = rank_ranges([*slow, *silent]), self._host.step_count()
            headline = f"keepstep: HangReport: waited {int(seconds)} s for {waited}, at step {step}."
            logger.warning("\n".join([headline, *lines]))
