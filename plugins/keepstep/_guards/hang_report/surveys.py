"""Asks all ranks where they are, and words the report."""

import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from keepstep._distributed import GroupCoordinator
from keepstep._distributed.c10d import flight_recorder, groups
from keepstep._distributed.log.collectives import GroupId
from keepstep._distributed.log.mismatches import DEADLOCK
from keepstep._distributed.log.progress import History, merge_ranks, unsettled_groups
from keepstep._distributed.transport.mailbox import Question
from keepstep._frames import is_library_file, raising_line
from keepstep._guards.hang_report import diagnosis
from keepstep._guards.hang_report.advice import Advisor
from keepstep._guards.hang_report.diagnosis import DeviceState, RankState, Survey, merge_surveys
from keepstep._guards.hang_report.stacks import summarize_stack
from keepstep._step import Branch, Host
from keepstep._tree import ModuleTree

_ANSWER_SECONDS = 2.0


class Findings(NamedTuple):
    survey: Survey
    history: History  # It covers only the groups in which the survey shows the ranks to differ.
    silent: list[int]  # These ranks have not answered.


class Surveyor:
    """Answers surveys on the mailbox's listener, while the main thread may be blocked, and starts them."""

    def __init__(
        self,
        coordinator: GroupCoordinator,
        host: Host | None,
        has_lockstep: bool,
        is_blocked: Callable[[], bool],
    ) -> None:
        self._coordinator = coordinator
        self._host = host
        self._advisor = Advisor(host, has_lockstep)
        self._is_blocked = is_blocked
        self._main_thread = threading.get_ident()
        self._directory = os.getcwd() + os.sep
        mailbox = coordinator.mailbox
        self._survey_topic = mailbox.subscribe("survey", self._on_survey, merge_surveys)
        self._history_topic = mailbox.subscribe("history", self._on_history, merge_ranks)
        coordinator.explain = self._explain

    def ask(self, give_up: Callable[[], bool]) -> Findings:
        """Surveys all ranks through the store. Any one rank may call it, and the others need not."""
        mailbox = self._coordinator.mailbox
        answers = mailbox.ask(self._survey_topic, None, _ANSWER_SECONDS, give_up)
        if answers.merged is None:
            return Findings(Survey({}, {}), {}, answers.silent)
        group_ids = unsettled_groups(answers.merged.progress)
        if group_ids:
            history = mailbox.ask(self._history_topic, group_ids, _ANSWER_SECONDS, give_up).merged
            if history is not None:
                return Findings(answers.merged, history, answers.silent)
        return Findings(answers.merged, {}, answers.silent)

    def report(
        self, survey: Survey, history: History, otherwise: str = "running", outcome: str = DEADLOCK
    ) -> str:
        """The text of the HangError: a headline that ends in `outcome`, a table of the ranks, and advice."""
        steps = sorted({state.step for state in survey.states})
        if self._host is None:
            when = ""
        elif len(steps) > 1:
            when = f" at steps {steps[0]} to {steps[-1]}"
        else:
            when = f" at step {steps[0]}"
        table = diagnosis.table(survey, history, otherwise=otherwise)
        advice = self._advisor.advice(survey.states, history)
        return f"Ranks disagree{when}, {outcome}.\n{table}\n{advice}"

    def _explain(self, outcome: str) -> str:
        """Collective: all ranks have found out in a vote that they disagree, and all get the same report."""
        survey = self._coordinator.all_reduce(self._own_survey(), merge_surveys)
        own_history = self._own_history(unsettled_groups(survey.progress))
        history = self._coordinator.all_reduce(own_history, merge_ranks)
        return self.report(survey, history, "vote", outcome)

    def _on_survey(self, _: Question, __: None) -> Survey:
        return self._own_survey()

    def _on_history(self, _: Question, group_ids: list[GroupId]) -> History:
        return self._own_history(group_ids)

    def _own_survey(self) -> Survey:
        log = self._coordinator.log
        names = {}
        branches: tuple[Branch, ...] = ()
        step = 0
        if self._host is not None:
            names = ModuleTree(self._host.wrapped()).names
            branches = tuple(self._host.branches())
            step = self._host.step_count()
        stack = summarize_stack(sys._current_frames()[self._main_thread], names, self._directory)
        parts = [stack.text, self._coordinator.note, self._exception_under_way()]
        stack = stack._replace(text="   ".join(part for part in parts if part))
        device = self._device_state()
        # Under the lock, the rank cannot move on between saying that it is blocked and giving its counts.
        with log.lock:
            state = RankState(step, self._is_blocked(), stack, device, branches)
            return Survey({state: 1 << log.rank}, log.progress(with_votes=True), log.sees_all)

    def _exception_under_way(self) -> str:
        """A collective in a `finally` clause would otherwise hide the exception that has led there."""
        error: object = sys._current_exceptions().get(self._main_thread)
        if isinstance(error, tuple):
            # Before Python 3.12 it has the form of `sys.exc_info()`.
            error = error[1]
        if not isinstance(error, Exception):
            return ""
        first_line = str(error).partition("\n")[0]
        place = raising_line(error).removeprefix(self._directory)
        return f"after {type(error).__name__}: {first_line:.200} (at {place or 'an unknown line'})"

    def _device_state(self) -> DeviceState:
        if not groups.any_is_asynchronous():
            # On gloo a host waits for its collectives, so its stack says the same.
            return DeviceState()
        unfinished = flight_recorder.oldest_unfinished()
        if unfinished is None:
            return DeviceState()
        text = unfinished.text
        for file, line, function in unfinished.frames:
            if not is_library_file(file):
                text += f", from {file.removeprefix(self._directory)}:{line} {function}"
                break
        return DeviceState(text, unfinished.has_started)

    def _own_history(self, group_ids: list[GroupId]) -> History:
        history = {}
        for issued, ranks in self._coordinator.log.history(group_ids).items():
            history[issued._replace(line=issued.line.removeprefix(self._directory))] = ranks
        return history
