"""A small part of a batch, by which it can be told from others after its step has changed it."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from keepstep._containers.arrays import is_numpy
from keepstep._containers.batches import fields
from keepstep._distributed import LateValues, unless_out_of_memory
from keepstep._report import fingerprint
from keepstep._tensors import as_integers, is_plain

_Scalar = int | float | str | bytes | None


class Excerpt:
    """Of so many fields, so many rows and so many of a row's values. Taking it does not sync the device."""

    def __init__(self, batch: Any, rows: int, values: int) -> None:
        self.is_whole = True  # False if the batch holds objects that cannot be read
        self._rows, self._values = rows, values
        self._fields: list[tuple[int, LateValues] | list[Any]] | None = None
        with unless_out_of_memory():
            self._fields = list(itertools.islice(self._take(batch), rows))
        self.is_whole &= self._fields is not None

    def _take(self, value: Any) -> Iterator[tuple[int, LateValues] | list[Any]]:
        if isinstance(value, Tensor) and is_plain(value := value.detach()):
            if value.numel():
                rows = self._thinned(value)
                yield len(rows), LateValues(as_integers(rows))
        elif is_numpy(value) and hasattr(value, "shape") and not value.dtype.hasobject and value.size:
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
        rows = array[: self._rows] if array.ndim else array.reshape(1)
        rows = rows.reshape(len(rows), -1)
        return rows[:, :: 1 + (rows.shape[1] - 1) // self._values]

    def _read(self) -> list[list[Any]]:
        return [
            each if isinstance(each, list) else _in_rows(each[0], each[1].read())
            for each in self._fields or ()
        ]

    def digest(self) -> int:
        return fingerprint(self._read())

    def row_digests(self) -> list[int]:
        """Empty unless every field has as many rows."""
        found = self._read()
        return list(map(fingerprint, zip(*found, strict=True))) if len(set(map(len, found))) == 1 else []


def _in_rows(count: int, values: list[int]) -> list[list[int]]:
    width = len(values) // count
    return [values[start : start + width] for start in range(0, len(values), width)]
