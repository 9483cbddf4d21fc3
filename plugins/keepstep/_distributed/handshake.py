"""Checks, through the store alone, that every rank runs the same keepstep with the same settings.

A collective would hang on a rank that has no keepstep.
"""

import importlib.metadata
import itertools
import os
import time
from collections.abc import Mapping
from contextlib import suppress

import torch.distributed as dist

from keepstep._config import Request
from keepstep._distributed.c10d.groups import default_store
from keepstep._errors import ConfigurationError
from keepstep._report import rank_ranges

_runs = itertools.count()


def _description(requests: Mapping[str, Request]) -> str:
    def shown(value: object) -> str:
        is_address = callable(value) and " at 0x" in repr(value)
        return str(getattr(value, "__qualname__", type(value).__name__)) if is_address else repr(value)

    version = "(not installed)"
    with suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("keepstep")
    guards = []
    for name, request in sorted(requests.items()):
        options = [f"{k}={shown(v)}" for k, v in (request.options or {}).items() if not k.endswith("_dir")]
        guards.append(f"{name}({', '.join(options)})")
    return f"keepstep {version} with {', '.join(guards)}"


class Handshake:
    """Announce early, and verify after the trainer's next barrier: whoever is missing then will not come."""

    def __init__(self, requests: Mapping[str, Request]) -> None:
        self._store, rank, mine = default_store(), dist.get_rank(), _description(requests)
        self._key = f"keepstep/hello/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
        winner = self._store.compare_set(f"{self._key}/first", "", f"{rank} {mine}")
        first_rank, _, first = winner.decode().partition(" ")
        if first != mine:
            self._store.set(f"{self._key}/conflict", f"  rank {first_rank}: {first}\n  rank {rank}: {mine}")
        self._store.set(f"{self._key}/{rank}", "here")
        self._store.add(f"{self._key}/count", 1)

    def verify(self, seconds: float) -> None:
        world, end = dist.get_world_size(), time.monotonic() + seconds
        while self._store.add(f"{self._key}/count", 0) < world:
            if time.monotonic() > end:
                missing = [rank for rank in range(world) if not self._store.check([f"{self._key}/{rank}"])]
                raise ConfigurationError(
                    f"keepstep is missing, or its guards are off, on {rank_ranges(missing)}. "
                    "Give every rank the same callbacks and the same KEEPSTEP variable."
                )
            time.sleep(0.02)
        if self._store.check([f"{self._key}/conflict"]):
            conflict = self._store.get(f"{self._key}/conflict").decode()
            time.sleep(1)  # this rank may host the store, which the others have yet to read
            raise ConfigurationError(f"Ranks differ in their keepstep version or settings:\n{conflict}")
