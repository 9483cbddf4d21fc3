"""Finds the samples in a batch, and takes any of them out as a batch of their own, if that is safe."""

import enum
import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from keepstep._containers.arrays import is_numpy
from keepstep._containers.batches import OWN_SPLIT, fields, path_to, rebuilt
from keepstep._errors import BatchError

_SCALARS = (type(None), str, bytes, numbers.Number, enum.Enum, os.PathLike, torch.dtype, torch.device)
_FIX = f"Leave the field out of the batch if you can. {OWN_SPLIT}"

# The sample counts that a value is compatible with, each with the field that suggests it. None: any count.
_Counts = dict[int, str] | None


class Rows:
    """`lists` tells by its path whether a list held samples in earlier batches, and is added to.

    That settles a short last batch, such as three RGB images, which could be read in two ways.
    """

    def __init__(self, batch: Any, lists: dict[str, bool], loader_size: int | None = None) -> None:
        self._batch, self._lists = batch, lists
        self._of_samples: set[str] = set()  # the paths of the lists with an item for each sample
        if _is_list_of_samples(batch, loader_size, lists.get("batch")):
            self.count, self._of_samples = len(batch), {"batch"}
        else:
            self.count = _count_samples(batch)
            self._find_lists(batch, "batch", is_top=True)
        if type(batch) is list:
            lists["batch"] = "batch" in self._of_samples

    def _find_lists(self, value: Any, path: str, is_top: bool = False) -> None:
        if _may_be_samples(value, is_top):
            if len(value) != self.count or self.count not in _counts_if_fields(value, path):
                self._lists[path] = len(value) == self.count
            elif path not in self._lists:
                raise BatchError(
                    f"Cannot split {path}: it may be {self.count} samples or {self.count} fields. {_FIX}"
                )
            if self._lists[path]:
                self._of_samples.add(path)
                return
        for key, item in (fields(value) or {}).items():
            self._find_lists(item, path_to(path, value, key))

    def take(self, rows: Sequence[int]) -> Any:
        """A range gives views, and anything else copies."""
        return self._take(self._batch, "batch", rows)

    def _take(self, value: Any, path: str, rows: Sequence[int]) -> Any:
        if path in self._of_samples:
            return type(value)(value[row] for row in rows)
        if _is_array(value) and value.ndim:
            return value[rows.start : rows.stop] if isinstance(rows, range) else value[list(rows)]
        if (contents := fields(value)) is None:
            return value
        part = rebuilt(
            value, {k: self._take(item, path_to(path, value, k), rows) for k, item in contents.items()}
        )
        if getattr(part, "__dict__", {}).get("_encodings"):  # BatchEncoding's offsets and words, per sample
            part._encodings = [part._encodings[row] for row in rows]
        return part


def _count_samples(batch: Any) -> int:
    counts = _counts(batch, "batch", is_top=True)
    if counts is None:
        raise BatchError(f"Cannot split the batch: no field has a batch dimension. {_FIX}")
    if len(counts) > 1:
        (a, first), (b, second) = list(counts.items())[:2]
        raise BatchError(f"Cannot split the batch: {first} may mean {a} samples, and {second} {b}. {_FIX}")
    return next(iter(counts))


def _is_list_of_samples(batch: Any, loader_size: int | None, last_answer: bool | None) -> bool:
    """Whether a list of like items is samples, as from `collate_fn=list`, or fields."""
    if type(batch) is not list or not _may_be_samples(batch, False) or _may_be_samples(batch, True):
        return False
    as_fields = _counts_if_fields(batch, "batch")
    if (len(batch) == loader_size) != (loader_size in as_fields):
        return len(batch) == loader_size
    if last_answer is not None:
        return last_answer
    if len(batch) <= 3 or (loader_size and len(batch) > loader_size):
        return False
    doubt = f"it may be {len(batch)} samples or {len(batch)} fields"
    raise BatchError(f"Cannot split batch: {doubt}. Make it a tuple if it holds fields. {OWN_SPLIT}")


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_numpy(value)


def _may_be_samples(value: Any, is_top: bool) -> bool:
    """Whether a sequence could hold one item for each sample, rather than one for each field."""
    if type(value) not in (list, tuple) or not value:
        return False
    present = [item for item in value if item is not None]
    if all(isinstance(item, _SCALARS) or (_is_array(item) and not item.ndim) for item in present):
        return True
    kinds = {(item.dtype, item.ndim) if _is_array(item) else type(item) for item in present}
    return len(kinds) == 1 and not is_top


def _counts(value: Any, path: str, is_top: bool = False) -> _Counts:
    if isinstance(value, _SCALARS):
        return None
    if _is_array(value):
        if getattr(value, "is_sparse", False) or getattr(value, "is_nested", False):
            raise BatchError(f"Cannot split {path}: it is a sparse or nested tensor. {_FIX}")
        return {len(value): path} if value.ndim else None
    if fields(value) is None or isinstance(value, PackedSequence):
        raise BatchError(f"Cannot split {path}: it is a {type(value).__name__}. {_FIX}")
    if not _may_be_samples(value, is_top):
        return _counts_of_fields(value, path)
    return {len(value): path} | _counts_if_fields(value, path)


def _counts_if_fields(value: Any, path: str) -> dict[int, str]:
    try:
        return _counts_of_fields(value, path) or {}
    except BatchError:
        return {}


def _counts_of_fields(value: Any, path: str) -> _Counts:
    common: _Counts = None
    for key, item in (fields(value) or {}).items():
        counts = _counts(item, path_to(path, value, key))
        if common is not None and counts is not None:
            if not common.keys() & counts.keys():
                (a, first), (b, second) = next(iter(common.items())), next(iter(counts.items()))
                lengths = f"{first} has length {a}, but {second} has {b}"
                raise BatchError(f"Cannot split the batch: {lengths}. {_FIX}")
            counts = {count: field for count, field in common.items() if count in counts}
        common = common if counts is None else counts
    return common
