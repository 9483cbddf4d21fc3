"""Checks that every rank has come to the same call, and runs the same keepstep with the same settings.

It uses the store alone, because a collective would hang on a rank that never comes.
"""

import functools
import importlib.metadata
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch.distributed as dist

from keepstep._config import Request
from keepstep._distributed.c10d.stores import default_store
from keepstep._distributed.transport.restarts import generation
from keepstep._errors import ConfigurationError
from keepstep._report import rank_ranges

# This numbers the roll calls of each kind that this process makes.
_numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)


class RollCall:
    """A meeting in the store, at which each rank says what it has come for.

    Every rank makes one at the same point. The ranks' n-th roll calls of a `kind` are the same meeting.
    """

    def __init__(self, kind: str, purpose: str) -> None:
        """Announces this rank, and does not wait."""
        self._store = default_store()
        self._key = f"keepstep/{kind}/{generation()}/{next(_numbers[kind])}"
        rank = dist.get_rank()
        first = self._store.compare_set(f"{self._key}/first", "", f"{rank} {purpose}")
        first_rank, _, first_purpose = first.decode().partition(" ")
        if first_purpose != purpose:
            conflict = f"  rank {first_rank}: {first_purpose}\n  rank {rank}: {purpose}"
            self._store.set(f"{self._key}/conflict", conflict)
        self._store.set(f"{self._key}/{rank}", "here")
        self._store.add(f"{self._key}/count", 1)

    def missing_after(self, seconds: float) -> list[int]:
        """The ranks that have not come within the given time. It returns as soon as all are there."""
        world = dist.get_world_size()
        deadline = time.monotonic() + seconds
        pause = 0.001
        while self._store.add(f"{self._key}/count", 0) < world:
            if time.monotonic() > deadline:
                return [rank for rank in range(world) if not self._store.check([f"{self._key}/{rank}"])]
            pause = min(2 * pause, 0.05)
            time.sleep(pause)
        return []

    def missing_for_all(self, seconds: float) -> list[int]:
        """Like `missing_after`, but every rank gets the answer of the first to have one, also a late rank."""
        key = f"{self._key}/missing"
        own = json.dumps(self.missing_after(seconds))
        missing: list[int] = json.loads(self._store.compare_set(key, "", own))
        return missing

    def conflict(self) -> str:
        """A table of two ranks that have come for different purposes, or nothing if none have."""
        if not self._store.check([f"{self._key}/conflict"]):
            return ""
        conflict = self._store.get(f"{self._key}/conflict").decode()
        # This rank may host the store and be about to raise, while the others have yet to read the conflict.
        time.sleep(1)
        return conflict


class Handshake(RollCall):
    """Compares the ranks' versions and settings.

    Make it early, and verify it after the trainer's next barrier: whoever is missing then will not come.
    """

    def __init__(self, requests: Mapping[str, Request]) -> None:
        super().__init__("hello", _describe_settings(requests))

    def verify(self, seconds: float) -> None:
        missing = self.missing_after(seconds)
        if missing:
            raise ConfigurationError(
                f"keepstep is missing, or its guards are off, on {rank_ranges(missing)}. "
                "Give every rank the same callbacks and the same KEEPSTEP variable."
            )
        conflict = self.conflict()
        if conflict:
            raise ConfigurationError(f"Ranks differ in their keepstep version or settings:\n{conflict}")


@functools.cache
def _version() -> str:
    """It is cached, because the look-up reads the metadata of all installed packages."""
    try:
        return importlib.metadata.version("keepstep")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _describe_settings(requests: Mapping[str, Request]) -> str:
    version = _version()
    guards = []
    for name, request in sorted(requests.items()):
        options = []
        if request.options is not None:
            # A folder may well differ between hosts.
            shared = {key: value for key, value in request.options.items() if not key.endswith("_dir")}
            options = [f"{key}={_describe_value(value)}" for key, value in shared.items()]
        guards.append(f"{name}({', '.join(options)})")
    return f"keepstep {version} with {', '.join(guards)}"


def _describe_value(value: object) -> str:
    """Leaves out the address in a function's `repr`, which differs between processes."""
    if callable(value) and " at 0x" in repr(value):
        return str(getattr(value, "__qualname__", type(value).__name__))
    return repr(value)
