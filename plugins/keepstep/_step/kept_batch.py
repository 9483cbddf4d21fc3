"""Keeps a batch as it arrived, although the step may pop its keys or change its tensors in place."""

from typing import Any

import torch

from keepstep._errors import BatchError
from keepstep._step.copying import copied
from keepstep._step.fields import mapped, tensors
from keepstep._tensors import version


class KeptBatch:
    """Values are copied only if `copies`: for the first batch, and once a step was seen to change one."""

    def __init__(self, batch: Any, copies: bool) -> None:
        self._original, self._copies, self._is_used = batch, copies, False
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._copied: list[tuple[Any, Any]] = []
        self._kept = mapped(batch, self._keep)
        if copies:
            self._kept = copied(self._kept, self._copied)

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._versions.append((tensor, version(tensor)))
        return tensor

    def peek(self) -> Any:
        return self._kept

    def take(self) -> Any:
        """The batch, for a step to use up."""
        if not self._is_used:
            self._is_used = True
            return self._original
        changed = {id(tensor) for tensor, before in self._versions if version(tensor) != before}
        if field := next((path for path, tensor in tensors(self._kept) if id(tensor) in changed), None):
            raise BatchError(f"Cannot redo the step: {field} was changed in place. Change a copy of it.")
        return self.again(self._kept)

    def again(self, part: Any) -> Any:
        return copied(part) if self._copies else mapped(part, lambda tensor: tensor)

    def was_changed(self) -> bool:
        if any(version(tensor) != before for tensor, before in self._versions):
            return True
        # Arrays and inference tensors have no version, and a write through `.data` leaves it as it was.
        return any(_differ(values, copy) for values, copy in self._copied)


def _differ(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor):
        return bool(a.tobytes() != b.tobytes())
    return a.layout is torch.strided and not (a.is_nested or a.is_meta or torch.equal(a, b))
