"""Splits the batches of TRL's DPO and reward trainers, which stack the chosen rows on the rejected ones.

An ordinary cut would part a chosen row from its rejected one, so both halves are cut at the same place.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from keepstep._errors import BatchError


def count(batch: Mapping[str, Tensor]) -> int:
    """Returns the number of rows, of which each pair has two."""
    rows = 0
    if isinstance(batch, Mapping) and "input_ids" in batch:
        rows = len(batch["input_ids"])
    if rows == 0 or rows % 2:
        raise BatchError("Cannot split the batch: its input_ids are not chosen rows on top of rejected ones.")
    return rows


def split(batch: Mapping[str, Tensor], size: int) -> list[dict[str, object]]:
    """Returns microbatches of at most `size` rows, but of at least one pair."""
    pairs = count(batch) // 2
    length = max(1, size // 2)
    microbatches = []
    for start in range(0, pairs, length):
        span = slice(start, start + length)
        microbatches.append({name: _cut(name, value, pairs, span) for name, value in batch.items()})
    return microbatches


def _cut(name: str, value: object, pairs: int, span: slice) -> object:
    if isinstance(value, Tensor) and value.shape[:1] == (2 * pairs,):
        chosen, rejected = value.chunk(2)
        return torch.cat([chosen[span], rejected[span]])
    # Some fields, such as a margin, have one value for each pair.
    if isinstance(value, Tensor) and value.shape[:1] == (pairs,):
        return value[span]
    if isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0:
        raise BatchError(f"Cannot split the batch: batch[{name!r}] has no value for each pair or row.")
    return value
