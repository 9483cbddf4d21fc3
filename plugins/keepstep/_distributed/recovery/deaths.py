"""Finds out which rank has died without raising. Only its neighbours in the tree can see that."""

import contextlib
import time
from collections.abc import Callable, Mapping

from keepstep._distributed.failures import Failure
from keepstep._distributed.transport.mailbox import Mailbox, Question
from keepstep._distributed.transport.tree import Tree
from keepstep._errors import HangError
from keepstep._report import rank_ranges, rank_table

# The connections of a killed process close one by one, over as much as this time.
_DYING_SECONDS = 4.0
_POLL_SECONDS = 0.2
_USUAL_CAUSES = (
    "The usual causes are a host that ran out of memory (see dmesg), a kill by a scheduler, and a crash in "
    "native code, as gloo's when the ranks' collectives differ in size."
)


class Deaths:
    """Turns closed connections into a failure that names the dead ranks."""

    def __init__(self, mailbox: Mailbox, tree: Tree, may_have_left: Callable[[], bool]) -> None:
        """Once `may_have_left` is true, peers close their connections on purpose, and none counts as dead."""
        # A watchdog fills this with the line at which each neighbour was at its latest heartbeat.
        self.last_seen: dict[int, str] = {}
        self._mailbox = mailbox
        self._tree = tree
        self._may_have_left = may_have_left
        self._topic = mailbox.subscribe("gone", self._on_question, lambda one, other: one | other)

    def neighbours(self) -> list[int]:
        """The neighbours that have died."""
        if self._may_have_left():
            return []
        return self._tree.dead_neighbours()

    def has_dead_neighbour(self) -> bool:
        return bool(self.neighbours())

    def seen(self) -> Failure | None:
        """The death that this rank can see by itself, if there is one. It does not wait."""
        dead = self.neighbours()
        if self._mailbox.has_lost_store and not self._may_have_left():
            # Rank 0 usually hosts the store. A rank that has no link to it cannot check, and assumes so.
            cannot_see_rank_0 = self._mailbox.rank != 0 and 0 not in self._tree.links
            if 0 in dead or cannot_see_rank_0:
                message = (
                    "Rank 0 died or left, and took the store along. Look for an error in its output, or in "
                    f"HangReport's file. If there is none, it died. {_USUAL_CAUSES}"
                )
                if self.last_seen.get(0):
                    message += f"\nIt was last seen at {self.last_seen[0]}"
                return Failure.of(HangError(message))
        return _death_of(self._with_lines(dead))

    def search(self, is_explained: Callable[[], bool]) -> Failure | None:
        """Looks for a dead rank for a few seconds, after this rank has lost a connection.

        It returns None as soon as a peer has told why the job stops, which is what `is_explained` tests.
        """
        deadline = time.monotonic() + _DYING_SECONDS
        death = self.seen()
        while death is None:
            if self._mailbox.wait(is_explained, _POLL_SECONDS) or time.monotonic() >= deadline:
                break
            if self._mailbox.has_lost_store:
                time.sleep(_POLL_SECONDS)  # With no listener, the wait above returns at once.
            death = self.seen()
            if death is None:
                death = self._ask_all_ranks()

        # A peer that has aborted its groups looks dead too, but its reason is on its way.
        if self._mailbox.wait(is_explained, 1.0):
            return None
        # More connections may have closed in the meantime.
        latest = self.seen()
        if latest is not None:
            return latest
        return death

    def _ask_all_ranks(self) -> Failure | None:
        """The dead rank's neighbours may be busy, so one rank a second asks their listeners."""
        with contextlib.suppress(RuntimeError):  # The store may be gone.
            if self._mailbox.is_first(f"gone/{time.time() // 1}"):
                dead = self._mailbox.ask(self._topic, None, 0.5).merged
                if dead is not None:
                    return _death_of(dead)
        return None

    def _on_question(self, _: Question, __: None) -> dict[int, str]:
        return self._with_lines(self.neighbours())

    def _with_lines(self, ranks: list[int]) -> dict[int, str]:
        return {rank: self.last_seen.get(rank, "") for rank in ranks}


def _death_of(lines: Mapping[int, str]) -> Failure | None:
    """Takes the line at which each dead rank was last seen, which may be empty."""
    if not lines:
        return None
    message = f"{rank_ranges(lines).capitalize()} died without raising an exception. {_USUAL_CAUSES}"
    known = {rank: f"was last seen at {line}" for rank, line in lines.items() if line}
    if known:
        message += f"\n{rank_table(known)}"
    return Failure.of(HangError(message))
