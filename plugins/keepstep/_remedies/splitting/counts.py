"""What a loss may divide by: samples, labels that are not ignored, a mask, or the user's `weight=`."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._containers.batches import tensors
from keepstep._errors import BatchError
from keepstep._remedies.splitting.cutting import Piece
from keepstep._step.rules import SAMPLES, Rule, Tally
from keepstep._tensors import is_plain

WEIGHT = "weight="
TRAINERS = "the trainer's count"
Weights = Mapping[str, Callable[[Any], Any]]  # the functions behind those two, which ranks cannot exchange
_IGNORED = (-100, 0, -1, 255)  # the usual marks of a label that does not count, and of padding
_SHIFTS = {0: "", 1: ", but for each row's first", -1: ", but for each row's last"}
_FIELDS = 32


class Count(NamedTuple):
    field: str  # its path in the batch
    ignored: int | None  # None counts the values themselves, as of a float mask or of lengths
    shift: int = 0

    def __str__(self) -> str:
        entries = f"the sum of {self.field}" if self.ignored is None else f"{self.field} != {self.ignored}"
        return entries + _SHIFTS[self.shift]

    def by_row(self, values: Tensor) -> Tensor:
        values = values.detach()
        values = values[..., 1:] if self.shift > 0 else values[..., :-1] if self.shift else values
        counted = values if self.ignored is None else values != self.ignored
        total = torch.float32 if counted.is_floating_point() else torch.int64
        return counted.unsqueeze(-1).flatten(1).sum(1, dtype=total)


def _fields(batch: Any) -> dict[str, Tensor]:
    found = tensors(batch)
    return {
        path: t for path, t in found if t.ndim and t.numel() and is_plain(t.detach()) and not t.is_complex()
    }


def rule_of(weight: Any) -> Rule:
    """For "samples", "sum", or a function of keepstep's own."""
    if weight == "sum":
        return Rule("sum")
    return Rule("mean", weight)


def possible_counts(batch: Any, weights: Weights) -> list[Hashable]:
    """The likeliest first."""
    found: list[Count] = []
    for path, values in islice(_fields(batch).items(), _FIELDS):
        ignored: list[int | None] = [None]
        if values.dtype is torch.bool:
            ignored = [0, 1]
        elif not values.is_floating_point():
            limits = torch.iinfo(values.dtype)
            padding = int(values[..., -1].flatten().cpu().mode().values)
            ignored = [n for n in dict.fromkeys([*_IGNORED, padding]) if limits.min <= n <= limits.max]
            ignored += [None] * (values.ndim == 1)
        found += [
            Count(path, each, shift) for each in ignored for shift in (_SHIFTS if values.ndim > 1 else [0])
        ]
    found.sort(
        key=lambda count: _IGNORED.index(count.ignored) if count.ignored in _IGNORED else len(_IGNORED)
    )
    return [*weights, SAMPLES, *found]


def tallies(pieces: Sequence[Piece], counts: Collection[Hashable], weights: Weights) -> list[Tally]:
    """NaN for what a piece has no field for. Syncs the device once for each count but that of the samples."""
    columns: dict[Hashable, list[float]] = {SAMPLES: [piece.samples for piece in pieces]}
    wanted = [count for count in counts if isinstance(count, Count)]
    fields = [_fields(piece.batch) for piece in pieces] if wanted else []
    for count in wanted:
        sums = _numbers(
            [count.by_row(own[count.field]).sum() if count.field in own else math.nan for own in fields]
        )
        columns[count] = [total if total >= 0 else math.nan for total in sums]
    for other in counts:
        function = weights.get(other) if isinstance(other, str) else other
        if callable(function):
            found = columns[other] = _numbers([function(piece.batch) for piece in pieces])
            if not all(0 <= each < math.inf for each in found):
                raise BatchError(f"weight(batch) must return a finite number that is not negative: {found}.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _numbers(values: list[Any]) -> list[float]:
    if all(isinstance(value, Tensor) for value in values):
        values = torch.stack([value.reshape(()) for value in values]).tolist()
    return [float(value) for value in values]
