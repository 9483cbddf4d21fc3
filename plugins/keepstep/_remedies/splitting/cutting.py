"""Cuts a batch into pieces: along its rows, or with a function of the user's or the trainer's."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keepstep._errors import BatchError
from keepstep._remedies.splitting.rows import Rows

Split = Callable[[Any, int], Sequence[Any]]


class Piece(NamedTuple):
    batch: Any
    samples: int
    rows: Sequence[int] = ()  # of the whole batch, if it was cut by rows


class Cutter:
    """With a `split(batch, size)`, which can only give runs of neighbouring samples."""

    def __init__(self, batch: Any, split: Split, count: Callable[[Any], int] | None, smallest: int) -> None:
        self._split = split
        self._count = count
        self.smallest = smallest  # samples in a piece
        self.whole = self._piece(batch)

    def _piece(self, batch: Any) -> Piece:
        return Piece(batch, int(self._count(batch)) if self._count else len(self._cut(batch, 1)))

    def _cut(self, batch: Any, size: int) -> Sequence[Any]:
        if not isinstance(pieces := self._split(batch, size), Sequence) or not pieces:
            raise BatchError(f"split(batch, size) must return a list of batches, not {pieces!r:.60}.")
        return pieces

    def pieces(self, size: int, of: Piece | None = None) -> list[Piece]:
        return [self._piece(each) for each in self._cut((of or self.whole).batch, size)]

    def ends(self, size: int) -> tuple[Piece, Piece]:
        """The first piece and the last."""
        pieces = self._cut(self.whole.batch, size)
        return self._piece(pieces[0]), self._piece(pieces[-1])

    def other_pieces(self, size: int, turn: int) -> list[Piece]:
        """No larger than those of `pieces`, and with other samples together in each `turn`."""
        return self.pieces(max(1, size - (turn + 1) * self.smallest))


class RowCutter:
    smallest = 1

    def __init__(self, batch: Any, rows: Rows) -> None:
        self._rows = rows
        self.whole = Piece(batch, rows.count, range(rows.count))

    def _take(self, rows: Sequence[int]) -> Piece:
        return Piece(self._rows.take(rows), len(rows), rows)

    def pieces(self, size: int, of: Piece | None = None) -> list[Piece]:
        """Of near equal length, the longer ones first."""
        whole = of or self.whole
        parts = -(-whole.samples // size)
        if parts < 2:
            return [whole]
        length, longer = divmod(whole.samples, parts)
        bounds = [index * length + min(index, longer) for index in range(parts + 1)]
        return [self._take(whole.rows[start:stop]) for start, stop in itertools.pairwise(bounds)]

    def ends(self, size: int) -> tuple[Piece, Piece]:
        return self._take(self.whole.rows[:size]), self._take(self.whole.rows[-size:])

    def other_pieces(self, size: int, turn: int) -> list[Piece]:
        """The rows are dealt out one by one. From the second turn on they are shuffled first."""
        rows = list(self.whole.rows)
        if turn:
            random.Random(turn).shuffle(rows)
        parts = -(-self.whole.samples // size)
        return [self._take(rows[first::parts]) for first in range(parts)]
