"""The votes that ranks hold right before a collective, where issuing it blindly could hang or kill them."""

import sys

from keepstep._distributed.c10d import groups
from keepstep._distributed.coordinator import Coordinator
from keepstep._distributed.failures import is_out_of_memory
from keepstep._distributed.log.collective_log import Call
from keepstep._distributed.log.mismatches import CallSite, sizes_report
from keepstep._errors import HangError
from keepstep._frames import Line, is_blocking_on_own_tensors, is_in_forward


class CollectiveChecks:
    """The interceptor calls `before` for every collective. By default, an engine's in a step need no vote."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.is_in_attempt = False
        # This is the exception, if any, that was being handled already when the attempt began.
        self.outer_error: BaseException | None = None
        self._coordinator = coordinator

    def before(self, call: Call, line: Line | None) -> None:
        """Collective, whenever it votes: each rank that comes to the same collective holds the same vote."""
        coordinator = self._coordinator
        # gloo kills a process that is sent more than it expects, with no exception. So where the user has
        # chosen the sizes, the ranks add up their digests first, in whichever vote takes place.
        compares_sizes = line is not None and call.is_sized_by_all and is_blocking_on_own_tensors()
        digest = call.digest if compares_sizes else 0
        total = None
        if self.is_in_attempt:
            total = self._meet_in_attempt(call.collective.operator, digest)

        if compares_sizes:
            if total is None and not groups.any_is_asynchronous():
                (total,) = coordinator.vote(None, [digest], kind="sizes").sums
            if total is not None and total != digest * coordinator.size:
                raise HangError(sizes_report(coordinator.gather(CallSite(call.signature, str(line)))))
        elif coordinator.runs_all_steps and not self.is_in_attempt and line is None and call.is_sized_by_all:
            self._check_engine_outside_step(call)

    def _meet_in_attempt(self, operator: str, digest: int) -> int | None:
        """Returns the sum of the ranks' digests if a vote has taken place."""
        # A `finally` clause on the way out of a failure would issue a collective that no peer expects.
        error = sys.exc_info()[1]
        if error is not None and error is not self.outer_error and is_out_of_memory(error):
            raise error
        coordinator = self._coordinator
        total = None
        if coordinator.on_collective is not None:
            total = coordinator.on_collective(operator, digest)
        if coordinator.votes_before_collectives:
            (total,) = coordinator.vote(None, [digest], kind="collective").sums
        return total

    def _check_engine_outside_step(self, call: Call) -> None:
        """Outside a step nothing keeps the ranks on one path through a sharded model, as in `generate`."""
        if not groups.any_is_asynchronous() and is_in_forward():
            self._coordinator.vote(None, kind=("forward", call.digest))
