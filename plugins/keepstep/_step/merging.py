"""Puts what a batch's microbatches have returned and logged together, as if it had not been split."""

import numbers
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._containers.arrays import is_numpy
from keepstep._containers.batches import BATCHES, fields, rebuilt
from keepstep._step.pass_values import Path, by_key
from keepstep._step.rules import Part, Rule, Tally, weighted_mean
from keepstep._step.state.model.side_effects import SideEffects
from keepstep._step.step import Logged, Microbatch

# A constant integer with such a name identifies something, and must not be summed.
_INDEX_NAME = re.compile(r"(^|_)(id|idx|index|step|epoch|rank|task|version)$")


class PassValue(NamedTuple):
    """Something that one pass has given, with what is needed to merge it with the other passes'."""

    value: Any
    # The rest are the microbatch's fields of the same names.
    share: float
    samples: int
    part: Part | None = None

    @classmethod
    def of(cls, value: object, microbatch: Microbatch) -> "PassValue":
        return cls(value, microbatch.share, microbatch.samples, microbatch.part)


def merged(passes: Sequence[PassValue], path: Path = (), preferred: str = "") -> Any:
    """Follows the checked rule. With none, rows are concatenated, fractions averaged and counts summed.

    `preferred` is the reduction that the user has named for a logged value.
    """
    values = [each.value for each in passes]
    last = values[-1]
    if len(values) == 1 or any(type(value) is not type(last) for value in values):
        return next((value for value in reversed(values) if value is not None), None)
    if is_numpy(last) and last.ndim > 0 and last.dtype.kind in "biuf":
        return merged([each._replace(value=torch.tensor(each.value)) for each in passes], path).numpy()
    rule = _rule_of(passes, path, preferred)
    if isinstance(last, Tensor):
        values = [value.detach() for value in values]
        if _has_rows(values, passes, rule):
            return _concatenated(values)
        if last.dtype is torch.bool:
            return last
    elif isinstance(last, bool) or not isinstance(last, numbers.Real):
        return _merged_container(passes, path, rule)

    if rule:
        return rule.combine(values, _tallies(passes))
    if preferred in ("sum", "max", "min"):
        return Rule(preferred).combine(values, [])
    if _is_fraction(last):
        return weighted_mean(values, [each.share for each in passes])
    if isinstance(last, int) and len(set(values)) == 1 and path and _INDEX_NAME.search(str(path[-1])):
        return last
    return sum(values[1:], values[0])


def _rule_of(passes: Sequence[PassValue], path: Path, preferred: str = "") -> Rule | None:
    """Returns None unless the passes are the parts of one, and the check has found a rule for them."""
    parts = [each.part for each in passes if each.part]
    if len(parts) < len(passes) or any(part.is_first for part in parts[1:]):
        return None
    rules = parts[0].rules.get(path, ())
    if preferred != "mean" and Rule(preferred) in rules:
        return Rule(preferred)
    return next(iter(rules), None)


def _tallies(passes: Sequence[PassValue]) -> list[Tally]:
    return [each.part.tally for each in passes if each.part]


def _is_fraction(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return not isinstance(value, numbers.Integral)


def _merged_container(passes: Sequence[PassValue], path: Path, rule: Rule | None) -> object:
    """Of anything that is no container, the last is kept."""
    last = passes[-1].value
    if BATCHES.kind_of(last) is None:
        return last
    if type(last) in (list, tuple) and _has_items(passes, rule):
        return type(last)(item for each in passes for item in each.value)
    columns: dict[object, list[PassValue]] = defaultdict(list)
    for each in passes:
        children = fields(each.value)
        assert children is not None
        for key, child in children.items():
            columns[key].append(each._replace(value=child))
    return rebuilt(last, {key: merged(column, (*path, key)) for key, column in columns.items()})


def _has_items(passes: Sequence[PassValue], rule: Rule | None) -> bool:
    """Tells whether the lists or tuples have an item for each sample."""
    if rule:
        return rule.kind == "rows"
    samples = [each.samples for each in passes]
    if [len(each.value) for each in passes] != samples:
        return False
    last = passes[-1].value
    # A pair of tensors is two fields, also when a microbatch happens to have two samples.
    is_pair = len(last) == 2 and all(isinstance(i, Tensor) and i.shape[:1] in ((), (2,)) for i in last)
    return (type(last) is list and not is_pair) or len(set(samples)) > 1 or isinstance(last[0], str)


def _has_rows(values: list[Tensor], passes: Sequence[PassValue], rule: Rule | None) -> bool:
    """Tells whether the tensors have rows for each sample. Those of several shapes can be nothing else."""
    if len({value.shape for value in values}) > 1:
        return True
    if rule:
        return rule.kind == "rows"
    if not (values[0].ndim and all(each.samples for each in passes)):
        return False
    per_sample = {len(values[0]) / each.samples for each in passes}
    return len(per_sample) == 1 and all(rows > 0 and rows.is_integer() for rows in per_sample)


def _concatenated(values: list[Tensor]) -> Tensor:
    """Sequences that were generated to different lengths are padded with their last value."""
    if not all(value.ndim == values[-1].ndim > 0 for value in values):
        return values[-1]
    shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    return torch.cat([_padded(value, shape) for value in values])


def _padded(value: Tensor, shape: list[int]) -> Tensor:
    """Repeats the last entry of each dimension but the first, up to the shape."""
    for dim in range(1, value.ndim):
        if 0 < value.shape[dim] < shape[dim]:
            index = torch.arange(shape[dim], device=value.device).clamp(max=value.shape[dim] - 1)
            value = value.index_select(dim, index)
    return value


def merged_logs(passes: Sequence[PassValue], before: SideEffects, loader_size: int | None) -> list[Logged]:
    """Each value is the list of what one pass has logged."""
    columns: dict[object, list[PassValue]] = defaultdict(list)
    for each in passes:
        for key, entry in by_key(each.value).items():
            columns[key].append(each._replace(value=entry))
    return [_merged_entry(key, column, before, loader_size) for key, column in columns.items()]


def _merged_entry(
    key: object, column: Sequence[PassValue], before: SideEffects, loader_size: int | None
) -> Logged:
    """Merges what the passes have logged under one key."""
    last: Logged = column[-1].value
    if not isinstance(last.value, Tensor):
        return _merged_metric(column, before)
    sizes = [each.value.batch_size for each in column]
    samples = [each.samples for each in column]
    if rule := _rule_of(column, ("batch_size", key)):
        last = last._replace(batch_size=rule.combine(sizes, _tallies(column)))
    elif None not in sizes and (sizes == samples or not set(sizes) <= {1, sum(samples), loader_size}):
        # Such a size counts the microbatch, and is no constant of the user's.
        last = last._replace(batch_size=sum(sizes))
    if last.reduction == "last":
        return last
    values = [each._replace(value=each.value.value) for each in column]
    return last._replace(value=merged(values, ("logged", key), last.reduction))


def _merged_metric(column: Sequence[PassValue], before: SideEffects) -> Logged:
    """A Metric has added up the passes itself. Only its value for this batch alone is missing."""
    last: Logged = column[-1].value
    values = [each.value.step_value for each in column]
    if any(value is None for value in values):
        return last
    step_value = before.batch_value(last.value)
    if step_value is None:
        step_value = weighted_mean(values, [each.share for each in column])
    return last._replace(step_value=step_value)
