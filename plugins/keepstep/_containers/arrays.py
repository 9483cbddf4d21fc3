"""Treats tensors and NumPy arrays alike. It does not import NumPy, which need not be installed."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from torch import Tensor, nn

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

NumpyArray: TypeAlias = "NDArray[np.generic]"
Array: TypeAlias = "Tensor | NumpyArray"

_HUGE_BYTES = 2**28


def is_numpy(value: object) -> bool:
    """Returns whether the value is one of NumPy's, which may be an array, a scalar or something else."""
    return type(value).__module__ == "numpy"


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Unlike `isinstance`, this runs none of the value's own code, which a proxy would."""
    return issubclass(type(value), Tensor)


def is_array(value: object) -> TypeGuard[Array]:
    """Returns whether the value is a NumPy array, or a tensor that is no parameter."""
    cls = type(value)
    if issubclass(cls, Tensor):
        return not issubclass(cls, nn.Parameter)
    return cls.__name__ == "ndarray" and cls.__module__ == "numpy"


def size_in_bytes(array: Array) -> int:
    if isinstance(array, Tensor):
        return array.numel() * array.element_size()
    return int(array.nbytes)


def is_huge(array: Array) -> bool:
    """Returns whether the array is too large to be one batch's own, as the features of a whole graph are."""
    return size_in_bytes(array) > _HUGE_BYTES
