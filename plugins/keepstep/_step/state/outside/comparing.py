"""Compares what two cuts of a batch leave in the user's state outside the model."""

from collections import deque
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._containers.arrays import is_array
from keepstep._step.readings import FLIPS
from keepstep._step.state.values.places import Path
from keepstep._tensors import is_plain


class Numbers(NamedTuple):
    """All those in one place."""

    values: Tensor  # flat, on the host
    precision: float  # of their coarsest type
    is_note: bool


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | deque):
        return [leaf for each in value for leaf in _leaves(each)]
    if isinstance(value, Tensor):
        return [value.detach()] if is_plain(value.detach()) and not value.is_complex() else []
    if is_array(value) and not isinstance(value, Tensor):
        return [torch.from_numpy(value.copy())] if value.dtype.kind in "biuf" else []
    return [value] if isinstance(value, Real) else []


def is_note(value: object) -> bool:
    """Whether all its numbers are Python's integers, such as the sizes of the batches."""
    return all(isinstance(each, int) for each in _leaves(value))


def numbers_in(value: object) -> Numbers:
    leaves = _leaves(value)
    arrays = [each for each in leaves if isinstance(each, Tensor)]
    scalars = [float(each) for each in leaves if not isinstance(each, Tensor)]
    flat = [torch.tensor(scalars, dtype=torch.float64, device="cpu")]
    flat += [each.cpu().flatten().double() for each in arrays]
    types = [torch.float64, *(each.dtype for each in arrays if each.is_floating_point())]
    precision = max(torch.finfo(each).eps for each in types)
    return Numbers(torch.cat(flat).nan_to_num(0, 0, 0), precision, is_note(value))


class Cut(NamedTuple):
    """The places that its parts have changed."""

    before: Mapping[Path, Numbers]
    after: Mapping[Path, Numbers]

    @classmethod
    def of(cls, after: Mapping[Path, Numbers], put_back: Mapping[Path, object]) -> "Cut":
        return cls({path: numbers_in(put_back.get(path)) for path in after}, after)

    def unrepeatable(self, again: "Cut", device: torch.device) -> set[Path]:
        """The places that differ between two runs of one cut, as times do. They have no exact form.

        A GPU's kernels may add in any order, so there a small difference shows nothing.
        """
        rounding = 0.0 if device.type == "cpu" else torch.finfo(torch.bfloat16).eps
        return self.differences(again, rounding, may_flip=False) & self.after.keys() & again.after.keys()

    def differences(self, other: "Cut", rounding: float, may_flip: bool) -> set[Path]:
        """If it `may_flip`, rounding can change a prediction, and so move a count."""
        found = set()
        for path, before in {**self.before, **other.before}.items():
            a = self.after.get(path, before)
            b = other.after.get(path, before)
            if a.values.shape != b.values.shape or _are_apart(before, a, b, rounding, may_flip):
                found.add(path)
        return found


def _are_apart(before: Numbers, a: Numbers, b: Numbers, rounding: float, may_flip: bool) -> bool:
    """They are measured by what the batch has changed, since a large total would hide any difference."""
    gaps = (a.values - b.values).abs()
    change = a.values[gaps > 0]
    if before.values.shape == a.values.shape:
        change = a.values - before.values
    size = float(change.abs().sum())
    allowed = 10 * (rounding * size + a.precision * float(a.values[gaps > 0].abs().sum()))
    if may_flip and not a.is_note and change.equal(change.round()):
        allowed += 2 * (1 + FLIPS * size)  # A prediction leaves one count, and joins another.
    return float(gaps.sum()) > allowed
