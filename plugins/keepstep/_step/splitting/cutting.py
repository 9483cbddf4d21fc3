"""Cuts a batch into pieces: along its rows, or with a function of the user's or the trainer's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keepstep._errors import BatchError
from keepstep._step.splitting.rows import Rows

Split = Callable[[Any, int], Sequence[Any]]


class Piece(NamedTuple):
    batch: Any
    samples: int


class Cutter:
    """With a `split(batch, size)`, which can only give runs of neighbouring samples."""

    smallest = 1  # samples in a piece

    def __init__(self, batch: Any, split: Split, count: Callable[[Any], int] | None) -> None:
        self._split, self._count = split, count
        self.whole = self._piece(batch)

    def _piece(self, batch: Any) -> Piece:
        return Piece(batch, int(self._count(batch)) if self._count else len(self._cut(batch, 1)))

    def _cut(self, batch: Any, size: int) -> Sequence[Any]:
        if not isinstance(pieces := self._split(batch, size), Sequence) or not pieces:
            raise BatchError(f"split(batch, size) must return a list of batches, not {pieces!r:.60}.")
        return pieces

    def first(self, units: int) -> Piece:
        return self._piece(self._cut(self.whole.batch, units)[0])

    def pieces(self, size: int, of: Piece | None = None) -> list[Piece]:
        return [self._piece(each) for each in self._cut((of or self.whole).batch, size)]


class RowCutter:
    """If `is_stacked`, the first half of the rows is paired with the second, as chosen with rejected."""

    def __init__(self, batch: Any, rows: Rows, is_stacked: bool) -> None:
        self._rows, self.whole, self.smallest = rows, Piece(batch, rows.count), 1 + is_stacked
        self.units, is_odd = divmod(rows.count, self.smallest)  # rows, or pairs of rows
        if is_odd:
            raise BatchError(f"Cannot split the batch: its {rows.count} rows are not pairs.")

    def take(self, units: Sequence[int]) -> Piece:
        rows = units if self.smallest == 1 else [*units, *(unit + self.units for unit in units)]
        return Piece(self._rows.take(rows), len(rows))

    def first(self, units: int) -> Piece:
        return self.take(range(units))

    def ranges(self, size: int) -> list[range]:
        """Of near equal length, the longer ones first."""
        parts = max(1, -(-self.units // max(1, size // self.smallest)))
        length, longer = divmod(self.units, parts)
        bounds = [index * length + min(index, longer) for index in range(parts + 1)]
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def pieces(self, size: int) -> list[Piece]:
        ranges = self.ranges(size)
        return [self.take(each) for each in ranges] if len(ranges) > 1 else [self.whole]
