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

# The sample counts that a value is compatible with, each with the field that suggests it. None fits all.
_Counts = dict[int, str] | None


class Rows:
    """`lists` tells by its path whether a list held samples in earlier batches, and is added to.

    That settles a short last batch, such as three RGB images, which could be read in two ways.
    """

    def __init__(self, batch: Any, lists: dict[str, bool], loader_size: int | None = None) -> None:
        self._batch = batch
        self._lists = lists
        # These are the paths of the lists with an item for each sample.
        self._of_samples: set[str] = set()
        if _is_list_of_samples(batch, loader_size, lists.get("batch")):
            self.count = len(batch)
            self._of_samples.add("batch")
        else:
            self.count = _count_samples(batch)
            self._find_lists(batch, "batch", is_top=True)
        if type(batch) is list:
            lists["batch"] = "batch" in self._of_samples

    def _find_lists(self, value: Any, path: str, is_top: bool = False) -> None:
        """Notes each list that has an item for each sample, and raises if one could be read both ways."""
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
        for child_path, child in _children(value, path):
            self._find_lists(child, child_path)

    def take(self, rows: Sequence[int]) -> object:
        """A range gives views, and anything else copies."""
        return self._take(self._batch, "batch", rows)

    def _take(self, value: Any, path: str, rows: Sequence[int]) -> object:
        if path in self._of_samples:
            return type(value)(value[row] for row in rows)
        if _is_array(value) and value.ndim:
            if isinstance(rows, range):
                return value[rows.start : rows.stop]
            return value[list(rows)]
        contents = fields(value)
        if contents is None:
            return value
        taken = rebuilt(
            value, {k: self._take(item, path_to(path, value, k), rows) for k, item in contents.items()}
        )
        # A BatchEncoding keeps each sample's offsets and words there.
        if getattr(taken, "__dict__", {}).get("_encodings"):
            taken._encodings = [taken._encodings[row] for row in rows]
        return taken


def _children(value: object, path: str) -> list[tuple[str, object]]:
    """Returns each child with its path, and none for a leaf."""
    children = fields(value)
    if children is None:
        return []
    return [(path_to(path, value, key), child) for key, child in children.items()]


def _count_samples(batch: object) -> int:
    """Raises BatchError unless exactly one number of samples fits all fields."""
    counts = _counts(batch, "batch", is_top=True)
    if counts is None:
        raise BatchError(f"Cannot split the batch: no field has a batch dimension. {_FIX}")
    if len(counts) > 1:
        (a, first), (b, second) = list(counts.items())[:2]
        raise BatchError(f"Cannot split the batch: {first} may mean {a} samples, and {second} {b}. {_FIX}")
    return next(iter(counts))


def _is_list_of_samples(batch: object, loader_size: int | None, last_answer: bool | None) -> bool:
    """Tells whether a list of like items is samples, as from `collate_fn=list`, or fields."""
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


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or is_numpy(value)


def _may_be_samples(value: Any, is_top: bool) -> bool:
    """Tells whether a sequence could hold one item for each sample, rather than one for each field."""
    if type(value) not in (list, tuple) or not value:
        return False
    present = [item for item in value if item is not None]
    if all(isinstance(item, _SCALARS) or (_is_array(item) and not item.ndim) for item in present):
        return True
    return not is_top and len({_kind_of_item(item) for item in present}) == 1


def _kind_of_item(item: Any) -> object:
    if _is_array(item):
        return item.dtype, item.ndim
    return type(item)


def _counts(value: Any, path: str, is_top: bool = False) -> _Counts:
    """Returns the numbers of samples that a value may hold. It raises for one that cannot be cut."""
    if isinstance(value, _SCALARS):
        return None
    if _is_array(value):
        if getattr(value, "is_sparse", False) or getattr(value, "is_nested", False):
            raise BatchError(f"Cannot split {path}: it is a sparse or nested tensor. {_FIX}")
        if not value.ndim:
            return None
        return {len(value): path}
    if fields(value) is None or isinstance(value, PackedSequence):
        raise BatchError(f"Cannot split {path}: it is a {type(value).__name__}. {_FIX}")
    if not _may_be_samples(value, is_top):
        return _counts_of_fields(value, path)
    return {len(value): path} | _counts_if_fields(value, path)


def _counts_if_fields(value: object, path: str) -> dict[int, str]:
    try:
        return _counts_of_fields(value, path) or {}
    except BatchError:
        return {}


def _counts_of_fields(value: object, path: str) -> _Counts:
    """Returns the numbers of samples that fit all children of a container."""
    common: _Counts = None
    for child_path, child in _children(value, path):
        counts = _counts(child, child_path)
        if counts is None:
            continue
        if common is None:
            common = counts
            continue
        if not common.keys() & counts.keys():
            a, first = next(iter(common.items()))
            b, second = next(iter(counts.items()))
            raise BatchError(f"Cannot split the batch: {first} has length {a}, but {second} has {b}. {_FIX}")
        common = {count: field for count, field in common.items() if count in counts}
    return common
