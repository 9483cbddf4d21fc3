"""The loaders of accelerate and of Fabric, in a plain loop.

Each counts the epochs by itself, and sets its sampler's epoch from that count. No checkpoint of theirs keeps
the count, so a resumed run would shuffle as the first epoch did.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from keepstep._data.bookmark import Bookmark
from keepstep._data.loaders import Loader, base_loader, has_state, is_fabrics, length, package_of
from keepstep._data.recorder import Recorder
from keepstep._patching import require


class PreparedLoader:
    """One epoch of a loader. For any other loader than those two, it does nothing but open it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        # The name of the wrapper's count, which is empty if it has none.
        self._counter = ""
        # This is what a bookmark is taken of.
        self.shown: Loader = loader
        if is_fabrics(loader):
            require(loader, "_num_iter_calls _dataloader")
            self._counter = "_num_iter_calls"
            # Fabric's wrapper hides the state of the loader inside it.
            if has_state(base_loader(loader)):
                require(sys.modules[type(loader).__module__], "_set_sampler_epoch move_data_to_device")
                self.shown = loader._dataloader
        elif package_of(loader, "__iter__") == "accelerate" and hasattr(loader, "iteration"):
            self._counter = "iteration"
        # The count with which this epoch begins.
        self._count = 0
        if self._counter:
            self._count = int(getattr(loader, self._counter))
        # A count that the script has set, as by `set_epoch`, is left alone.
        self._is_fresh = self._count == 0

    def open(self) -> Iterator[object]:
        """A resume may open the epoch several times, and gets the same order each time."""
        loader = self._loader
        if self._counter:
            setattr(loader, self._counter, self._count)
        if self.shown is loader:
            return iter(loader)
        # The wrapper would open the loader only at the first fetch, and its state must be taken up now.
        wrappers = sys.modules[type(loader).__module__]
        wrappers._set_sampler_epoch(self.shown, self._count)
        loader._num_iter_calls += 1
        batches = iter(self.shown)
        if loader.device is None:
            return batches
        return map(partial(wrappers.move_data_to_device, device=loader.device), batches)

    def notes(self, recorder: Recorder) -> dict[str, object]:
        """Returns what a bookmark keeps: the count of this epoch, and that of the next."""
        if not self._counter:
            return {}
        # accelerate counts only the epochs that have run to their end.
        counts = is_fabrics(self._loader) or recorder.is_exhausted or recorder.count == length(self.shown)
        return {"loader_count": self._count, "next_loader_count": self._count + int(counts)}

    def resume(self, saved: Bookmark, has_moved_on: bool) -> None:
        name = "loader_count"
        if has_moved_on and saved.done > 0:
            name = "next_loader_count"
        count = saved.notes.get(name)
        if self._is_fresh and isinstance(count, int):
            self._count = count

    def ending(self) -> Iterator[object]:
        """Follows a resumed epoch's batches. If none was left, the loader has not counted the epoch."""
        if self._counter:
            setattr(self._loader, self._counter, self._count + 1)
        yield from ()
