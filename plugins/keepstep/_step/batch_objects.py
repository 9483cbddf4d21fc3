"""Reaches the tensors in a batch of a class that keepstep does not know, such as a graph.

Pickle is how a class says what it consists of, and how a loader's workers hand its objects over. The bytes
are made and read in one call.
"""

import gc
import io
import pickle
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

# A batch may refer to these, but they are no part of it.
_SHARED = (type, FunctionType, ModuleType, nn.Module, nn.Parameter, Dataset)
_DEPTH = 8


def _is_shared(value: object) -> bool:
    return isinstance(value, _SHARED)


def _is_array(value: object) -> bool:
    kind = type(value)
    return isinstance(value, Tensor) or (kind.__module__, kind.__name__) == ("numpy", "ndarray")


def _holds_arrays(value: object) -> bool:
    """It runs none of the object's code, so an image or a file in a batch is never read."""
    level = [value]
    seen: set[int] = set()
    for _ in range(_DEPTH):
        new = {id(each): each for each in level if not isinstance(each, str | int | float | None)}
        own = [each for key, each in new.items() if key not in seen and not _is_shared(each)]
        if any(map(_is_array, own)):
            return True
        seen.update(new)
        level = gc.get_referents(*own)
    return False


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.left_out: dict[int, object] = {}

    def persistent_id(self, value: object) -> int | None:
        if not (_is_shared(value) or _is_array(value)):
            return None
        self.left_out[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, left_out: dict[int, object]) -> None:
        super().__init__(file)
        self._left_out = left_out

    def persistent_load(self, key: int) -> object:
        return self._left_out[key]


def around_changed(value: object, change: Callable[[Any], object]) -> object:
    """A copy around `change` of each tensor and array.

    It is the object itself if that has none, or cannot be pickled.
    """
    if not _holds_arrays(value):
        return value
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception:
        return value
    parts = {key: each if _is_shared(each) else change(each) for key, each in pickler.left_out.items()}
    file.seek(0)
    try:
        return _Unpickler(file, parts).load()
    except Exception:
        return value
