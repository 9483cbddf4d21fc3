"""Reads, compares and overwrites tensors of any kind: sharded, sparse, complex or made in inference mode.

Only `are_equal` syncs the device. The others return tensors, so that the caller chooses when to wait.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

# These are the integers that can view an element of so many bytes. Wider elements are viewed as int32.
_NARROW_INTEGERS = {1: torch.uint8, 2: torch.int16}
# The norm of finite values can overflow in half precision, so norms of these are taken in float32.
_NORM_IN_FLOAT32 = {torch.float16, torch.bfloat16, torch.float32}
# A sum widens its input in a copy. Summing this many elements at a time bounds the memory for that.
_CHUNK = 2**20
# This is a prime, so that the values of one column of a batch are spread over all of `folded`'s sums.
_SUMS = 1021


def is_capturing() -> bool:
    """Tells whether kernels are being recorded in a CUDA graph, and not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def version(tensor: Tensor) -> int:
    """Returns the count of in-place writes, or -1 for a tensor from inference mode, which keeps none."""
    if tensor.is_inference():
        return -1
    return tensor._version


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def dense_values(tensor: Tensor) -> Tensor:
    """Returns the numbers that this rank holds of a tensor of any layout."""
    tensor = local(tensor)
    if tensor.is_sparse:
        # `values()` refuses a tensor that is not coalesced, as a sparse gradient is.
        return tensor._values()
    if tensor.layout is torch.strided:
        return tensor
    return tensor.values()


def are_finite(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a flag for each of some dense tensors. It takes a few kernels, however many they are."""
    # This runs over every gradient in every step, and `map` keeps the loops in C.
    norm_dtype = None
    if set(map(attrgetter("dtype"), tensors)) <= _NORM_IN_FLOAT32:
        norm_dtype = torch.float32
    norms = torch._foreach_norm(list(tensors), 2, norm_dtype)
    if len(set(map(attrgetter("device"), norms))) > 1:
        norms = tuple(norm.to(norms[0].device) for norm in norms)
    return torch.stack(norms).isfinite()


def zero_unless(flag: Tensor, tensors: Sequence[Tensor]) -> None:
    """Zeroes the tensors if `flag` is false. It multiplies their bits, because a NaN times zero is a NaN."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        # A view of another width would need a contiguous tensor, and a copy would not be written to.
        if tensor.element_size() == 8:
            bits = tensor.view(torch.int64)
        else:
            bits = tensor.view(_integer_for(tensor))
        groups.setdefault((bits.device, bits.dtype), []).append(bits)
    for (device, dtype), group in groups.items():
        torch._foreach_mul_(group, flag.to(device, dtype))


def is_plain(tensor: Tensor) -> bool:
    """Tells whether a tensor's bytes, shape and strides are all there is to it."""
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj():
        return False
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_neg()


def _integer_for(values: Tensor) -> torch.dtype:
    return _NARROW_INTEGERS.get(values.element_size(), torch.int32)


def as_integers(values: Tensor) -> Tensor:
    """Returns the bits as a flat row of integers, in which a NaN equals itself and sums are exact."""
    return values.detach().reshape(-1).contiguous().view(_integer_for(values))


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Compares plain tensors bit for bit, and other dense ones by value. Sparse and nested ones differ."""
    if is_plain(a) and is_plain(b):
        return a.shape == b.shape and torch.equal(as_integers(a), as_integers(b))
    return a.layout is torch.strided and not a.is_nested and torch.equal(a, b)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copies `values` into a tensor without raising its version, so that autograd can still use it.

    An expanded view cannot be written to, and is left alone.
    """
    if tensor.layout is torch.strided and 0 in tensor.stride():
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data.copy_(values)


def checksum(values: Tensor) -> Tensor:
    """Returns a sum of the bits, which is exact whatever the order in which the device adds."""
    sums = [chunk.sum(dtype=torch.int64) for chunk in as_integers(values).split(_CHUNK)]
    return torch.stack(sums).sum()


def ordered_checksum(values: Tensor) -> Tensor:
    """Returns a checksum that also changes when values change places. It costs twice as much."""
    sums = [chunk.cumsum(0, dtype=torch.int64).sum() for chunk in as_integers(values).split(_CHUNK)]
    return torch.stack(sums).cumsum(0).sum()


def folded(values: Tensor) -> Tensor:
    """Reduces a tensor to a few thousand integers, which the host can hash.

    A small tensor gives its bits as they are. A larger one is read once, and added up in columns.
    """
    bits = as_integers(values)
    # Torch adds up wide rows several times faster than narrow ones, so there are two rounds.
    for width in (32 * _SUMS, _SUMS):
        if len(bits) > 2 * width:
            whole_rows = len(bits) - len(bits) % width
            sums = bits[:whole_rows].view(-1, width).sum(0, dtype=bits.dtype)
            bits = torch.cat([sums, bits[whole_rows:]])
    return bits
