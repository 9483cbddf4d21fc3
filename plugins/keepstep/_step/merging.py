"""Puts the outputs of a batch's microbatches together, as if it had not been split."""

import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._step.fields import fields, is_numpy, rebuilt

_INDEX_NAME = re.compile(r"(^|_)(id|idx|index|step|epoch|rank|task|version)$")


class Outcome(NamedTuple):
    value: Any
    share: float  # of the batch's weight
    samples: int


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A microbatch with no weight has a mean of 0/0, and is left out."""
    total = sum(weights)
    terms = [value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight]
    return sum(terms[1:], terms[0]) if terms else values[-1]


def merged(outcomes: Sequence[Outcome], name: object = "") -> Any:
    """Rows are concatenated, fractions averaged and counts summed. Of anything else the last is kept."""
    values = [outcome.value for outcome in outcomes]
    last = values[-1]
    if len(values) == 1 or any(type(value) is not type(last) for value in values):
        return next((value for value in reversed(values) if value is not None), None)
    shares, samples = [o.share for o in outcomes], [o.samples for o in outcomes]
    if isinstance(last, Tensor):
        return _merged_tensors([value.detach() for value in values], shares, samples)
    if isinstance(last, int) and not isinstance(last, bool):
        return last if len(set(values)) == 1 and _INDEX_NAME.search(str(name)) else sum(values)
    if isinstance(last, numbers.Real) and not isinstance(last, bool):
        return weighted_mean(values, shares)
    if is_numpy(last) and last.ndim > 0 and last.dtype.kind in "biuf":
        return _merged_tensors([torch.tensor(value) for value in values], shares, samples).numpy()
    contents = [fields(value) for value in values]
    if contents[-1] is None:
        return last
    if type(last) in (list, tuple) and [len(value) for value in values] == samples:
        # A pair of tensors is two fields, also when a microbatch happens to have two samples.
        is_pair = len(last) == 2 and all(isinstance(i, Tensor) and i.shape[:1] in ((), (2,)) for i in last)
        if (type(last) is list and not is_pair) or len(set(samples)) > 1 or isinstance(last[0], str):
            return type(last)(item for value in values for item in value)
    keys = dict.fromkeys(key for content in contents for key in content or ())
    pairs = [(outcome, content or {}) for outcome, content in zip(outcomes, contents, strict=True)]
    columns = {key: [o._replace(value=own[key]) for o, own in pairs if key in own] for key in keys}
    return rebuilt(last, {key: merged(column, key) for key, column in columns.items()})


def _merged_tensors(values: list[Tensor], shares: list[float], samples: list[int]) -> Tensor:
    last = values[-1]
    per_sample = {len(v) / n if v.ndim and n else 0 for v, n in zip(values, samples, strict=True)}
    has_rows = len(per_sample) == 1 and per_sample != {0} and all(n == int(n) for n in per_sample)
    if (has_rows or len({v.shape for v in values}) > 1) and all(v.ndim == last.ndim > 0 for v in values):
        # Sequences that were generated to different lengths are padded with their last value.
        shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
        return torch.cat([_padded(value, shape) for value in values])
    if last.dtype is torch.bool or len({v.shape for v in values}) > 1:
        return last
    total: Tensor = weighted_mean(values, shares) if last.is_floating_point() else sum(values[1:], values[0])
    return total


def _padded(value: Tensor, shape: list[int]) -> Tensor:
    for dim in range(1, value.ndim):
        if 0 < value.shape[dim] < shape[dim]:
            index = torch.arange(shape[dim], device=value.device).clamp(max=value.shape[dim] - 1)
            value = value.index_select(dim, index)
    return value
