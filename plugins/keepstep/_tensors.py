"""Reads, compares and overwrites tensors of any kind."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_CHUNK = 2**20  # elements. The sum widens its input, in a copy.


def is_capturing() -> bool:
    """Whether kernels are being recorded in a CUDA graph, and not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes, shape and strides are all there is to it."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj()
    return type(tensor) is Tensor and tensor.layout is torch.strided and not (is_special or tensor.is_neg())


def _as_integers(values: Tensor) -> Tensor:
    return values.detach().reshape(-1).contiguous().view(_INTEGERS.get(values.element_size(), torch.int32))


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Bit for bit, where that can be told. Syncs the device."""
    if is_plain(a) and is_plain(b):
        return a.shape == b.shape and torch.equal(_as_integers(a), _as_integers(b))
    return a.layout is torch.strided and not a.is_nested and torch.equal(a, b)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Leaves the version as it was. An expanded view cannot be written to, and is left alone."""
    if tensor.layout is not torch.strided or 0 not in tensor.stride():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.data.copy_(values)


def checksum(values: Tensor) -> Tensor:
    """A sum of the bits: exact, whatever the order in which the device adds."""
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in _as_integers(values).split(_CHUNK)]).sum()
