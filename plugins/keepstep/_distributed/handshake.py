"""Checks, through the store alone, that every rank runs the same keepstep with the same settings.

A collective would hang on a rank that has no keepstep.
"""

import importlib.metadata
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch.distributed as dist

from keepstep._config import Request
from keepstep._distributed.c10d.groups import default_store
from keepstep._distributed.transport.restarts import generation
from keepstep._errors import ConfigurationError
from keepstep._report import rank_ranges

_counts: dict[str, Iterator[int]] = defaultdict(itertools.count)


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


class RollCall:
    """Each rank says what it is there for. Ranks that make their n-th roll call of a kind meet in it."""

    def __init__(self, kind: str, purpose: str) -> None:
        self._store, rank = default_store(), dist.get_rank()
        self._key = f"keepstep/{kind}/{generation()}/{next(_counts[kind])}"
        winner = self._store.compare_set(f"{self._key}/first", "", f"{rank} {purpose}")
        first_rank, _, first = winner.decode().partition(" ")
        if first != purpose:
            self._store.set(
                f"{self._key}/conflict", f"  rank {first_rank}: {first}\n  rank {rank}: {purpose}"
            )
        self._store.set(f"{self._key}/{rank}", "here")
        self._store.add(f"{self._key}/count", 1)

    def missing_after(self, seconds: float) -> list[int]:
        """Returns as soon as all are there."""
        world, end, pause = dist.get_world_size(), time.monotonic() + seconds, 0.001
        while self._store.add(f"{self._key}/count", 0) < world:
            if time.monotonic() > end:
                return [rank for rank in range(world) if not self._store.check([f"{self._key}/{rank}"])]
            time.sleep(pause := min(2 * pause, 0.05))
        return []

    def conflict(self) -> str:
        """Two ranks that differ in their purpose, if any do."""
        if not self._store.check([f"{self._key}/conflict"]):
            return ""
        conflict: str = self._store.get(f"{self._key}/conflict").decode()
        time.sleep(1)  # this rank may host the store, which the others have yet to read
        return conflict


class Handshake(RollCall):
    """Announce early, and verify after the trainer's next barrier: whoever is missing then will not come."""

    def __init__(self, requests: Mapping[str, Request]) -> None:
        super().__init__("hello", _description(requests))

    def verify(self, seconds: float) -> None:
        if missing := self.missing_after(seconds):
            raise ConfigurationError(
                f"keepstep is missing, or its guards are off, on {rank_ranges(missing)}. "
                "Give every rank the same callbacks and the same KEEPSTEP variable."
            )
        if conflict := self.conflict():
            raise ConfigurationError(f"Ranks differ in their keepstep version or settings:\n{conflict}")
