"""Takes apart and rebuilds batches and outputs."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from keepstep._errors import BatchError
from keepstep._report import with_argument

OWN_SPLIT = f"For your own split(batch, size), use {with_argument('auto_microbatch', 'split', 'split')}."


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
            twin = kind(contents)
            if hasattr(kind, "auto_batch_size_"):  # a TensorDict has a shape of its own
                twin.auto_batch_size_(getattr(like, "batch_dims", None))
            return twin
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


def with_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """New containers around `change` of all that is no container."""
    if type(value) in (list, tuple) and value and isinstance(value[0], str) and isinstance(value[-1], str):
        return value[:]
    contents = fields(value)
    if contents is None:
        return change(value)
    contents = {key: with_leaves(item, change) for key, item in contents.items()}
    try:
        return rebuilt(value, contents)
    except BatchError:  # which matters only if the batch has to be split
        return value


def mapped(value: Any, change: Any, change_array: Any = None) -> Any:
    """New containers around `change(tensor)` for each tensor, and `change_array` of each NumPy array."""

    def change_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if change_array and is_numpy(leaf):
            return change_array(leaf)
        return leaf

    return with_leaves(value, change_leaf)
