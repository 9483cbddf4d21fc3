"""Counts the passes in which the ranks took different paths, and words that for the user."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import nn

from keepstep._report import listing, say
from keepstep._tree import merge_counts

_MOST_NAMED = 5


class DivergenceCount:
    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        self.divergent_passes = 0
        self._passes = 0
        self._names = names
        self._by_module: Counter[str] = Counter()

    def count_equal_pass(self) -> None:
        self._passes += 1

    def count_divergent_pass(self, modules: Iterable[str]) -> None:
        self._passes += 1
        self.divergent_passes += 1
        self._by_module.update(name for name in modules if name)
        # The user is told of the 1st, the 10th, the 100th and so on.
        if str(self.divergent_passes).strip("0") == "1":
            say(self.describe())

    def describe(self) -> str:
        counts = merge_counts(self._by_module, self._names)
        most_often_first = sorted(counts, key=lambda name: (-counts[name], name))
        modules = [f"{name} ({counts[name]})" for name in most_often_first]
        sentence = f"Lockstep: ranks took different paths in {self.divergent_passes} of {self._passes} passes"
        if modules:
            return f"{sentence}, at {listing(modules, _MOST_NAMED)}."
        return f"{sentence}."
