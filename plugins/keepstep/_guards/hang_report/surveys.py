"""Asks all ranks where they are, and words the report."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from keepstep._distributed import GroupCoordinator
from keepstep._distributed.c10d import flight_recorder, groups
from keepstep._distributed.log.mismatches import DEADLOCK
from keepstep._distributed.log.progress import GroupId, History, merge_ranks, unsettled
from keepstep._distributed.transport.mailbox import Topic
from keepstep._frames import is_library_file
from keepstep._guards.hang_report import diagnosis
from keepstep._guards.hang_report.advice import Advisor
from keepstep._guards.hang_report.diagnosis import Place, Survey, merge_surveys
from keepstep._guards.hang_report.whereabouts import whereabouts
from keepstep._step import Host
from keepstep._tree import ModuleTree

_ANSWER_WITHIN = 2.0  # seconds


class Surveys:
    def __init__(
        self, coordinator: GroupCoordinator, host: Host, has_lockstep: bool, is_blocked: Callable[[], bool]
    ) -> None:
        self._coordinator, self._host = coordinator, host
        self._advisor, self._is_blocked = Advisor(host, has_lockstep), is_blocked
        self._main, self._directory = threading.get_ident(), os.getcwd() + os.sep
        coordinator.mailbox.topics["survey"] = Topic(lambda *_: self._own_survey(), merge_surveys)
        coordinator.mailbox.topics["history"] = Topic(lambda _, ids: self._own_history(ids), merge_ranks)
        coordinator.explain = self._explain

    def ask(self, give_up: Callable[[], Any]) -> tuple[Survey, History, list[int]]:
        """With the ranks that have not answered. Any thread of any rank may call it."""
        ask = self._coordinator.mailbox.ask
        survey, silent = ask("survey", None, _ANSWER_WITHIN, give_up)
        group_ids = unsettled(survey.progress) if survey else []
        history = ask("history", group_ids, _ANSWER_WITHIN, give_up).merged if group_ids else None
        return survey or Survey({}, {}), history or {}, silent

    def report(
        self, survey: Survey, history: History, otherwise: str = "running", outcome: str = DEADLOCK
    ) -> str:
        steps = sorted({place.step for place in survey.places})
        when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
        table = diagnosis.table(survey, history, otherwise=otherwise)
        return "\n".join(
            [f"Ranks disagree at {when}, {outcome}.", table, self._advisor.advice(survey.places, history)]
        )

    def _explain(self, outcome: str) -> str:
        """For ranks that have found out in a vote that they disagree. Collective."""
        survey = self._coordinator.all_reduce(self._own_survey(), merge_surveys)
        history = self._coordinator.all_reduce(self._own_history(unsettled(survey.progress)), merge_ranks)
        return self.report(survey, history, "vote", outcome)

    def _own_survey(self) -> Survey:
        log, names = self._coordinator.log, ModuleTree(self._host.wrapped()).names
        where = whereabouts(sys._current_frames()[self._main], names, self._directory)
        where = where._replace(text=f"{where.text}   {self._coordinator.note}".strip())
        device, branches = self._device_place(), tuple(self._host.branches())
        with log.lock:
            place = Place(self._host.step_count(), self._is_blocked(), where, *device, branches)
            return Survey({place: 1 << log.rank}, log.progress(with_votes=True), log.sees_all)

    def _device_place(self) -> tuple[str, bool]:
        """On gloo a host waits for its collectives, so its stack says the same."""
        if not (groups.any_is_asynchronous() and (found := flight_recorder.oldest_unfinished())):
            return "", False
        lines = (f"{file}:{line} {name}" for file, line, name in found.frames if not is_library_file(file))
        line = next(lines, "").removeprefix(self._directory)
        return found.text + f", from {line}" * bool(line), found.has_started

    def _own_history(self, group_ids: list[GroupId]) -> History:
        history = self._coordinator.log.history(group_ids).items()
        return {each._replace(line=each.line.removeprefix(self._directory)): ranks for each, ranks in history}
