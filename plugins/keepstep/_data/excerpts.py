"""A small part of a batch, by which it can be told from others after its step has changed it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from keepstep._containers.arrays import is_numpy
from keepstep._containers.batches import fields
from keepstep._distributed import LateValues, unless_out_of_memory
from keepstep._report import fingerprint
from keepstep._tensors import as_integers, is_plain

_Scalar = int | float | str | bytes | None


class _TensorRows(NamedTuple):
    """Rows of a tensor whose values may still be on their way from the device."""

    rows: int
    values: LateValues

    def read(self) -> Sequence[object]:
        values = self.values.read()
        width = len(values) // self.rows
        return [values[start : start + width] for start in range(0, len(values), width)]


# What is kept of one field of a batch has an item for each row.
_Field = _TensorRows | list[object]


class Excerpt:
    """It has so many fields, so many rows and so many of a row's values. Taking it syncs no device."""

    def __init__(self, batch: object, rows: int, values: int) -> None:
        self.is_whole = True  # It is False if the batch holds objects that cannot be read.
        self._rows = rows
        self._values = values
        self._fields: list[_Field] = []
        with unless_out_of_memory():
            self._fields = list(itertools.islice(self._take(batch), rows))
            return
        self.is_whole = False

    def _take(self, value: object) -> Iterator[_Field]:
        if isinstance(value, Tensor):
            value = value.detach()
        if isinstance(value, Tensor) and is_plain(value):
            if value.numel() > 0:
                rows = self._thinned(value)
                yield _TensorRows(len(rows), LateValues(as_integers(rows)))
        elif _is_array_of_numbers(value):
            yield [row.tobytes() for row in self._thinned(value)]
        elif isinstance(value, _Scalar):
            yield [value]
        elif isinstance(value, list | tuple) and all(isinstance(each, _Scalar) for each in value):
            yield list(value[: self._rows])
        elif (contents := fields(value)) is not None:
            for each in contents.values():
                yield from self._take(each)
        else:
            self.is_whole = False

    def _thinned(self, array: Any) -> Any:
        """The first rows of a tensor or a NumPy array, flattened, with evenly spaced values of each."""
        if array.ndim == 0:
            array = array.reshape(1)
        rows = array[: self._rows]
        rows = rows.reshape(len(rows), -1)
        stride = 1 + (rows.shape[1] - 1) // self._values
        return rows[:, ::stride]

    def _read(self) -> list[Sequence[object]]:
        found: list[Sequence[object]] = []
        for field in self._fields:
            if isinstance(field, _TensorRows):
                found.append(field.read())
            else:
                found.append(field)
        return found

    def digest(self) -> int:
        return fingerprint(self._read())

    def row_digests(self) -> list[int]:
        """A digest of each row. The list is empty unless every field has equally many rows."""
        found = self._read()
        if len({len(field) for field in found}) != 1:
            return []
        return [fingerprint(row) for row in zip(*found, strict=True)]


def _is_array_of_numbers(value: Any) -> bool:
    """Whether it is NumPy's, is not empty, and holds no objects, whose bytes would be addresses."""
    return is_numpy(value) and hasattr(value, "shape") and not value.dtype.hasobject and value.size > 0
