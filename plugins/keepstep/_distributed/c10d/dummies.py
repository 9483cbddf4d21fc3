"""Issues the dummy collectives of one abandoned attempt."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.operators import issue_dummy
from keepstep._distributed.log.progress import Collective, GroupId


class Dummies:
    def __init__(self, device: torch.device, release: Callable[[], None]) -> None:
        """`release` frees the failed pass, which holds the memory that the dummies need."""
        self._device, self._releases = device, [release]
        self._pending: dict[GroupId, Any] = {}

    def start(self, dummy: Collective) -> None:
        while self._releases:
            self._releases.pop()()
        if earlier := self._pending.pop(dummy.group_id, None):
            earlier.wait()
        with torch.inference_mode(False):
            group = groups.by_name()[dummy.group_id.name]
            self._pending[dummy.group_id] = issue_dummy(dummy, group, self._device)

    def is_idle(self, group_id: GroupId, seconds: float) -> bool:
        """Whether the group's latest dummy ends in time. Until then it holds its memory."""
        end = time.monotonic() + seconds
        while group_id in self._pending and not self._pending[group_id].is_completed():
            if time.monotonic() > end:
                return False
            time.sleep(0.001)
        return True

    def finish(self, dummies: Iterable[Collective], used: Iterable[GroupId]) -> None:
        """Issues the rest, and waits until nothing is in flight in the `used` groups. Collective."""
        for dummy in dummies:
            self.start(dummy)
            if not dummy.group_id.pair:  # a send and its receive may be owed in either order
                self._pending.pop(dummy.group_id).wait()
        while self._pending:
            self._pending.popitem()[1].wait()
        groups.wait_for_device(self._device)
        known = groups.by_name()
        for name in sorted(each.name for each in used if not each.pair):
            if not groups.is_asynchronous(known[name]):
                dist.barrier(known[name])
