"""Weights that a step changes itself, such as a momentum teacher's. A retry must not change them twice."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from keepstep._distributed import unless_out_of_memory
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import are_equal, checksum, is_plain, local
from keepstep._tree import read_all

# A rank copies at most so much of its weights for one window.
COPIED_BYTES = 2**30


class _OpenWindow:
    """What is known of the weights while an accumulation window lasts."""

    def __init__(self, versions: list[int]) -> None:
        self.versions = versions
        # There are checksums only while the weights are compared by value.
        self.checksums: list[Tensor] = []
        # Only the first window has copies from its start.
        self.at_start: dict[str, HostCopy] = {}
        self.moved: set[str] = set()
        # These are known to move, but some batch had no room for their copies.
        self.left_out: set[str] = set()
        self.room = COPIED_BYTES


class MovingWeights:
    """Learns which weights move inside an accumulation window, and from then on copies those.

    The first window is compared by value, because a write through `.data` leaves the version as it was.
    Nothing is known before it, so the host holds a copy of the weights for as long as it lasts.
    """

    def __init__(self) -> None:
        # The guard that redoes batches sets this. Without it, no weight is followed.
        self.find: Callable[[], Mapping[str, Tensor]] = dict
        # Whether `find` must be called again.
        self.is_stale = True
        self._weights: dict[str, Tensor] = {}
        # These have moved in any window so far.
        self._moving: set[str] = set()
        self._window: _OpenWindow | None = None
        self._has_opened = False

    @property
    def any_moves(self) -> bool:
        return bool(self._moving)

    def open_window(self) -> None:
        self.close_window()
        if self.is_stale:
            self._weights = {name: weight for name, weight in self.find().items() if _is_readable(weight)}
            self.is_stale = False
        window = _OpenWindow(self._versions())
        if not self._has_opened:
            window.checksums = self._checksums()
            with unless_out_of_memory():
                affordable = self._affordable(self._weights, window.room)
                window.at_start = {name: HostCopy(self._values(name), is_lasting=True) for name in affordable}
        self._window = window
        self._has_opened = True

    def close_window(self) -> None:
        self._window = None

    def compare_values(self) -> None:
        """Lets `look` compare by value, from now until the window closes."""
        self.look(by_value=True)
        if self._window and not self._window.checksums:
            self._window.checksums = self._checksums()

    def look(self, by_value: bool = False) -> set[str]:
        """Returns the weights that have been written to since the last look. By value, it may sync."""
        window = self._window
        if window is None:
            return set()
        found = set()
        versions = self._versions()
        if versions != window.versions:
            found = self._differing(window.versions, versions)
        window.versions = versions
        if by_value and window.checksums:
            checksums = self._checksums()
            found |= self._differing(window.checksums, checksums)
            window.checksums = checksums
        self._moving |= found
        window.moved |= found
        return found

    def moved_since(self, saved: Mapping[str, HostCopy], by_value: bool) -> list[str]:
        moved = self.look(by_value)
        moved |= {name for name, copy in saved.items() if not copy.equals(self._values(name))}
        return sorted(moved)

    def save(self) -> dict[str, HostCopy]:
        """Copies the weights that are known to move, as far as there is room."""
        if self._window is None or not self._moving:
            return {}
        affordable = self._affordable(self._moving, self._window.room)
        return {name: HostCopy(self._values(name)) for name in affordable}

    def keep(self, saved: Mapping[str, HostCopy]) -> None:
        """Counts these copies against the limit, since they stay until the window closes."""
        if self._window:
            self._window.room -= sum(self._values(name).nbytes for name in saved)
            self._window.left_out |= self._moving - saved.keys()

    def restore(self, saved: Mapping[str, HostCopy], unless_equal_to: Mapping[str, HostCopy] | None) -> None:
        if self._window is None:
            return
        wanted = {**self._window.at_start, **saved}
        other = {}
        if unless_equal_to is not None:
            other = {**self._window.at_start, **unless_equal_to}
        for name in wanted.keys() & self._moving:
            copy = wanted[name]
            weight = self._values(name)
            is_same = name in other and are_equal(other[name].values, copy.values)
            # A table that has regrown keeps its size.
            if copy.shape == weight.shape and not is_same:
                copy.write_to(weight)

    def lost(self, saved: Mapping[str, HostCopy]) -> list[str]:
        """Returns the weights that have moved in this window, and that `restore` could not put back."""
        window = self._window
        if window is None:
            return []
        uncopied = window.moved - saved.keys() - window.at_start.keys()
        return sorted(uncopied | (window.moved & window.left_out))

    def _values(self, name: str) -> Tensor:
        return local(self._weights[name]).detach()

    def _versions(self) -> list[int]:
        return read_all(self._weights.values(), "_version")

    def _checksums(self) -> list[Tensor]:
        return [checksum(self._values(name)) for name in self._weights]

    def _differing(self, before: Sequence[object], now: Sequence[object]) -> set[str]:
        return {name for name, old, new in zip(self._weights, before, now, strict=True) if old != new}

    def _affordable(self, names: Iterable[str], room: int) -> list[str]:
        """Frozen weights come first, since steps move those most often, and then small ones."""
        sizes = {name: self._values(name).nbytes for name in names if name in self._weights}
        affordable = []
        for name in sorted(sizes, key=lambda name: (self._weights[name].requires_grad, sizes[name], name)):
            room -= sizes[name]
            if room < 0:
                break
            affordable.append(name)
        return affordable


def _is_readable(weight: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(weight) or weight.is_inference():
        return False
    return weight.is_floating_point() and weight.numel() > 0 and is_plain(local(weight).detach())
