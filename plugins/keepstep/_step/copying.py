"""Copies a batch. Tensors that overlap in memory, as inputs and labels may, overlap in the copy too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._step.fields import mapped, tensors
from keepstep._tensors import is_plain

_ALIGNMENT = 16  # bytes, of the widest element
_SLACK = 2**20  # bytes that a copy may take beyond twice its tensors' own


class _Span(NamedTuple):
    """By address, because two storages may share memory, as after `from_numpy`."""

    start: int
    end: int
    tensor: Tensor


def copied(batch: Any, pairs: list[tuple[Any, Any]] | None = None) -> Any:
    """Each tensor and array is added to `pairs`, with its copy."""
    copies: dict[int, Any] = {}
    found = {id(tensor): tensor for _, tensor in tensors(batch)}
    for group in _overlapping(list(found.values())):
        copies |= _copied_together(group)
    originals = [] if pairs is None else pairs

    def copy(values: Any) -> Any:
        if id(values) not in copies:
            copies[id(values)] = values.clone() if isinstance(values, Tensor) else values.copy()
        originals.append((values, copies[id(values)]))  # alive, so that no id is used twice
        return copies[id(values)]

    return mapped(batch, copy, copy)


def _span(tensor: Tensor) -> _Span:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _Span(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size(), tensor)


def _overlapping(found: list[Tensor]) -> list[list[_Span]]:
    spans = [
        _span(tensor) for tensor in found if is_plain(tensor) and tensor.numel() and not tensor.requires_grad
    ]
    groups: list[list[_Span]] = []
    end = 0
    for span in sorted(spans, key=lambda span: (str(span.tensor.device), span.start)):
        if groups and span.start < end and span.tensor.device == groups[-1][0].tensor.device:
            groups[-1].append(span)
            end = max(end, span.end)
        else:
            groups.append([span])
            end = span.end
    return [group for group in groups if len(group) > 1]


def _copied_together(group: list[_Span]) -> dict[int, Tensor]:
    start, end = group[0].start - group[0].start % _ALIGNMENT, max(span.end for span in group)
    is_aligned = not any(span.start % span.tensor.element_size() for span in group)
    # Columns of a whole data set span all of it. They stay as they are, and may not be changed.
    if not is_aligned or end - start > 2 * sum(span.tensor.nbytes for span in group) + _SLACK:
        return {id(span.tensor): span.tensor for span in group}
    memory, copies = torch.empty(end - start, dtype=torch.uint8, device=group[0].tensor.device), {}
    for first, last, tensor in group:
        offset = first - tensor.untyped_storage().data_ptr()
        source = memory.new_empty(0).set_(tensor.untyped_storage(), offset, (last - first,), (1,))
        memory[first - start : last - start] = source
        place = (first - start) // tensor.element_size()
        copies[id(tensor)] = tensor.new_empty(0).set_(
            memory.untyped_storage(), place, tensor.shape, tensor.stride()
        )
    return copies
