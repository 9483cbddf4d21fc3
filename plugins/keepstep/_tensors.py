"""Cheap ways to tell whether a tensor has changed. Neither syncs the device."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_CHUNK = 2**22  # elements. The sum widens its input, in a copy.


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def checksum(values: Tensor) -> Tensor:
    """A sum of the bits: exact, whatever the order in which the device adds.

    In 32 bits it would be the same for 512 zeros as for 512 ones.
    """
    bits = values.detach().reshape(-1).contiguous().view(_INTEGERS.get(values.element_size(), torch.int32))
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in bits.split(_CHUNK)]).sum()
