"""Issues the dummy collectives of one abandoned attempt."""

import time
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.groups import Work
from keepstep._distributed.c10d.operators import issue_dummy
from keepstep._distributed.log.collectives import Collective, GroupId


class Dummies:
    """Keeps at most one dummy in flight in each group, because each holds memory until it has finished."""

    def __init__(self, device: torch.device, release: Callable[[], object]) -> None:
        """`release` frees the failed pass, which holds the memory that the first dummy needs."""
        self._device = device
        self._release: Callable[[], object] | None = release
        self._in_flight: dict[GroupId, Work] = {}

    def start(self, dummy: Collective) -> None:
        if self._release is not None:
            self._release()
            self._release = None
        if dummy.group_id in self._in_flight:
            self._in_flight.pop(dummy.group_id).wait()
        # The backend's thread is not in inference mode, and could not write to a tensor that was made in it.
        with torch.inference_mode(False):
            group = groups.by_name()[dummy.group_id.name]
            self._in_flight[dummy.group_id] = issue_dummy(dummy, group, self._device)

    def is_idle(self, group_id: GroupId, seconds: float) -> bool:
        """Whether the group's latest dummy finishes within the given time."""
        deadline = time.monotonic() + seconds
        while group_id in self._in_flight and not self._in_flight[group_id].is_completed():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    def finish(self, owed: Iterable[Collective], counts: Callable[[], Mapping[GroupId, int]]) -> None:
        """Issues what this rank still owes, and waits until nothing is in flight in any group.

        Collective: every rank calls it once it has the plan. `counts` gives the log's counts. It is called
        last, because a dummy may be this rank's first collective in a group.
        """
        for dummy in owed:
            self.start(dummy)
            # A send and its receive may be owed in either order, so waiting for one could deadlock.
            if not dummy.group_id.pair:
                self._in_flight.pop(dummy.group_id).wait()
        while self._in_flight:
            self._in_flight.popitem()[1].wait()
        groups.wait_for_device(self._device)

        # gloo has no device to wait for. There, a barrier ends only after the group's earlier collectives.
        known = groups.by_name()
        used = [group_id.name for group_id, count in counts().items() if count and not group_id.pair]
        for name in sorted(used):
            if not groups.is_asynchronous(known[name]):
                dist.barrier(known[name])
