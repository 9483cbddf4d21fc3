"""Finds the labels that `weight="tokens"` stands for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from keepstep._containers.batches import tensors
from keepstep._remedies.splitting.counts import Count


class Labels(TorchFunctionMode):
    """Sees which field the step's cross-entropy is given, and whether it drops each row's first label."""

    def __init__(self, batch: object) -> None:
        super().__init__()
        self._fields = {
            path: each for path, each in tensors(batch) if each.ndim and not each.is_floating_point()
        }
        self._named = [path for path in self._fields if "label" in path]
        self._seen: list[Count] = []

    def count(self) -> Count | None:
        """If no cross-entropy has shown the labels, it falls back on the only field with such a name."""
        if self._seen:
            return self._seen[0]
        if len(self._named) == 1:
            return Count(self._named[0], -100)
        return None

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if kwargs is None:
            kwargs = {}
        if function in (functional.cross_entropy, functional.nll_loss):
            paths = list(self._named)
            # A loss for each token may yet be masked, so it shows only how the labels by name are read.
            if kwargs["reduction"] != "none":
                paths += self._fields
            self._seen += self._counts_of(args[1], kwargs["ignore_index"], paths)
        return function(*args, **kwargs)

    def _counts_of(self, target: Tensor, ignored: int, paths: list[str]) -> list[Count]:
        """Returns a count for each of these fields that equals the target, as it is or shifted."""
        found = []
        for path in paths:
            labels = self._fields[path].to(target)
            forms = [(labels, 0)]
            if labels.ndim > 1:
                forms += [(labels[..., 1:], 1), (functional.pad(labels[..., 1:], (0, 1), value=ignored), 1)]
            found += [Count(path, ignored, shift) for each, shift in forms if _are_equal(each, target)]
        return found


def has_ignored_labels(batch: object) -> bool:
    """Tells whether a field has the value that cross-entropy ignores by default."""
    return any(each.dtype is torch.int64 and bool((each == -100).any()) for _, each in tensors(batch))


def _are_equal(labels: Tensor, target: Tensor) -> bool:
    return torch.equal(labels.flatten(), target.flatten())
