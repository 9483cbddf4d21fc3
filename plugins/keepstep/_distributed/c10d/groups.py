"""Finds the process groups, tells whether a peer is alive, and closes them."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_UNUSED_TAG = 0x6B73


def by_name() -> dict[str, Any]:
    return {group.group_name: group for group in list(distributed_c10d._world.pg_map)}


def _gloo_backend(group: Any) -> Any:
    for device in group._device_types:
        if (backend := group._get_backend(device)).name() == "gloo":
            return backend
    return None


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
    try:
        if (backend := _gloo_backend(group)) is not None:
            backend.send([torch.zeros(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def abort_all() -> None:
    """Makes every pending and future collective fail. Any thread may call it."""
    for group in by_name().values():
        backend = _gloo_backend(group)
        for peer in range(group.size()) if backend is not None else ():
            if peer != group.rank():
                try:  # gloo has no abort, but one timeout closes all of a group's connections
                    box = torch.zeros(1, device="cpu")
                    backend.recv([box], peer, _UNUSED_TAG + 1).wait(timedelta(milliseconds=1))
                except RuntimeError as error:
                    if "Timed out" in str(error):
                        break
        if dist.get_backend(group) != "gloo":
            with contextlib.suppress(RuntimeError):
                group.abort()
