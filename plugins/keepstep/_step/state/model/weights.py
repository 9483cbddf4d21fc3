"""Weights that a step changes itself, such as a momentum teacher's. A retry must not change them twice."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from keepstep._distributed import unless_out_of_memory
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import are_equal, checksum, is_plain, local
from keepstep._tree import read_all

COPIED_BYTES = 2**30  # the most that a rank keeps of its weights for one window


class MovingWeights:
    """Learns which weights move inside an accumulation window, and from then on copies those.

    The first window is compared by value, because a write through `.data` leaves the version as it was.
    Nothing is known before it, so the host holds a copy of the weights for as long as it lasts.
    """

    def __init__(self) -> None:
        self.find: Callable[[], Mapping[str, Tensor]] = dict
        self.is_stale, self._has_opened, self._is_open = True, False, False
        self._weights: dict[str, Tensor] = {}
        self._moving: set[str] = set()  # in any window
        self._moved: set[str] = set()  # in this one
        self._room, self._left_out = COPIED_BYTES, set[str]()
        self._at_start: dict[str, HostCopy] = {}
        self._versions: list[int] = []
        self._sums: list[Tensor] = []

    @property
    def any_moves(self) -> bool:
        return bool(self._moving)

    def open_window(self) -> None:
        self.close_window()
        if self.is_stale:
            self._weights = {name: weight for name, weight in self.find().items() if _is_readable(weight)}
        self._versions, self.is_stale = read_all(self._weights.values(), "_version"), False
        if not self._has_opened:
            self._sums = self._checksums()
            with unless_out_of_memory():
                self._at_start = {n: HostCopy(w, is_lasting=True) for n, w in self._affordable(self._weights)}
        self._has_opened = self._is_open = True

    def close_window(self) -> None:
        self._is_open, self._sums, self._at_start, self._moved = False, [], {}, set()
        self._room, self._left_out = COPIED_BYTES, set()

    def compare_values(self) -> None:
        """Lets `look` compare by value, from now until the window closes."""
        self.look(by_value=True)
        if self._is_open and not self._sums:
            self._sums = self._checksums()

    def look(self, by_value: bool = False) -> set[str]:
        """The weights that have been written to since the last look. By value, it may sync the device."""
        if not self._is_open:
            return set()
        before, self._versions = self._versions, read_all(self._weights.values(), "_version")
        found = set() if before == self._versions else self._differing(before, self._versions)
        if by_value and self._sums:
            earlier, self._sums = self._sums, self._checksums()
            found |= self._differing(earlier, self._sums)
        self._moving |= found
        self._moved |= found
        return found

    def moved_since(self, saved: Mapping[str, HostCopy], by_value: bool) -> list[str]:
        return sorted(
            self.look(by_value) | {n for n, old in saved.items() if not old.equals(self._values(n))}
        )

    def save(self) -> dict[str, HostCopy]:
        return (
            {n: HostCopy(w) for n, w in self._affordable(self._moving)}
            if self._is_open and self._moving
            else {}
        )

    def keep(self, saved: Mapping[str, HostCopy]) -> None:
        """These copies stay until the window closes."""
        self._room -= sum(self._values(name).nbytes for name in saved)
        self._left_out |= self._moving - saved.keys()

    def restore(self, saved: Mapping[str, HostCopy], unless_equal_to: Mapping[str, HostCopy] | None) -> None:
        wanted = {**self._at_start, **saved}
        other = {} if unless_equal_to is None else {**self._at_start, **unless_equal_to}
        for name in wanted.keys() & self._moving if self._is_open else ():
            copy = wanted[name]
            weight = self._values(name)
            is_same = name in other and are_equal(other[name].values, copy.values)
            if copy.shape == weight.shape and not is_same:  # a table that has regrown keeps its size
                copy.write_to(weight)

    def lost(self, saved: Mapping[str, HostCopy]) -> list[str]:
        """The weights that have moved in this window, and that `restore` could not put back."""
        return sorted((self._moved - saved.keys() - self._at_start.keys()) | (self._moved & self._left_out))

    def _values(self, name: str) -> Tensor:
        return local(self._weights[name]).detach()

    def _checksums(self) -> list[Tensor]:
        return [checksum(self._values(name)) for name in self._weights]

    def _differing(self, before: list[Any], now: list[Any]) -> set[str]:
        return {name for name, old, new in zip(self._weights, before, now, strict=True) if old != new}

    def _affordable(self, names: Iterable[str]) -> list[tuple[str, Tensor]]:
        """Frozen weights come first, and then small ones."""
        found = [(name, self._values(name)) for name in names if name in self._weights]
        found.sort(key=lambda pair: (self._weights[pair[0]].requires_grad, pair[1].nbytes, pair[0]))
        room = self._room
        return [(name, values) for name, values in found if (room := room - values.nbytes) >= 0]


def _is_readable(weight: Any) -> bool:
    if torch.nn.parameter.is_lazy(weight) or weight.is_inference():
        return False
    return weight.is_floating_point() and weight.numel() > 0 and is_plain(local(weight).detach())
