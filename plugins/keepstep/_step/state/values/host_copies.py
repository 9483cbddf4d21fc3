"""Copies that a retry may need. They are kept on the host, so a healthy step needs no more device memory."""

import torch
from torch import Tensor

from keepstep._distributed import wait_for_device
from keepstep._tensors import are_equal, is_plain, overwrite


def is_dense(tensor: Tensor) -> bool:
    """Returns whether its bytes are all there is to the tensor.

    A subclass that only marks a tensor, as those of torchvision do, is as dense as any.
    """
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or not is_plain(tensor.as_subclass(Tensor)):
        return False
    # An engine frees the memory of a tensor that it has gathered, and leaves its shape.
    return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0


def _empty_on_host(like: Tensor, is_pinned: bool) -> Tensor:
    """The dimensions keep their order in memory, or the device would first make a copy of its own."""
    memory = torch.empty(like.numel(), dtype=like.dtype, device="cpu", pin_memory=is_pinned)
    if like.is_contiguous():
        return memory.view(like.shape)
    order = sorted(range(like.ndim), key=like.stride, reverse=True)
    in_memory_order = memory.view([like.shape[dimension] for dimension in order])
    return in_memory_order.movedim(tuple(range(like.ndim)), tuple(order))


class HostCopy:
    """A tensor's values. Making a copy does not sync the device. Using one does, after a failure."""

    def __init__(self, tensor: Tensor, is_lasting: bool = False) -> None:
        """A lasting copy is made at once and is not pinned, since torch keeps pinned memory for good."""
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
