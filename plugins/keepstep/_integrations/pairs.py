"""Batches whose chosen rows are stacked on the rejected ones, as TRL's DPO and reward trainers make them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from keepstep._errors import BatchError


def count(batch: Mapping[str, Any]) -> int:
    """The rows, of which each pair has two."""
    rows = len(batch["input_ids"]) if isinstance(batch, Mapping) and "input_ids" in batch else 0
    if not rows or rows % 2:
        raise BatchError("Cannot split the batch: its input_ids are not chosen rows on top of rejected ones.")
    return rows


def split(batch: Mapping[str, Any], size: int) -> list[dict[str, Any]]:
    pairs = count(batch) // 2
    length = max(1, size // 2)
    spans = [slice(start, start + length) for start in range(0, pairs, length)]
    return [{name: _piece(name, value, pairs, span) for name, value in batch.items()} for span in spans]


def _piece(name: str, value: Any, pairs: int, span: slice) -> Any:
    if isinstance(value, Tensor) and value.shape[:1] == (2 * pairs,):
        return torch.cat([half[span] for half in value.chunk(2)])
    if isinstance(value, Tensor) and value.shape[:1] == (pairs,):  # such as a margin
        return value[span]
    if isinstance(value, list | tuple | Mapping) or bool(getattr(value, "ndim", 0)):
        raise BatchError(f"Cannot split the batch: batch[{name!r}] has no value for each pair or row.")
    return value
