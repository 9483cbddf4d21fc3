"""Weights with no optimizer, whose gradients still have an abandoned attempt in them."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._errors import OutOfMemoryError
from keepstep._tensors import checksum, dense_values


def _state_of(weight: Tensor) -> Tensor:
    """The checksum of its values, and whether its gradient is other than zero."""
    values = checksum(dense_values(weight.detach()))
    if weight.grad is None:
        return torch.stack([values, torch.zeros_like(values)])
    return torch.stack([values, dense_values(weight.grad).any().to(values)])


class HandUpdates:
    """Such a gradient is often never used, as a teacher's is not. So only an update that follows stops."""

    def __init__(self) -> None:
        self._checksums = WeakIdKeyDictionary()

    def forbid(self, weight: Tensor) -> None:
        """Until its gradient has been cleared."""
        self._checksums[weight] = int(_state_of(weight)[0])

    def check(self) -> None:
        """It syncs the device while any is forbidden, as a write through `.data` shows in no other way."""
        weights = list(self._checksums)
        if not weights:
            return
        states = torch.stack([_state_of(each).to(weights[0].device) for each in weights]).tolist()
        for weight, (values, has_gradient) in zip(weights, states, strict=True):
            if values != self._checksums[weight]:
                raise OutOfMemoryError(
                    f"A weight of shape {tuple(weight.shape)} has been updated by hand, and an attempt that "
                    "was abandoned has added to a gradient that it may have had already. Clear that "
                    "gradient before each accumulation window."
                )
            if not has_gradient:
                del self._checksums[weight]
