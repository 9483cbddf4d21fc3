"""A few numbers for each parameter, from which two ranks can tell how far apart their values are."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

_BUCKETS = 16
# Values are widened to float64 so many at a time, which bounds the memory that this takes.
_CHUNK = 2**18
# The sums of two kinds of GPU may differ by this many units of float32's last place.
_LAST_PLACES = 8


class Sketch(NamedTuple):
    """A count sketch: the distance between two sketches' `sums` estimates that between their values."""

    sums: list[float]
    norm: float
    largest: float
    epsilon: float  # This is the machine epsilon of the values' dtype.

    @classmethod
    def of(cls, values: Tensor) -> "Sketch":
        """Sketches a tensor, which syncs the device."""
        if values.is_complex():
            values = torch.view_as_real(values)
        signs = _signs().to(values.device)
        sums = signs.new_zeros(_BUCKETS, dtype=torch.float64)
        squares = sums.new_zeros(())
        largest = sums.new_zeros(())
        for chunk in values.detach().reshape(-1).split(_CHUNK):
            wide = chunk.double().nan_to_num(0, 0, 0)
            wide = torch.cat([wide, wide.new_zeros(_BUCKETS - len(wide) % _BUCKETS)])
            sums += (wide * signs[: len(wide)]).view(-1, _BUCKETS).sum(0)
            squares += wide.square().sum()
            largest = largest.maximum(wide.abs().max())
        return cls(sums.tolist(), math.sqrt(squares), float(largest), torch.finfo(values.dtype).eps)

    def is_within_rounding_of(self, other: "Sketch", steps: int) -> bool:
        """Whether kernels that add up in other orders can have led so far apart in so many steps.

        Their errors add up like a random walk. They are made in float32, so they seldom change a narrower
        type, but then by a whole unit in its last place.
        """
        per_step = _LAST_PLACES * math.sqrt(self.epsilon * torch.finfo(torch.float32).eps)
        allowed = per_step * math.sqrt(steps) * self.norm + 2 * self.epsilon * self.largest
        return math.dist(self.sums, other.sums) <= allowed


@functools.cache
def _signs() -> Tensor:
    """Random signs, the same on all ranks. They keep differences from cancelling or piling up in a sum."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (_CHUNK + _BUCKETS,), generator=generator, dtype=torch.int8, device="cpu")
    return 2 * bits - 1
