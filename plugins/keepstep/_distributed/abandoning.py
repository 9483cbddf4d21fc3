"""Abandons a step on all ranks when one fails: freeze the ranks, then drain their process groups.

The first rank to fail leads. Every rank's listener freezes it, so that its next collective raises, and
reports how far it has come. The leader tells each rank which collectives a peer has issued and it has
not. Issuing those with zeros releases whoever is blocked, and leaves every group usable.
"""

from functools import partial
from typing import Any

import torch

from keepstep._distributed.c10d.log import CollectiveLog
from keepstep._distributed.drain import Collective, Position, common_counts, plan
from keepstep._distributed.mailbox import NO_ANSWER, GiveUp, Mailbox
from keepstep._errors import RankFailedError


class Abandoned(Exception):
    """Unwinds a rank whose peer has failed. The user never sees it."""


class Abandonment:
    def __init__(self, log: CollectiveLog, mailbox: Mailbox, seconds: float, give_up: GiveUp) -> None:
        self.is_frozen = False
        self._log, self._mailbox, self._seconds, self._give_up = log, mailbox, seconds, give_up
        self._attempt = 0
        self._early_question: tuple[int, int] | None = None
        self._dummies: list[Collective] | None = None
        mailbox.handlers |= {"freeze": self._on_freeze, "drain": self._on_drain}
        mailbox.handlers["ahead"] = lambda _, __, common: log.recent(after=common)

    def begin_attempt(self) -> None:
        with self._log.lock:
            self._attempt += 1
            question, self._early_question = self._early_question, None
            if question is not None:
                self._mailbox.answer(*question, self._freeze())

    def drain(self, device: torch.device) -> None:
        """Every rank calls it once, after its attempt has unwound. Collective."""
        if not self.is_frozen and self._mailbox.is_first(f"abandon/{self._attempt}"):
            self._lead()
        is_hopeless = partial(self._give_up, range(self._mailbox.world))
        if not self._mailbox.wait(lambda: self._dummies is not None, self._seconds, is_hopeless):
            raise RankFailedError("A rank was lost while the others were abandoning a step.")
        with self._log.lock:
            dummies, self._dummies, self.is_frozen = self._dummies or [], None, False
            if self._log.gate is _refuse:
                self._log.gate = None
        self._log.issue_dummies(dummies, device)

    def _lead(self) -> None:
        positions = self._ask("freeze", self._attempt)
        ahead = self._ask("ahead", common_counts(positions))
        for rank, dummies in plan(positions, ahead).items():
            self._mailbox.send(rank, "drain", dummies)

    def _ask(self, topic: str, content: Any) -> dict[int, Any]:
        answers = self._mailbox.ask(topic, content, self._seconds, self._give_up)
        if missing := [rank for rank in range(self._mailbox.world) if rank not in answers]:
            raise RankFailedError(f"Rank {missing[0]} was lost while the others were abandoning a step.")
        return answers

    def _freeze(self) -> Position:
        self.is_frozen = True
        self._log.gate = self._log.gate or _refuse
        return Position(self._log.counts(), self._log.places())

    def _on_freeze(self, sender: int, question: int, attempt: int) -> Any:
        with self._log.lock:
            if attempt == self._attempt:
                return self._freeze()
            self._early_question = sender, question  # this rank has yet to finish the previous attempt
            return NO_ANSWER

    def _on_drain(self, _: int, __: int, dummies: list[Collective]) -> None:
        self._dummies = dummies


def _refuse(*_: object) -> None:
    raise Abandoned
