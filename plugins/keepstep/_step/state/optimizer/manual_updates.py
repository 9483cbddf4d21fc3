"""Weights with no optimizer, whose gradients still have an abandoned attempt in them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._errors import OutOfMemoryError
from keepstep._tensors import checksum, dense_values


class _Spoilt(NamedTuple):
    checksum: int  # of the weight
    entry: int  # the index of an entry of its gradient that is not zero


def _checksum_of(weight: Tensor) -> int:
    return int(checksum(dense_values(weight.detach())))


def _is_left(weight: Tensor, index: int) -> Tensor:
    """Whether its gradient has not been cleared."""
    if weight.grad is None:
        return torch.zeros((), dtype=torch.bool, device=weight.device)
    return dense_values(weight.grad).flatten()[index : index + 1].any()


class HandUpdates:
    """Such a gradient is often never used, as a teacher's is not. One that is used is also cleared."""

    def __init__(self) -> None:
        self._spoilt = WeakIdKeyDictionary()

    def forbid(self, weight: Tensor) -> None:
        if weight.grad is not None and (gradient := dense_values(weight.grad)).numel():
            self._spoilt[weight] = _Spoilt(_checksum_of(weight), int(gradient.abs().argmax()))

    def check(self) -> None:
        """It syncs the device while any is forbidden, as a write through `.data` shows in no other way."""
        spoilt = list(self._spoilt.items())
        if not spoilt:
            return
        device = spoilt[0][0].device
        are_left = torch.stack([_is_left(weight, each.entry).to(device) for weight, each in spoilt]).tolist()
        for (weight, each), is_left in zip(spoilt, are_left, strict=True):
            if is_left:
                continue
            del self._spoilt[weight]
            if _checksum_of(weight) != each.checksum:
                raise OutOfMemoryError(
                    f"A weight of shape {tuple(weight.shape)} has been updated by hand, and an attempt that "
                    "was abandoned has added to a gradient that it may have had already. Clear that "
                    "gradient before each accumulation window, or run its module under torch.no_grad()."
                )
