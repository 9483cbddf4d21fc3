"""Copies that a retry may need. They are kept on the host, so a healthy step needs no more device memory."""

import torch
from torch import Tensor

from keepstep._distributed import wait_for_device
from keepstep._tensors import are_equal, is_plain, overwrite


def _empty_on_host(like: Tensor, is_pinned: bool) -> Tensor:
    """With the dimensions in the same order in memory, or the device would first make a copy of its own."""
    memory = torch.empty(like.numel(), dtype=like.dtype, device="cpu", pin_memory=is_pinned)
    if like.is_contiguous():
        return memory.view(like.shape)
    order = sorted(range(like.ndim), key=like.stride, reverse=True)
    return memory.view([like.shape[each] for each in order]).movedim(tuple(range(like.ndim)), tuple(order))


class HostCopy:
    """Making one does not sync the device. Using one does, which only a failure has to."""

    def __init__(self, tensor: Tensor, is_lasting: bool = False) -> None:
        """One that `is_lasting` is made at once and is not pinned, as torch keeps pinned memory for good."""
        tensor = tensor.detach()
        self.shape = tensor.shape
        self._device = tensor.device
        if is_plain(tensor):
            is_pinned = not is_lasting and tensor.device.type in ("cuda", "xpu")
            self._values = _empty_on_host(tensor, is_pinned).copy_(tensor, non_blocking=is_pinned)
        elif is_lasting:
            self._values = tensor.to("cpu", copy=True)
        else:
            self._values = tensor.clone()

    @property
    def values(self) -> Tensor:
        wait_for_device(self._device)
        return self._values

    def equals(self, tensor: Tensor) -> bool:
        values = self.values
        return are_equal(values, tensor.detach().to(values.device))

    def write_to(self, tensor: Tensor) -> None:
        overwrite(tensor, self.values)
