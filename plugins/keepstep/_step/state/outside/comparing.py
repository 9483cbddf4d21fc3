"""Compares what two cuts of a batch leave in the user's state outside the model.

A cut is one way of splitting the batch into microbatches. State that comes out the same for two cuts is taken
not to depend on the split, as a histogram does not.
"""

from collections import deque
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from keepstep._containers.arrays import is_array
from keepstep._containers.walker import Walker
from keepstep._step.pass_values import FLIPS
from keepstep._step.state.values.places import Path
from keepstep._tensors import is_plain

# Sets are left out, since their order says nothing.
_ORDERED = Walker.of(dict, list, tuple, deque)


class Numbers(NamedTuple):
    """All the numbers in one place."""

    # They are flat, and on the host.
    values: Tensor
    # This is the rounding error of their coarsest type.
    precision: float
    is_note: bool


def _numeric_leaves(value: object) -> list[Tensor | Real]:
    found: list[Tensor | Real] = []
    for leaf in _ORDERED.leaves(value):
        if isinstance(leaf, Tensor):
            if is_plain(leaf.detach()) and not leaf.is_complex():
                found.append(leaf.detach())
        elif isinstance(leaf, Real):
            found.append(leaf)
        elif is_array(leaf) and not isinstance(leaf, Tensor) and leaf.dtype.kind in "biuf":
            found.append(torch.from_numpy(leaf.copy()))
    return found


def is_note(value: object) -> bool:
    """Returns whether all its numbers are Python's integers, such as the sizes of the batches."""
    return all(isinstance(leaf, int) for leaf in _numeric_leaves(value))


def numbers_in(value: object) -> Numbers:
    leaves = _numeric_leaves(value)
    arrays = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    scalars = [float(leaf) for leaf in leaves if not isinstance(leaf, Tensor)]
    flat = [torch.tensor(scalars, dtype=torch.float64, device="cpu")]
    flat += [array.cpu().flatten().double() for array in arrays]
    dtypes = [torch.float64, *(array.dtype for array in arrays if array.is_floating_point())]
    precision = max(torch.finfo(dtype).eps for dtype in dtypes)
    return Numbers(torch.cat(flat).nan_to_num(0, 0, 0), precision, is_note(value))


class Cut(NamedTuple):
    """The numbers in the places that one cut's microbatches have changed."""

    before: Mapping[Path, Numbers]
    after: Mapping[Path, Numbers]

    @classmethod
    def of(cls, after: Mapping[Path, Numbers], put_back: Mapping[Path, object]) -> "Cut":
        """`put_back` has the values in the same places once the cut has been undone."""
        return cls({path: numbers_in(put_back.get(path)) for path in after}, after)

    def unrepeatable(self, again: "Cut", device: torch.device) -> set[Path]:
        """Returns the places that differ between two runs of one cut, as times do. No result is exact."""
        rounding = 0.0
        if device.type != "cpu":
            # A GPU's kernels may add in any order, so there a small difference shows nothing.
            rounding = torch.finfo(torch.bfloat16).eps
        return self.differences(again, rounding, may_flip=False) & self.after.keys() & again.after.keys()

    def differences(self, other: "Cut", rounding: float, may_flip: bool) -> set[Path]:
        """Returns the places that differ. If it `may_flip`, rounding can move a count of predictions."""
        found = set()
        for path, before in {**self.before, **other.before}.items():
            first = self.after.get(path, before)
            second = other.after.get(path, before)
            if first.values.shape != second.values.shape or _are_apart(
                before, first, second, rounding, may_flip
            ):
                found.add(path)
        return found


def _are_apart(before: Numbers, first: Numbers, second: Numbers, rounding: float, may_flip: bool) -> bool:
    """The gap is measured by what the batch has changed, since a large total would hide any difference."""
    gaps = (first.values - second.values).abs()
    differing = first.values[gaps > 0]
    change = differing
    if before.values.shape == first.values.shape:
        change = first.values - before.values
    size = float(change.abs().sum())
    allowed = 10 * (rounding * size + first.precision * float(differing.abs().sum()))
    if may_flip and not first.is_note and change.equal(change.round()):
        # A prediction that flips leaves one count, and joins another.
        allowed += 2 * (1 + FLIPS * size)
    return float(gaps.sum()) > allowed
