"""The user's settings for the remedies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class RemedyOptions(NamedTuple):
    """These are AutoMicrobatch's arguments of the same names."""

    weight: str | Callable[[Any], float | Tensor] | None
    split: Callable[[Any, int], Sequence[object]] | None
    allow_inexact_split: bool
    grow_after: int | None
