"""Counts the host's waits for the device."""

import contextlib
import sys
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
        for frame, number in traceback.walk_stack(sys._getframe()):
            if len(lines) == depth:
                break
            if not frame.f_code.co_filename.startswith(_HIDDEN_FOLDERS):
                path = Path(frame.f_code.co_filename)
                lines.append(f"{path.parent.name}/{path.name}:{number}")
        seen[(reason, *reversed(lines))] += 1

    native.on_sync(note)
    try:
        yield seen
    finally:
        native.on_sync(None)
