"""How a job stops if keepstep only looks on, and the script is free to end each rank when it likes.

Ranks need not end together there, and one may go on alone to save or upload. So the first rank that leaves
only tells the others how many collectives it has issued. Its absence is an error just for a rank that has
issued more, and is stuck. After that notice the ranks exchange nothing, since the store may leave too.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from keepstep._distributed.c10d import groups
from keepstep._distributed.failures import Failure
from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._distributed.log.collectives import GroupId
from keepstep._distributed.log.mismatches import SAME_ORDER
from keepstep._distributed.recovery.abort import Phase, Stop
from keepstep._distributed.recovery.gate import Gate
from keepstep._distributed.transport.mailbox import Mailbox, Question
from keepstep._distributed.transport.tree import Tree
from keepstep._errors import HangError
from keepstep._report import rank_table

# A peer answers at once unless it holds the GIL. One that misses the notice would take this rank for dead, so
# a rank that has finished waits much longer for it than one that has failed.
_FINISHED_PATIENCE_SECONDS = 30.0
_FAILED_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.25
_LINGER_SECONDS = 1.0


class Departure(NamedTuple):
    rank: int
    counts: dict[GroupId, int]
    how: str
    failure: Failure | None  # This is the exception, if any, that was under way as the rank left.


class OwnLoopStop(Stop):
    """A Stop that interrupts no rank which can still get on by itself."""

    def __init__(self, log: CollectiveLog, gate: Gate, mailbox: Mailbox, tree: Tree) -> None:
        super().__init__(log, gate, mailbox, tree)
        self.departure: Departure | None = None
        # These tell whether the main thread waits for a collective, and where in the user's code it is.
        self.is_stuck: Callable[[], bool] = lambda: False
        self.position: Callable[[], str] = lambda: ""
        self._leaving_topic = mailbox.subscribe("leaving", self._on_leaving)

    def leave(self, how: str, failure: Failure | None) -> bool:
        """Tells the peers, unless another rank has left before. Returns whether this rank is the first."""
        mailbox = self._mailbox
        patience = _FINISHED_PATIENCE_SECONDS
        if failure is not None:
            patience = _FAILED_PATIENCE_SECONDS
        is_first = False
        with suppress(RuntimeError):  # The store is gone.
            is_first = mailbox.is_listening and mailbox.is_first("leaving")
            if is_first:
                departure = Departure(mailbox.rank, self._log.counts(), how, failure)
                mailbox.ask(self._leaving_topic, departure, patience, self.deaths.has_dead_neighbour)
                mailbox.close()
                mailbox.set_flag("left")
            elif not mailbox.has_lost_store:
                mailbox.wait(lambda: not mailbox.is_listening, patience)
                if mailbox.rank == 0:
                    # It may host the store, through which the first rank is still telling the others.
                    mailbox.wait_for_flag("left", patience)
        return is_first

    def _on_leaving(self, _: Question, departure: Departure) -> bool:
        self.departure = departure
        if departure.rank != self._mailbox.rank:
            self._mailbox.stop_listening()
        return True

    def lost_peer(self) -> Failure | None:
        if not self.is_stuck():
            return None
        if self._needs_departed_rank(with_pairs=True):
            return self._absence(self.position())
        return self._death()

    def settle(self, has_lost_peer: bool, position: str) -> None:
        """As the main thread is about to leave, this finds out whether the job has failed, and sets `cause`.

        gloo raises as soon as a peer is gone, which is before the watchdog has noticed anything. The script
        may have caught that exception. It may also end with a receive that it never meant to wait for.
        """
        if has_lost_peer and self.cause is None:
            death = self.deaths.search(is_explained=lambda: self.has_cause() or self.departure is not None)
        else:
            death = self._death()
        if self.cause is None:
            if self.departure is not None and (has_lost_peer or self._needs_departed_rank(with_pairs=False)):
                self.abort_alone(self._absence(position))
            elif self.departure is None and death is not None:
                self.abort_all(death)
        if self.cause is not None:
            # To close the mailbox any earlier would keep the last message from the other ranks too.
            self._mailbox.wait(lambda: self._has_heard_stopped, _FAILED_PATIENCE_SECONDS)

    def _death(self) -> Failure | None:
        # A rank closes its links only after its notice has been heard, so the notice is looked at last.
        death = self.deaths.seen()
        if self.departure is not None:
            return None
        return death

    def _needs_departed_rank(self, with_pairs: bool) -> bool:
        """Whether this rank has issued a collective that the departed one has not, and would have to."""
        departure = self.departure
        if departure is None:
            return False
        for group_id, group in self._log.progress().items():
            if group_id.pair and not with_pairs:
                continue
            ((count, _),) = group.ranks
            is_member = group_id in departure.counts or group.pair_ranks & (1 << departure.rank)
            if is_member and count > departure.counts.get(group_id, 0):
                return True
        return False

    def _absence(self, position: str) -> Failure:
        """The error of this rank, which needs the departed one at `position`."""
        departure = self.departure
        assert departure is not None
        rank = self._mailbox.rank
        waiting = "has waited for it"
        if position:
            waiting = f"waits for it at {position}"
        if departure.failure is not None:
            message = f"{departure.failure.message}\nRank {rank} {waiting}"
            return departure.failure._replace(message=message)
        table = rank_table({departure.rank: departure.how, rank: waiting})
        headline = f"Rank {departure.rank} has left the job, and rank {rank} cannot go on without it."
        return Failure.of(HangError(f"{headline}\n{table}\n{SAME_ORDER}"))

    def abort_all(self, cause: Failure, interrupts: bool = True) -> None:
        if self.departure is None:
            super().abort_all(cause, interrupts)
        else:
            self.abort_alone(cause)

    def _reports_alone(self) -> bool:
        # Only the ranks that need the departed one know that anything is wrong.
        return self.departure is not None or super()._reports_alone()

    def _abort_groups(self) -> None:
        """Under NCCL it ends the process instead, as torch's own watchdog would after its timeout.

        An abort would release the script with unfinished results. keepstep does not know the model here, so
        it could not keep a `finally` clause from saving them.
        """
        if not groups.any_is_asynchronous():
            super()._abort_groups()
            return
        with self._log.lock:
            if self.phase is Phase.ABORTED:
                return
            self.phase = Phase.ABORTED
            self._gate.shut()
        threading.Thread(target=self._exit_once_stuck, name="keepstep-exit", daemon=True).start()

    def _exit_once_stuck(self) -> None:
        # This rank may host the store, from which the others have yet to hear that they must stop.
        time.sleep(_LINGER_SECONDS)
        while not self.is_stuck():
            time.sleep(_POLL_SECONDS)
        with suppress(OSError, ValueError):  # The streams may be closed.
            if self.cause is not None:
                print(f"[rank{self._mailbox.rank}]: {self.cause.kind}: {self.cause.message}", file=sys.stderr)
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(1)
