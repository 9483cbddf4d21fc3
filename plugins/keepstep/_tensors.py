"""Reads, compares and overwrites tensors of any kind."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_WIDENED = {torch.float16, torch.bfloat16, torch.float32}  # a norm of finite halves can overflow
_CHUNK = 2**20  # elements. The sum widens its input, in a copy.
# A prime, so that the values of one column of a batch are spread over all of the sums.
_SUMS = 1021


def is_capturing() -> bool:
    """Whether kernels are being recorded in a CUDA graph, and not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def dense_values(tensor: Tensor) -> Tensor:
    """The numbers that this rank holds of a tensor of any layout."""
    tensor = local(tensor)
    return (
        tensor._values()
        if tensor.is_sparse
        else tensor
        if tensor.layout is torch.strided
        else tensor.values()
    )


def are_finite(tensors: Sequence[Tensor]) -> Tensor:
    """A flag for each of some dense tensors. A few kernels for all of them, and no device sync."""
    kinds = set(map(attrgetter("dtype"), tensors))
    norms = torch._foreach_norm(list(tensors), 2, torch.float32 if kinds <= _WIDENED else None)
    if len(set(map(attrgetter("device"), norms))) > 1:
        norms = tuple(norm.to(norms[0].device) for norm in norms)
    return torch.stack(norms).isfinite()


def zero_unless(flag: Tensor, tensors: Sequence[Tensor]) -> None:
    """With no device sync. The bits are multiplied, because a NaN times zero is a NaN."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for each in tensors:
        each = torch.view_as_real(each) if each.is_complex() else each
        bits = each.view(torch.int64 if each.element_size() == 8 else _integer_for(each))
        groups.setdefault((bits.device, bits.dtype), []).append(bits)
    for (device, dtype), group in groups.items():
        torch._foreach_mul_(group, flag.to(device, dtype))


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes, shape and strides are all there is to it."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj()
    return type(tensor) is Tensor and tensor.layout is torch.strided and not (is_special or tensor.is_neg())


def _integer_for(values: Tensor) -> torch.dtype:
    return _INTEGERS.get(values.element_size(), torch.int32)


def as_integers(values: Tensor) -> Tensor:
    return values.detach().reshape(-1).contiguous().view(_integer_for(values))


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Bit for bit, where that can be told. Syncs the device."""
    if is_plain(a) and is_plain(b):
        return a.shape == b.shape and torch.equal(as_integers(a), as_integers(b))
    return a.layout is torch.strided and not a.is_nested and torch.equal(a, b)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Leaves the version as it was. An expanded view cannot be written to, and is left alone."""
    if tensor.layout is not torch.strided or 0 not in tensor.stride():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.data.copy_(values)


def checksum(values: Tensor) -> Tensor:
    """A sum of the bits: exact, whatever the order in which the device adds."""
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in as_integers(values).split(_CHUNK)]).sum()


def ordered_checksum(values: Tensor) -> Tensor:
    """Like `checksum`, at twice the cost. It also changes when values change places."""
    sums = [chunk.cumsum(0, dtype=torch.int64).sum() for chunk in as_integers(values).split(_CHUNK)]
    return torch.stack(sums).cumsum(0).sum()


def folded(values: Tensor) -> Tensor:
    """The bits of a small tensor as they are. A larger one is read once, and added up in columns."""
    bits = as_integers(values)
    # Torch adds up wide rows several times faster than narrow ones.
    for width in (32 * _SUMS, _SUMS):
        if len(bits) > 2 * width:
            whole = len(bits) - len(bits) % width
            sums = bits[:whole].view(-1, width).sum(0, dtype=bits.dtype)
            bits = torch.cat([sums, bits[whole:]])
    return bits
