"""Holds back `self.log` during a pass, so that each value is logged once, and only if its batch counts."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep.stepping.merging import Outcome, batch_value, weighted_mean
from keepstep.stepping.snapshot import Traces

_LOSS_NAME = re.compile("loss|nll|entropy", re.IGNORECASE)


class Entry(NamedTuple):
    hook: str
    name: str
    value: Any
    options: dict[str, Any]
    step_value: Any  # what a torchmetrics Metric made of this pass alone


class _Holder(list[Entry]):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        value = value.detach() if isinstance(value, Tensor) and not options.get("enable_graph") else value
        self.append(Entry(hook, name, value, options, getattr(value, "_forward_cache", None)))


@contextmanager
def held(results: Any) -> Iterator[list[Entry]]:
    holder, before = _Holder(), vars(results).get("log")
    results.log = holder.log
    try:
        yield holder
    finally:
        del results.log
        if before:
            results.log = before


def release(results: Any, entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.step_value is not None:
            entry.value._forward_cache = entry.step_value
        results.log(entry.hook, entry.name, entry.value, **entry.options)


def merge(outcomes: Sequence[Outcome], traces: Traces, loader_size: int | None) -> list[Entry]:
    """What the unsplit batch would have logged. Each outcome's value is the entries of one pass."""
    if len(outcomes) == 1:
        return list(outcomes[0].value)
    columns: dict[tuple[str, str, int], list[Outcome]] = {}
    for outcome in outcomes:
        seen: Counter[tuple[str, str]] = Counter()
        for entry in outcome.value:
            seen[entry[:2]] += 1
            columns.setdefault((entry.hook, entry.name, seen[entry[:2]]), []).append(
                outcome._replace(value=entry)
            )
    return [_merged_entry(column, traces, loader_size) for column in columns.values()]


def _merged_entry(column: Sequence[Outcome], traces: Traces, loader_size: int | None) -> Entry:
    entries: list[Entry] = [outcome.value for outcome in column]
    last, weights, samples = entries[-1], [o.share for o in column], [o.samples for o in column]
    if not isinstance(last.value, Tensor):
        if any(entry.step_value is None for entry in entries):
            return last
        exact = batch_value(last.value, traces)
        return last._replace(
            step_value=weighted_mean([e.step_value for e in entries], weights) if exact is None else exact
        )
    options, sizes = dict(last.options), [entry.options.get("batch_size") for entry in entries]
    is_fixed = len(set(sizes)) == 1 and sizes != samples and sizes[0] in (None, 1, sum(samples), loader_size)
    if not is_fixed and None not in sizes:
        options["batch_size"] = sum(size or 0 for size in sizes)
        weights = (
            weights if sizes == samples and _LOSS_NAME.search(last.name) else [size or 0 for size in sizes]
        )
    reduction, values = options.get("reduce_fx", "mean"), [entry.value for entry in entries]
    reduction = getattr(reduction, "__name__", reduction).lower()
    is_mean = reduction not in ("sum", "min", "max")
    value = weighted_mean(values, weights) if is_mean else getattr(torch, reduction)(torch.stack(values))
    return last._replace(value=value, options=options)
