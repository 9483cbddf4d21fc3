"""Lightning opens the training loaders before a resumed run knows its place.

A loader that is opened twice may lose samples: its workers and Lightning fetch ahead, a queue hands each
row out once, and a sampler may draw another order. So a resumed run opens a loader only when it knows how.
"""

import sys
import traceback
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from keepstep._patching import replaced
from keepstep._session import RestOfEpoch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.fetchers import _DataFetcher


def will_resume(trainer: "Trainer") -> bool:
    """Call it during `setup`. Under sharded strategies, no attribute tells it until the optimizers exist."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_run" and frame.f_locals.get("self") is trainer:
            return frame.f_locals.get("ckpt_path") is not None
    return False


class _Unopened:
    """Stands for a loader, which it opens only at the first fetch."""

    def __init__(self, loader: Iterable[object]) -> None:
        self._loader = loader

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise TypeError(f"object of type '{type(self._loader).__name__}' has no len()")
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        yield from self._loader


@contextmanager
def opening_late(loaders: list[Iterable[object]]) -> Iterator[None]:
    """Inside the block, Lightning's `iter` of that list of loaders opens none of them."""
    originals = list(loaders)
    loaders[:] = [_Unopened(loader) for loader in originals]
    try:
        yield
    finally:
        loaders[:] = originals


def open_without_fetching(fetcher: "_DataFetcher") -> Iterator[object]:
    with replaced(fetcher, "prefetch_batches", 0):
        return iter(fetcher)


def batches_in_hand(fetcher: "_DataFetcher | None") -> list[object]:
    """The fetcher's own list of what it has taken ahead. One for `dataloader_iter` has none."""
    return getattr(fetcher, "batches", [])


def look_ahead(fetcher: "_DataFetcher") -> None:
    """Takes the batch that Lightning's fetcher keeps in hand for loaders with no length."""
    if fetcher.length is None and hasattr(fetcher, "batches") and not fetcher.batches:
        with suppress(StopIteration):
            fetcher.batches.append(next(fetcher))


def put_back(fetcher: "_DataFetcher", rest: RestOfEpoch) -> None:
    """Has the fetcher give the rest of the epoch, and count as if it had just been opened."""
    later = fetcher.iterator
    if rest.batches is not fetcher:
        # This rank had run out, so its loaders were not opened.
        later = rest.batches
    assert later is not None
    fetcher.iterator = RestOfEpoch(later, taken=[*rest.taken, *batches_in_hand(fetcher)]).joined()
    fetcher.reset()
    look_ahead(fetcher)
