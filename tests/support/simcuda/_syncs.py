"""Counts the host's waits for the device."""

import contextlib
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from support.simcuda._native import native

_HIDDEN_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")


@contextlib.contextmanager
def counting_syncs(depth: int = 1) -> Iterator[Counter]:
    """Counts each wait under a tuple of its reason and the `depth` innermost lines outside torch.

    A wait counts even if the device happens to be idle, since a real one might not have been.
    """
    seen = Counter()

    def note(reason: str) -> None:
        lines = []
        for frame in traceback.extract_stack():
            if not frame.filename.startswith(_HIDDEN_FOLDERS):
                path = Path(frame.filename)
                lines.append(f"{path.parent.name}/{path.name}:{frame.lineno}")
        seen[(reason, *lines[-depth:])] += 1

    native.on_sync(note)
    try:
        yield seen
    finally:
        native.on_sync(None)
