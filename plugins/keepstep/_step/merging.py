"""Puts what a batch's microbatches have returned and logged together, as if it had not been split."""

import functools
import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._distributed import Coordinator
from keepstep._step.batches import fields, is_numpy, rebuilt
from keepstep._step.interface import Logged
from keepstep._step.saved_state import SideEffects

_INDEX_NAME = re.compile(r"(^|_)(id|idx|index|step|epoch|rank|task|version)$")
_LOSS_NAME = re.compile("loss|nll|entropy", re.IGNORECASE)
_REDUCTIONS: dict[str, Any] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}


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


def merged_logs(outcomes: Sequence[Outcome], before: SideEffects, loader_size: int | None) -> list[Logged]:
    """Each outcome's value is what one pass has logged."""
    columns: dict[object, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        seen: Counter[object] = Counter()
        for entry in outcome.value:
            seen[entry.key] += 1
            columns[entry.key, seen[entry.key]].append(outcome._replace(value=entry))
    return [_merged_entry(column, before, loader_size) for column in columns.values()]


def _merged_entry(column: Sequence[Outcome], before: SideEffects, loader_batch_size: int | None) -> Logged:
    entries, weights, samples = map(list, zip(*column, strict=True))
    last: Logged = entries[-1]
    if not isinstance(last.value, Tensor):
        if any(entry.step_value is None for entry in entries):
            return last
        exact, values = before.batch_value(last.value), [entry.step_value for entry in entries]
        return last._replace(step_value=weighted_mean(values, weights) if exact is None else exact)
    sizes, values = [entry.batch_size for entry in entries], [entry.value for entry in entries]
    # A constant `batch_size=` stays. One that counts the microbatch is summed, and weights the mean.
    is_fixed = sizes != samples and sizes[0] in (None, 1, sum(samples), loader_batch_size)
    if not (is_fixed and len(set(sizes)) == 1) and None not in sizes:
        last = last._replace(batch_size=sum(sizes))
        weights = weights if sizes == samples and _LOSS_NAME.search(last.key[1]) else sizes
    reduce = _REDUCTIONS.get(last.reduction)
    return last._replace(value=functools.reduce(reduce, values) if reduce else weighted_mean(values, weights))


def with_fillers(logged: Sequence[Logged], coordinator: Coordinator) -> list[Logged]:
    """A rank with no batch or no loss has logged less, yet must take part in what its peers reduce.

    A filler has the value that leaves the result over the other ranks as it is. Collective.
    """
    own = {entry.key: entry for entry in logged if entry.shared is not None}
    numbers = {key: float(e.value) for key, e in own.items() if isinstance(e.value, Tensor)}
    told = [Logged(key, numbers.get(key), e.reduction, 0, e.shared) for key, e in own.items()]
    columns: dict[tuple[str, str], list[Logged]] = defaultdict(list)
    for entry in (entry for entries in coordinator.gather(told) for entry in entries):
        columns[entry.key].append(entry)
    result = [entry for entry in logged if entry.shared is None]
    for key, peers in columns.items():
        values = [0.0 if p.reduction == "sum" else p.value for p in peers if p.value is not None]
        result.append(own.get(key) or peers[0]._replace(value=sum(values) / len(values) if values else None))
    return result
