"""Watches weights with no optimizer whose gradients still have an abandoned attempt in them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._errors import OutOfMemoryError
from keepstep._tensors import checksum, dense_values


class _Watched(NamedTuple):
    checksum_of_weight: int
    # This entry of the gradient is not zero until the gradient is cleared.
    entry: int


def _checksum_of(weight: Tensor) -> int:
    return int(checksum(dense_values(weight.detach())))


def _has_gradient_at(weight: Tensor, index: int) -> Tensor:
    """Returns a flag on the device, so that one sync reads those of all weights."""
    if weight.grad is None:
        return torch.zeros((), dtype=torch.bool, device=weight.device)
    return dense_values(weight.grad).flatten()[index : index + 1].any()


class ManualUpdates:
    """Raises if such a weight is updated by hand.

    The gradient is often never used, as a teacher's is not, so it is no error by itself. One that is used is
    also cleared, so the weight is compared only then.
    """

    def __init__(self) -> None:
        self._watched = WeakIdKeyDictionary()

    def forbid(self, weight: Tensor) -> None:
        if weight.grad is None:
            return
        gradient = dense_values(weight.grad)
        if gradient.numel():
            self._watched[weight] = _Watched(_checksum_of(weight), int(gradient.abs().argmax()))

    def check(self) -> None:
        """This syncs the device while any is watched, as a write through `.data` shows in no other way."""
        weights = list(self._watched)
        if not weights:
            return
        flags = [_has_gradient_at(weight, self._watched[weight].entry) for weight in weights]
        have_gradients = torch.stack([flag.to(weights[0].device) for flag in flags]).tolist()
        for weight, has_gradient in zip(weights, have_gradients, strict=True):
            if has_gradient:
                continue
            watched = self._watched.pop(weight)
            if _checksum_of(weight) != watched.checksum_of_weight:
                raise OutOfMemoryError(
                    f"A weight of shape {tuple(weight.shape)} has been updated by hand, and an attempt that "
                    "was abandoned has added to a gradient that it may have had already. Clear that "
                    "gradient before each accumulation window, or run its module under torch.no_grad()."
                )
