"""Copies a batch. Fields that overlap in memory, as inputs and labels may, overlap in the copy too."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from keepstep.stepping.fields import mapped, tensors

_ALIGNMENT = 16  # bytes, of the widest element


def copied(batch: Any, pairs: list[tuple[Any, Any]] | None = None) -> Any:
    """Each tensor and array is added to `pairs`, with its copy."""
    copies: dict[int, Any] = {}
    for start, end, group in _overlapping([tensor for _, tensor in tensors(batch)]):
        memory = group[0].untyped_storage()[start:end].clone()
        for tensor in group:
            offset = tensor.storage_offset() - start // tensor.element_size()
            copies[id(tensor)] = tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())

    def copy(values: Any) -> Any:
        if id(values) not in copies:
            copies[id(values)] = values.clone() if isinstance(values, Tensor) else values.copy()
        originals.append((values, copies[id(values)]))  # alive, so that no id is used twice
        return copies[id(values)]

    originals = [] if pairs is None else pairs
    return mapped(batch, copy, copy)


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return is_dense and not (is_special or tensor.is_conj() or tensor.is_neg()) and tensor.numel() > 0


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage that it lies between."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def _overlapping(found: list[Tensor]) -> Iterator[tuple[int, int, list[Tensor]]]:
    """Only the bytes in use, since the storage may be that of a whole data set."""
    by_storage = defaultdict(list)
    for tensor in filter(_is_plain, found):
        by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(tensor)
    for sharing in by_storage.values():
        runs: list[tuple[int, int, list[Tensor]]] = []
        for tensor in sorted(sharing, key=_span):
            (start, end), group = _span(tensor), [tensor]
            if runs and start < runs[-1][1]:
                start, earlier_end, earlier = runs.pop()
                end, group = max(end, earlier_end), [*earlier, tensor]
            runs.append((start, end, group))
        yield from ((start - start % _ALIGNMENT, end, group) for start, end, group in runs if len(group) > 1)
