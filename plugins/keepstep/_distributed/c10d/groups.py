"""Finds the process groups, tells whether a peer is alive, and closes them."""

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_UNUSED_TAG = 0x6B73
_ABORT_SECONDS = 20.0


def by_name() -> dict[str, Any]:
    """In the order in which they were made."""
    return {group.group_name: group for group in list(distributed_c10d._world.pg_map)}


def _gloo_backend(group: Any) -> Any:
    for device in group._device_types:
        if (backend := group._get_backend(device)).name() == "gloo":
            return backend
    return None


def is_asynchronous(group: Any) -> bool:
    """Whether its collectives return before they have run, and fail without raising, as NCCL's do."""
    named = str(dist.get_backend(group))
    backends = dist.get_backend_config(group) if named == "undefined" else named
    return any(each.rpartition(":")[2] not in ("gloo", "mpi") for each in backends.split(","))


def any_is_asynchronous() -> bool:
    return any(map(is_asynchronous, by_name().values()))


def wait_for_device(device: torch.device) -> None:
    """Until all streams are done, and so every collective that was issued on one."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_batching() -> bool:
    """Inside `batch_isend_irecv`, on a backend that starts the whole batch as one."""
    return bool(distributed_c10d._world.pg_coalesce_state)


def default_store() -> Any:
    return distributed_c10d._get_default_store()


def default_timeout() -> timedelta:
    world: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError, RuntimeError):
        timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
        return timeout
    return timedelta(minutes=30)


def is_gone(group: Any, rank: int) -> bool:
    """Whether a rank's end of a gloo group is closed. True of a dead process, never of a busy one."""
    return (backend := _gloo_backend(group)) is not None and is_closed(backend, rank)


def is_closed(gloo: Any, peer: int) -> bool:
    try:
        gloo.send([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def close_gloo(gloo: Any) -> None:
    """gloo has no abort, but one timeout closes all of a group's connections."""
    for peer in (peer for peer in range(gloo.size()) if peer != gloo.rank()):
        try:
            gloo.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG + 1).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "Timed out" in str(error):
                return


def abort_all() -> None:
    """Makes every pending and future collective fail. Any thread may call it.

    NCCL's abort of one group may wait for a kernel of another, so all must be under way at once.
    """
    groups, end = by_name().values(), time.monotonic() + _ABORT_SECONDS
    aborts = [
        threading.Thread(target=_abort, args=[group], name="keepstep-abort", daemon=True)
        for group in filter(is_asynchronous, groups)
    ]
    for thread in aborts:
        thread.start()
    for backend in filter(None, map(_gloo_backend, groups)):
        close_gloo(backend)
    for thread in aborts:
        thread.join(max(0, end - time.monotonic()))


def _abort(group: Any) -> None:
    with contextlib.suppress(RuntimeError):
        group.abort()
