"""How ranks agree on a step, abandon it, or stop together.

`connect` gives each rank a `Coordinator`, which is all that the layers above need. For several ranks that is
a `GroupCoordinator`, in which each of these three paths begins:

- A vote (`GroupCoordinator.vote`) merges a few values from every rank along the tree of `transport`. One ends
  each attempt. It also checks, by a hash from the `log`, that the ranks have issued the same collectives.
- An attempt (`GroupCoordinator.attempt`) that fails on one rank is abandoned on all, in `recovery`.
- Any other exception reaches `connection`, where `recovery.abort` has every rank raise it.

`c10d` intercepts the collectives, and is the only package that knows torch's private names for them.
"""

from keepstep._distributed.c10d.groups import wait_for_device
from keepstep._distributed.c10d.interceptor import require_c10d
from keepstep._distributed.connection import connect
from keepstep._distributed.coordinator import Coordinator, FailedAttempt, InvalidAttempt
from keepstep._distributed.failures import (
    Failure,
    as_final,
    drop_queued_backward,
    is_out_of_memory,
    unless_out_of_memory,
)
from keepstep._distributed.group_coordinator import GroupCoordinator
from keepstep._distributed.handshake import Handshake, RollCall
from keepstep._distributed.late import LateValues, LateVotes
from keepstep._distributed.recovery.abort import Phase
from keepstep._distributed.transport.linking import Unreachable
from keepstep._distributed.votes import DeferredVote, VoteResult
