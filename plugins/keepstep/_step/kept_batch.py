"""Keeps a batch as it arrived, although the step may pop its keys or change its tensors in place."""

from typing import Any

import torch
from torch import Tensor

from keepstep._errors import BatchError
from keepstep._step.fields import mapped, tensors
from keepstep._tensors import are_equal, overwrite, version


class KeptBatch:
    """Values are copied only if `copies`: for the first batch, and once a step was seen to change one.

    They are written back to the batch's own memory, so fields that overlap still do in a retry.
    """

    def __init__(self, batch: Any, copies: bool) -> None:
        self._unused, self._copies = [batch], copies
        self._versions: list[tuple[Tensor, int]] = []
        self._values: list[tuple[Any, Any]] = []  # each tensor or array, with its copy
        self.batch = mapped(batch, self._keep, self._keep if copies else None)

    def _keep(self, values: Any) -> Any:
        if isinstance(values, Tensor):
            values = self.alias(values)
            self._versions.append((values, version(values)))
        if self._copies:
            copy = values.detach().clone() if isinstance(values, Tensor) else values.copy()
            self._values.append((values, copy))
        return values

    def alias(self, part: Any) -> Any:
        """New containers and tensors around the same memory, whose keys and shapes a step may change."""
        return mapped(part, lambda each: each.detach() if self._copies and not each.requires_grad else each)

    def take(self) -> Any:
        """The batch, for a step to use up."""
        if self._unused:
            return self._unused.pop()
        changed = {id(tensor) for tensor, before in self._versions if version(tensor) != before}
        paths = [path for path, tensor in tensors(self.batch) if id(tensor) in changed]
        if paths and not self._copies:
            raise BatchError(f"Cannot redo the step: {paths[0]} was changed in place. Change a copy of it.")
        self.restore()
        return self.alias(self.batch)

    def restore(self) -> None:
        for values, copy in (pair for pair in self._values if _differ(*pair)):
            if isinstance(values, Tensor):
                overwrite(values, copy)
            elif values.flags.writeable:
                values[...] = copy

    def was_changed(self) -> bool:
        # Arrays and inference tensors have no version, and a write through `.data` leaves it as it was.
        is_written = any(version(tensor) != before for tensor, before in self._versions)
        return is_written or any(_differ(*pair) for pair in self._values)


def _differ(values: Any, copy: Any) -> bool:
    if not isinstance(values, Tensor):
        return bool(values.tobytes() != copy.tobytes())
    is_comparable = values.layout is torch.strided and not (values.is_nested or values.is_meta)
    return is_comparable and not are_equal(values, copy)
