"""Takes apart and rebuilds batches and outputs, and cuts a batch along its samples if that is safe."""

import copy
import dataclasses
import enum
import itertools
import numbers
import os
from collections import UserDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from keepstep._errors import BatchError
from keepstep._report import with_argument

OWN_SPLIT = f"For your own split(batch, size), use {with_argument('auto_microbatch', 'split', 'split')}."
_SCALARS = (type(None), str, bytes, numbers.Number, enum.Enum, os.PathLike, torch.dtype, torch.device)
_FIX = f"Leave the field out of the batch if you can. {OWN_SPLIT}"

# The sample counts that a value is compatible with, each with the field that suggests it. None: any count.
_Counts = dict[int, str] | None


def is_numpy(value: Any) -> bool:
    """Without importing NumPy."""
    return type(value).__module__ == "numpy"


def fields(value: Any) -> dict[Any, Any] | None:
    """The contents of a container. None for anything else."""
    if isinstance(value, Tensor):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def rebuilt(like: Any, contents: dict[Any, Any]) -> Any:
    """A container of the same type as `like`, which is left unchanged."""
    try:
        kind: Any = type(like)
        if kind is dict:
            return contents
        if isinstance(like, list | tuple):
            return like._make(contents.values()) if hasattr(like, "_make") else kind(contents.values())
        if isinstance(like, UserDict):  # BatchEncoding's attributes come along
            twin = kind.__new__(kind)
            vars(twin).update(vars(like), data=contents)
            return twin
        if isinstance(like, Mapping) and not isinstance(like, dict):
            return kind(contents)
        twin = copy.copy(like)
        for key, item in contents.items():
            if isinstance(twin, MutableMapping):
                twin[key] = item
            else:
                object.__setattr__(twin, key, item)  # a dataclass may be frozen
        return twin
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BatchError(f"Cannot build a {type(like).__name__} from its fields. {OWN_SPLIT}") from error


def path_to(path: str, holder: Any, key: Any) -> str:
    if hasattr(holder, "_fields"):
        return f"{path}.{holder._fields[key]}"
    return f"{path}[{key!r}]" if isinstance(holder, Mapping | list | tuple) else f"{path}.{key}"


def tensors(value: Any, path: str = "batch") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    for key, item in (fields(value) or {}).items():
        if not isinstance(item, str | int | float):
            yield from tensors(item, path_to(path, value, key))


def mapped(value: Any, change: Any, change_array: Any = None) -> Any:
    """New containers around `change(tensor)` for each tensor, and `change_array` of each NumPy array."""
    if isinstance(value, Tensor):
        return change(value)
    if change_array and is_numpy(value):
        return change_array(value)
    if type(value) in (list, tuple) and value and isinstance(value[0], str) and isinstance(value[-1], str):
        return value[:]
    contents = fields(value)
    if contents is None:
        return value
    contents = {key: mapped(item, change, change_array) for key, item in contents.items()}
    try:
        return rebuilt(value, contents)
    except BatchError:  # which matters only if the batch has to be split
        return value


def count_samples(batch: Any) -> int:
    counts = _counts(batch, "batch", is_top=True)
    if counts is None:
        raise BatchError(f"Cannot split the batch: no field has a batch dimension. {_FIX}")
    if len(counts) > 1:
        (a, first), (b, second) = list(counts.items())[:2]
        raise BatchError(f"Cannot split the batch: {first} may mean {a} samples, and {second} {b}. {_FIX}")
    return next(iter(counts))


def is_list_of_samples(batch: Any, loader_size: int | None, last_answer: bool | None) -> bool | None:
    """Whether a list of like items is samples, as from `collate_fn=list`, or fields. None if unclear."""
    if type(batch) is not list or not _may_be_samples(batch, False) or _may_be_samples(batch, True):
        return False
    as_fields = _counts_if_fields(batch, "batch")
    if (len(batch) == loader_size) != (loader_size in as_fields):
        return len(batch) == loader_size
    if last_answer is not None:
        return last_answer
    return False if len(batch) <= 3 or (loader_size and len(batch) > loader_size) else None


def split_evenly(batch: Any, count: int, parts: int) -> list[tuple[Any, int]]:
    """Cuts `count` samples into `parts` of near equal length. Returns each with its length."""
    bounds = [-(-count * index // parts) for index in range(parts + 1)]
    return [(_cut(batch, "batch", count, slice(a, b), True), b - a) for a, b in itertools.pairwise(bounds)]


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


def _cut(value: Any, path: str, count: int, rows: slice, is_top: bool = False) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if _is_array(value):
        return value[rows] if value.ndim else value
    if _may_be_samples(value, is_top) and len(value) == count:
        if count in _counts_if_fields(value, path):
            raise BatchError(f"Cannot split {path}: it may be {count} samples or {count} fields. {_FIX}")
        return value[rows]
    contents = (fields(value) or {}).items()
    part = rebuilt(value, {key: _cut(item, path_to(path, value, key), count, rows) for key, item in contents})
    if getattr(part, "__dict__", {}).get("_encodings"):  # BatchEncoding's offsets and words, per sample
        part._encodings = part._encodings[rows]
    return part
