"""Opens checkpoint files without reading them into private memory."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from keepstep._errors import CheckpointError

T = TypeVar("T")


def check(path: Path) -> Path:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing.")
    if not zipfile.is_zipfile(path):  # the index is at the end of the file
        raise CheckpointError(f"{path} is truncated or damaged ({path.stat().st_size} bytes).")
    return path


def can_map(path: Any) -> bool:
    """A damaged zip file counts, so that it is reported as one."""
    if not os.path.isfile(path):
        return "://" not in str(path)
    with open(path, "rb") as file:
        return zipfile.is_zipfile(path) or file.read(2) == b"PK"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def mapped(path: Path, weights_only: bool | None) -> Any:
    """Ranks on one node share the pages of the file. Pass the `weights_only` that the trainer would use."""
    check(path)
    with reading(path):
        return torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)


def gathered(own: object) -> list[Any]:
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), own)
    return everyones


def on_every_rank(work: Callable[[], T]) -> T:
    """Runs `work`, which issues no collective. If it fails on any rank, all raise. Collective."""
    failure: Exception | None = None
    try:
        result = work()
    except Exception as error:
        failure = error
    text = str(failure) if isinstance(failure, CheckpointError) else f"{type(failure).__name__}: {failure}"
    if any(messages := gathered(failure and text)):
        raise CheckpointError(" ".join(list(dict.fromkeys(filter(None, messages)))[:4])) from failure
    return result


def in_turns(work: Callable[[], T], local_rank: int, at_once: int | None) -> T:
    """Like `on_every_rank`, with at most `at_once` ranks of a node at work. Collective."""
    turn = local_rank // at_once if at_once else 0
    results: list[T] = []
    for now in range(max(gathered(turn)) + 1):
        on_every_rank((lambda: results.append(work())) if now == turn else lambda: None)
    return results[0]
