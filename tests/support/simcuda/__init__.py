"""Gives a CPU build of torch "cuda" devices and an "nccl" backend, in host memory. Import it before torch.

A fork loses the threads of the device and of autograd, so a process that forks ranks must not use them.
docs/maintainers/development.md says what the device has, and docs/support.md what it cannot show.
"""

from support.simcuda._native import native  # isort: skip (it must load before the others import torch)

import torch

from support.simcuda import _bindings, _nccl, _storages, _toolkit
from support.simcuda._syncs import counting_syncs

__all__ = [
    "allow",
    "counting_syncs",
    "let_mismatches_finish",
    "reset_peaks",
    "sleep",
    "statistics",
    "stay_forkable",
    "use_tf32",
]


def statistics() -> dict[str, int]:
    """This process's counts.

    `allocated`, `peak` and `limit` are bytes on all devices together, and `failures` counts the allocations
    that the limit has refused. `pinned` and `pinned_peak` are bytes of pinned host memory, and `to_host`
    those copied from a device. `launches` counts kernels and copies.
    `contexts` has a bit for each device on which memory has been allocated.
    """
    return native.statistics()


def reset_peaks() -> None:
    """Starts `peak`, `pinned_peak` and `to_host` anew."""
    native.reset_peaks()


def allow(extra_bytes: float | None) -> None:
    """Limits the device to this much more than is in use. None lifts the limit."""
    if extra_bytes is None:
        native.set_limit(native.TOTAL_MEMORY)
    else:
        native.set_limit(statistics()["allocated"] + int(extra_bytes))


def sleep(seconds: float) -> None:
    """Stalls the device, and returns at once. The host then runs ahead of the kernels that it launches."""
    native.sleep(seconds)


def let_mismatches_finish() -> None:
    """From now on, collectives that differ in kind or size end with garbage, where they would have hung."""
    native.let_mismatches_finish()


def stay_forkable() -> None:
    """Lets this process fork ranks after a backward on the CPU. Only its forks may run one on a device.

    Autograd starts a thread for each device in its first backward, and then refuses to work in a fork.
    """
    native.stay_forkable(torch.ones((), requires_grad=True).backward)


def use_tf32(is_on: bool) -> None:
    """Rounds the factors of float32 matrix products to ten bits of mantissa, as tensor cores do."""
    native.set_tf32(is_on)


_bindings.install()
_storages.install()
_nccl.install()
_toolkit.install()
