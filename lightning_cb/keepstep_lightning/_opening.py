"""Lightning opens the training loaders before a resumed run knows its place.

A loader that is opened twice may lose samples: its workers and Lightning fetch ahead, and a queue hands each
row out once. So a resumed run opens a loader only when it first takes a batch.
"""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from keepstep._adapter import ExactResume


def will_resume(trainer: Any) -> bool:
    """During a `setup` hook. Under sharded strategies, no attribute tells it until the optimizers exist."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_run" and frame.f_locals.get("self") is trainer:
            return frame.f_locals.get("ckpt_path") is not None
    return False


class _Unopened:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


@contextmanager
def opening_late(loaders: list[Any]) -> Iterator[None]:
    """Around Lightning's `iter`. A stateful loader has to take up the state that Lightning has given it."""
    originals = list(loaders)
    for index, loader in enumerate(originals):
        if not ExactResume.has_state(loader):
            loaders[index] = _Unopened(loader)
    try:
        yield
    finally:
        loaders[:] = originals


def look_ahead(fetcher: Any) -> None:
    """Takes the batch that Lightning's fetcher keeps in hand for loaders with no length."""
    if fetcher.length is None and getattr(fetcher, "batches", None) == []:
        with suppress(StopIteration):
            fetcher.batches.append(next(fetcher))


def put_back(fetcher: Any, taken: Sequence[Any]) -> None:
    """The fetcher gives these batches next, and counts as if it had just been opened."""
    fetcher.iterator = ExactResume.after([*taken, *fetcher.batches], fetcher.iterator)
    fetcher.reset()
    look_ahead(fetcher)
