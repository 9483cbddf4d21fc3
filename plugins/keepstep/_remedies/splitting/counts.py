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

# These name the counts that come from the user's function and from the trainer's. A rule holds only the
# name, since ranks exchange rules, and a function may not be picklable.
WEIGHT = "weight="
TRAINERS = "the trainer's count"
Weights = Mapping[str, Callable[[Any], float | Tensor]]

# These are the usual marks of a label that does not count, and of padding, with the likeliest first.
_IGNORED = (-100, 0, -1, 255)
_SHIFTS = {0: "", 1: ", but for each row's first", -1: ", but for each row's last"}
_MOST_FIELDS = 32


class Count(NamedTuple):
    """The number of entries in one field of a batch that are not ignored."""

    # The field's path in the batch.
    field: str
    # With None, the values themselves are added up, as those of a float mask or of lengths.
    ignored: int | None
    # With 1 each row's first entry is left out, and with -1 its last.
    shift: int = 0

    def __str__(self) -> str:
        if self.ignored is None:
            return f"the sum of {self.field}{_SHIFTS[self.shift]}"
        return f"{self.field} != {self.ignored}{_SHIFTS[self.shift]}"

    def total(self, fields: Mapping[str, Tensor]) -> float | Tensor:
        if self.field not in fields:
            return math.nan
        values = fields[self.field].detach()
        if self.shift > 0:
            values = values[..., 1:]
        elif self.shift < 0:
            values = values[..., :-1]
        if self.ignored is not None:
            values = values != self.ignored
        dtype = torch.int64
        if values.is_floating_point():
            dtype = torch.float32
        return values.unsqueeze(-1).flatten(1).sum(1, dtype=dtype).sum()


def _countable_fields(batch: object) -> dict[str, Tensor]:
    return {
        path: each
        for path, each in tensors(batch)
        if each.ndim and each.numel() and is_plain(each.detach()) and not each.is_complex()
    }


def rule_of(weight: Hashable) -> Rule:
    """The weight is "samples", "sum", or a function of keepstep's own."""
    if weight == "sum":
        return Rule("sum")
    return Rule("mean", weight)


def possible_counts(batch: object, weights: Weights) -> list[Hashable]:
    """Returns all that a mean over this batch may divide by, with the likeliest first."""
    found: list[Count] = []
    for path, values in islice(_countable_fields(batch).items(), _MOST_FIELDS):
        shifts = [0]
        if values.ndim > 1:
            shifts = list(_SHIFTS)
        for ignored in _possibly_ignored(values):
            found += [Count(path, ignored, shift) for shift in shifts]
    return [*weights, SAMPLES, *sorted(found, key=_unlikelihood)]


def _possibly_ignored(values: Tensor) -> Sequence[int | None]:
    if values.dtype is torch.bool:
        return [0, 1]
    if values.is_floating_point():
        return [None]
    limits = torch.iinfo(values.dtype)
    padding = int(values[..., -1].flatten().cpu().mode().values)
    marks = [each for each in dict.fromkeys([*_IGNORED, padding]) if limits.min <= each <= limits.max]
    # One integer for each sample may be its length.
    if values.ndim == 1:
        return [*marks, None]
    return marks


def _unlikelihood(count: Count) -> int:
    if count.ignored in _IGNORED:
        return _IGNORED.index(count.ignored)
    return len(_IGNORED)


def tallies(pieces: Sequence[Piece], counts: Collection[Hashable], weights: Weights) -> list[Tally]:
    """Counts each piece, with NaN for a field that it lacks. It syncs the device once for each count."""
    columns: dict[Hashable, list[float]] = {SAMPLES: [piece.samples for piece in pieces]}
    wanted = [count for count in counts if isinstance(count, Count)]
    if wanted:
        fields = [_countable_fields(piece.batch) for piece in pieces]
        for count in wanted:
            totals = _numbers([count.total(own) for own in fields])
            columns[count] = [_unless_negative(total) for total in totals]
    for other in counts:
        function: object = other
        if isinstance(other, str):
            function = weights.get(other)
        if callable(function):
            found = _numbers([function(piece.batch) for piece in pieces])
            if not all(0 <= each < math.inf for each in found):
                raise BatchError(f"weight(batch) must return a finite number that is not negative: {found}.")
            columns[other] = found
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _unless_negative(total: float) -> float:
    if total >= 0:
        return total
    return math.nan


def _numbers(values: list[float | Tensor]) -> list[float]:
    """Tensors are read together, so that the device is synced once."""
    scalars = [value.reshape(()) for value in values if isinstance(value, Tensor)]
    if len(scalars) == len(values):
        values = torch.stack(scalars).tolist()
    return [float(value) for value in values]
