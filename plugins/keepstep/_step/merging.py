"""Puts what a batch's microbatches have returned and logged together, as if it had not been split."""

import numbers
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._containers.arrays import is_numpy
from keepstep._containers.batches import fields, rebuilt
from keepstep._distributed import Coordinator
from keepstep._step.readings import Path, by_key
from keepstep._step.rules import Rule, weighted_mean
from keepstep._step.state.model.side_effects import SideEffects
from keepstep._step.step import Logged, Microbatch

_INDEX_NAME = re.compile(r"(^|_)(id|idx|index|step|epoch|rank|task|version)$")


class PassValue(NamedTuple):
    value: Any
    share: float  # of the batch's weight
    samples: int
    part: Any = None  # a Part, if keepstep has cut the microbatch

    @classmethod
    def of(cls, value: Any, microbatch: Microbatch) -> "PassValue":
        return cls(value, microbatch.share, microbatch.samples, microbatch.part)


def _rule_of(outcomes: Sequence[PassValue], path: Path, preferred: str = "") -> Rule | None:
    """None unless the outcomes are the parts of one pass, and the check has found a rule for them."""
    parts = [outcome.part for outcome in outcomes]
    if not all(parts) or any(part.is_first for part in parts[1:]):
        return None
    rules = parts[0].rules.get(path, ())
    return Rule(preferred) if preferred != "mean" and Rule(preferred) in rules else next(iter(rules), None)


def merged(outcomes: Sequence[PassValue], path: Path = (), preferred: str = "") -> Any:
    """By the checked rule. If there is none, rows are concatenated, fractions averaged and counts summed."""
    values = [outcome.value for outcome in outcomes]
    last, samples = values[-1], [outcome.samples for outcome in outcomes]
    if len(values) == 1 or any(type(value) is not type(last) for value in values):
        return next((value for value in reversed(values) if value is not None), None)
    if is_numpy(last) and last.ndim > 0 and last.dtype.kind in "biuf":
        return merged([each._replace(value=torch.tensor(each.value)) for each in outcomes], path).numpy()
    rule = _rule_of(outcomes, path, preferred)
    if isinstance(last, Tensor):
        values = [value.detach() for value in values]
        is_uneven = len({value.shape for value in values}) > 1
        if is_uneven or (rule.kind == "rows" if rule else _has_rows(values, samples)):
            return _concatenated(values)
        if last.dtype is torch.bool:
            return last
    elif isinstance(last, bool) or not isinstance(last, numbers.Real):
        return _merged_container(outcomes, path, rule)
    if rule:
        return rule.combine(values, [outcome.part.tally for outcome in outcomes])
    if preferred in ("sum", "max", "min"):
        return Rule(preferred).combine(values, [])
    if last.is_floating_point() if isinstance(last, Tensor) else not isinstance(last, numbers.Integral):
        return weighted_mean(values, [outcome.share for outcome in outcomes])
    is_index = isinstance(last, int) and len(set(values)) == 1 and path and _INDEX_NAME.search(str(path[-1]))
    return last if is_index else sum(values[1:], values[0])


def _merged_container(outcomes: Sequence[PassValue], path: Path, rule: Rule | None) -> Any:
    """Of anything that is no container, the last is kept."""
    values, samples = [outcome.value for outcome in outcomes], [outcome.samples for outcome in outcomes]
    last, contents = values[-1], [fields(value) for value in values]
    if contents[-1] is None:
        return last
    if type(last) in (list, tuple) and (rule.kind == "rows" if rule else _has_items(values, samples)):
        return type(last)(item for value in values for item in value)
    keys = dict.fromkeys(key for content in contents for key in content or ())
    pairs = [(outcome, content or {}) for outcome, content in zip(outcomes, contents, strict=True)]
    columns = {key: [o._replace(value=own[key]) for o, own in pairs if key in own] for key in keys}
    return rebuilt(last, {key: merged(column, (*path, key)) for key, column in columns.items()})


def _has_items(values: list[Any], samples: list[int]) -> bool:
    """A pair of tensors is two fields, also when a microbatch happens to have two samples."""
    if [len(value) for value in values] != samples:
        return False
    last = values[-1]
    is_pair = len(last) == 2 and all(isinstance(i, Tensor) and i.shape[:1] in ((), (2,)) for i in last)
    return (type(last) is list and not is_pair) or len(set(samples)) > 1 or isinstance(last[0], str)


def _has_rows(values: list[Tensor], samples: list[int]) -> bool:
    per_sample = {len(v) / n if v.ndim and n else 0 for v, n in zip(values, samples, strict=True)}
    return len(per_sample) == 1 and per_sample != {0} and all(n == int(n) for n in per_sample)


def _concatenated(values: list[Tensor]) -> Tensor:
    """Sequences that were generated to different lengths are padded with their last value."""
    if not all(value.ndim == values[-1].ndim > 0 for value in values):
        return values[-1]
    shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    return torch.cat([_padded(value, shape) for value in values])


def _padded(value: Tensor, shape: list[int]) -> Tensor:
    for dim in range(1, value.ndim):
        if 0 < value.shape[dim] < shape[dim]:
            index = torch.arange(shape[dim], device=value.device).clamp(max=value.shape[dim] - 1)
            value = value.index_select(dim, index)
    return value


def merged_logs(outcomes: Sequence[PassValue], before: SideEffects, loader_size: int | None) -> list[Logged]:
    """Each outcome's value is what one pass has logged."""
    columns: dict[object, list[PassValue]] = defaultdict(list)
    for outcome in outcomes:
        for key, entry in by_key(outcome.value).items():
            columns[key].append(outcome._replace(value=entry))
    return [_merged_entry(key, column, before, loader_size) for key, column in columns.items()]


def _merged_entry(
    key: object, column: Sequence[PassValue], before: SideEffects, loader_size: int | None
) -> Logged:
    entries, shares, samples, _ = map(list, zip(*column, strict=True))
    last: Logged = entries[-1]
    if not isinstance(last.value, Tensor):
        if any(entry.step_value is None for entry in entries):
            return last
        exact, values = before.batch_value(last.value), [entry.step_value for entry in entries]
        return last._replace(step_value=weighted_mean(values, shares) if exact is None else exact)
    sizes = [entry.batch_size for entry in entries]
    if rule := _rule_of(column, ("batch_size", key)):
        last = last._replace(batch_size=rule.combine(sizes, [outcome.part.tally for outcome in column]))
    elif None not in sizes and (sizes == samples or not set(sizes) <= {1, sum(samples), loader_size}):
        last = last._replace(batch_size=sum(sizes))  # it counts the microbatch, and is no constant
    if last.reduction == "last":
        return last
    values = [outcome._replace(value=outcome.value.value) for outcome in column]
    return last._replace(value=merged(values, ("logged", key), last.reduction))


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
