"""Cuts a batch into pieces: along its rows, or with a function of the user's or the trainer's."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keepstep._errors import BatchError
from keepstep._remedies.splitting.rows import Rows

Split = Callable[[Any, int], Sequence[object]]


class Piece(NamedTuple):
    """Some samples of a batch, as a batch of their own. With a weight, it becomes a microbatch."""

    batch: object
    samples: int
    # Their indices in the whole batch, if it was cut by rows.
    rows: Sequence[int] = ()


class Cutter:
    """Cuts with a `split(batch, size)`, which can only give runs of neighbouring samples."""

    def __init__(
        self, batch: object, split: Split, count: Callable[[Any], int] | None, smallest: int
    ) -> None:
        self._split = split
        self._count = count
        # No piece has fewer samples than this.
        self.smallest = smallest
        self.whole = self._piece(batch)

    def _piece(self, batch: object) -> Piece:
        if self._count:
            return Piece(batch, int(self._count(batch)))
        return Piece(batch, len(self._cut(batch, 1)))

    def _cut(self, batch: object, size: int) -> Sequence[object]:
        pieces = self._split(batch, size)
        if not isinstance(pieces, Sequence) or not pieces:
            raise BatchError(f"split(batch, size) must return a list of batches, not {pieces!r:.60}.")
        return pieces

    def pieces(self, size: int, of: Piece | None = None) -> list[Piece]:
        if of is None:
            of = self.whole
        return [self._piece(each) for each in self._cut(of.batch, size)]

    def ends(self, size: int) -> tuple[Piece, Piece]:
        """Returns the first piece and the last."""
        pieces = self._cut(self.whole.batch, size)
        return self._piece(pieces[0]), self._piece(pieces[-1])

    def other_pieces(self, size: int, turn: int) -> list[Piece]:
        """Returns pieces no larger than those of `pieces`, and with other samples together in each `turn`."""
        return self.pieces(max(1, size - (turn + 1) * self.smallest))


class RowCutter:
    """Cuts along the first dimension. It has the methods of `Cutter`, and can put any rows together."""

    smallest = 1

    def __init__(self, batch: object, rows: Rows) -> None:
        self._rows = rows
        self.whole = Piece(batch, rows.count, range(rows.count))

    def _take(self, rows: Sequence[int]) -> Piece:
        return Piece(self._rows.take(rows), len(rows), rows)

    def pieces(self, size: int, of: Piece | None = None) -> list[Piece]:
        """Returns pieces of near equal length, with the longer ones first."""
        if of is None:
            of = self.whole
        count = math.ceil(of.samples / size)
        if count < 2:
            return [of]
        length, longer = divmod(of.samples, count)
        bounds = [index * length + min(index, longer) for index in range(count + 1)]
        return [self._take(of.rows[start:stop]) for start, stop in itertools.pairwise(bounds)]

    def ends(self, size: int) -> tuple[Piece, Piece]:
        return self._take(self.whole.rows[:size]), self._take(self.whole.rows[-size:])

    def other_pieces(self, size: int, turn: int) -> list[Piece]:
        """The rows are dealt out one by one. From the second turn on they are shuffled first."""
        rows = list(self.whole.rows)
        if turn:
            random.Random(turn).shuffle(rows)
        count = math.ceil(self.whole.samples / size)
        return [self._take(rows[first::count]) for first in range(count)]
