"""Opens checkpoint files without reading them into private memory, and names a damaged one."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from keepstep._errors import CheckpointError


def check(path: Path) -> None:
    """Raises CheckpointError unless the file is a whole zip archive, as `torch.save` writes."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing.")
    if not zipfile.is_zipfile(path):  # The archive's index is at the end of the file.
        raise CheckpointError(f"{path} is truncated or damaged ({path.stat().st_size} bytes).")


def can_map(path: str | Path) -> bool:
    """It is false for a remote file and for torch's old format.

    A missing or damaged file counts as one that can be mapped, so that `mapped` gets to report it.
    """
    if not os.path.isfile(path):
        return "://" not in str(path)
    with open(path, "rb") as file:
        return zipfile.is_zipfile(path) or file.read(2) == b"PK"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any error into a CheckpointError that names the file."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def mapped(path: Path, weights_only: bool | None) -> dict[str, Any]:
    """Ranks on one node share the pages of the file. Pass the `weights_only` that the trainer would use."""
    check(path)
    with reading(path):
        contents: dict[str, Any] = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
    return contents
