"""Finds the process groups, tells whether a peer is alive, and aborts the groups."""

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Work as Work
from torch.distributed import ProcessGroup, distributed_c10d

from keepstep._distributed.log.collectives import GroupId, Membership

# No peer ever posts a message with one of these tags.
_LIVENESS_TAG = 0x6B73
_CLOSING_TAG = 0x6B74
_ABORT_SECONDS = 20.0


def by_name() -> dict[str, ProcessGroup]:
    """This rank's process groups, in the order in which they were made."""
    # The list is a copy because another thread may be making a group.
    return {group.group_name: group for group in list(distributed_c10d._world.pg_map)}


def id_of(group: ProcessGroup) -> GroupId:
    return GroupId(group.group_name, dist.get_global_rank(group, 0))


def memberships() -> dict[GroupId, Membership]:
    return {id_of(group): Membership(group.rank(), group.size()) for group in by_name().values()}


def is_asynchronous(group: ProcessGroup) -> bool:
    """Whether the group's collectives return before they have run, and fail without raising, like NCCL's."""
    backends = str(dist.get_backend(group))
    if backends == "undefined":
        backends = dist.get_backend_config(group)
    # The text is one name, or a list such as "cpu:gloo,cuda:nccl".
    return any(each.rpartition(":")[2] not in ("gloo", "mpi") for each in backends.split(","))


def any_is_asynchronous() -> bool:
    return any(map(is_asynchronous, by_name().values()))


def wait_for_device(device: torch.device) -> None:
    """Waits until all streams are done, and with them every collective that was issued on one."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _devices_in_use() -> list[torch.device]:
    """The GPUs on which this process has held memory. To touch any other would cost it a context."""
    if not torch.cuda.is_initialized():
        return []
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device for device in devices if torch.cuda.max_memory_reserved(device)]


def wait_for_all_devices() -> None:
    for device in _devices_in_use():
        wait_for_device(device)


def is_a_device_busy() -> bool:
    """Any thread may call it, and it does not wait."""
    return not all(torch.cuda.default_stream(device).query() for device in _devices_in_use())


def is_batching() -> bool:
    """Whether this is inside `batch_isend_irecv`, on a backend that starts the whole batch as one."""
    return bool(distributed_c10d._world.pg_coalesce_state)


def default_timeout() -> timedelta:
    """How long a collective of the default group waits for its peers."""
    world = dist.group.WORLD
    if world is not None:
        with contextlib.suppress(AttributeError, RuntimeError):
            return world._get_backend(world._device_types[0]).options._timeout
    return timedelta(minutes=30)


def _gloo_backend(group: ProcessGroup) -> object:
    for device in group._device_types:
        backend = group._get_backend(device)
        if backend.name() == "gloo":
            return backend
    return None


def is_gone(rank: int) -> bool:
    """Whether a rank has closed its end of the default group. Only gloo can tell."""
    if dist.group.WORLD is None:
        return False
    gloo = _gloo_backend(dist.group.WORLD)
    return gloo is not None and is_closed(gloo, rank)


def is_closed(gloo: Any, peer: int) -> bool:
    """Whether a gloo backend has lost a peer. That is true of a dead process, and never of a busy one."""
    try:
        gloo.send([torch.zeros(1, device="cpu")], peer, _LIVENESS_TAG)
    except RuntimeError:
        return True
    return False


def close_gloo(gloo: Any) -> None:
    """gloo has no abort, but a single timeout closes all of a backend's connections."""
    for peer in range(gloo.size()):
        if peer == gloo.rank():
            continue
        try:
            gloo.recv([torch.zeros(1, device="cpu")], peer, _CLOSING_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            # Any other error means that this peer has left already, so the next one has to time out.
            if "Timed out" in str(error):
                return


def abort_all() -> None:
    """Makes every pending and future collective of this rank fail. Any thread may call it."""
    groups = by_name().values()
    deadline = time.monotonic() + _ABORT_SECONDS
    # NCCL's abort of one group may wait for a kernel of another, so all must be under way at once.
    threads = [
        threading.Thread(target=_abort, args=[group], name="keepstep-abort", daemon=True)
        for group in groups
        if is_asynchronous(group)
    ]
    for thread in threads:
        thread.start()
    for group in groups:
        gloo = _gloo_backend(group)
        if gloo is not None:
            close_gloo(gloo)
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _abort(group: ProcessGroup) -> None:
    with contextlib.suppress(RuntimeError):
        group.abort()
