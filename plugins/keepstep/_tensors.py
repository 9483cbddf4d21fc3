"""Ways to tell whether a tensor has changed."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_CHUNK = 2**20  # elements. The sum widens its input, in a copy.


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes, shape and strides are all there is to it."""
    is_special = (
        tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    )
    return type(tensor) is Tensor and tensor.layout is torch.strided and not is_special


def _as_integers(values: Tensor) -> Tensor:
    return values.detach().reshape(-1).contiguous().view(_INTEGERS.get(values.element_size(), torch.int32))


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Bit for bit, where that can be told. Syncs the device."""
    if is_plain(a) and is_plain(b):
        return a.shape == b.shape and torch.equal(_as_integers(a), _as_integers(b))
    return a.layout is torch.strided and not a.is_nested and torch.equal(a, b)


def checksum(values: Tensor, ordered: bool = False) -> Tensor:
    """A sum of the bits: exact, whatever the order in which the device adds.

    In 32 bits it would be the same for 512 zeros as for 512 ones. If `ordered`, it also tells a shuffle.
    """
    sums = []
    for index, chunk in enumerate(_as_integers(values).split(_CHUNK)):
        if ordered:
            places = torch.arange(index * _CHUNK, index * _CHUNK + len(chunk), device=chunk.device)
            chunk = places.mul_(places).mul_(2).add_(1).mul_(chunk)
        sums.append(chunk.sum(dtype=torch.int64))
    return torch.stack(sums).sum()
