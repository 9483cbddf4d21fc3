"""Keeps a batch as it arrived, although the step may pop its keys or change its tensors in place."""

from typing import Any

import torch

from keepstep._errors import BatchError
from keepstep.stepping.fields import mapped, tensors
from keepstep.stepping.snapshot import version


class KeptBatch:
    """Tensors are copied only if `copies`: for the first batch, and once a step was seen to change one."""

    def __init__(self, batch: Any, copies: bool) -> None:
        self._original, self._copies, self._is_used = batch, copies, False
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._kept = mapped(batch, self._keep)

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._versions.append((tensor, version(tensor)))
        return tensor.clone() if self._copies else tensor

    def peek(self) -> Any:
        return self._kept

    def take(self) -> Any:
        """The batch, for a step to use up."""
        if not self._is_used:
            self._is_used = True
            return self._original
        if not self._copies and self.was_changed():
            changed = {id(tensor) for tensor, before in self._versions if version(tensor) != before}
            field = next(path for path, tensor in tensors(self._kept) if id(tensor) in changed)
            raise BatchError(f"Cannot redo the step: {field} was changed in place. Change a copy of it.")
        return self.again(self._kept)

    def again(self, part: Any) -> Any:
        return mapped(part, torch.clone if self._copies else lambda tensor: tensor)

    def was_changed(self) -> bool:
        if any(version(tensor) != before for tensor, before in self._versions):
            return True
        # Inference tensors have no version.
        pairs = zip(self._versions, tensors(self._kept), strict=False) if self._copies else ()
        return any(before < 0 and _differ(a, b) for (a, before), (_, b) in pairs)


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout is torch.strided and not a.is_nested and not torch.equal(a, b)
