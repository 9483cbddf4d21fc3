"""How ranks agree on a step, abandon it, or stop together."""

from keepstep._distributed.c10d.groups import wait_for_device
from keepstep._distributed.c10d.log import require_c10d
from keepstep._distributed.coordinator import Coordinator, GroupCoordinator, Redo, connect
from keepstep._distributed.failures import (
    Failure,
    as_final,
    drop_queued_backward,
    is_out_of_memory,
    unless_out_of_memory,
)
from keepstep._distributed.handshake import Handshake, RollCall
from keepstep._distributed.late import LateValues, LateVotes
from keepstep._distributed.recovery.abort import Phase
from keepstep._distributed.transport.linking import Unreachable
from keepstep._distributed.votes import Rider, Tally

DeferredVote = Rider
VoteResult = Tally
