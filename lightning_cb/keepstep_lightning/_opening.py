"""Lightning opens the training loaders before a resumed run knows its place.

A loader that is opened twice may lose samples: its workers and Lightning fetch ahead, a queue hands each
row out once, and a sampler may draw another order. So a resumed run opens a loader only when it knows how.
"""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from keepstep._patching import replaced
from keepstep._session import ExactResume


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
    """Around Lightning's `iter`."""
    originals = list(loaders)
    loaders[:] = map(_Unopened, originals)
    try:
        yield
    finally:
        loaders[:] = originals


def open_without_fetching(fetcher: Any) -> Any:
    with replaced(fetcher, "prefetch_batches", 0):
        return iter(fetcher)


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
