"""Turns what the passes of a batch have logged into what the whole batch would have."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keepstep._distributed import Coordinator
from keepstep._step.interface import Logged
from keepstep._step.merging import Outcome, weighted_mean
from keepstep._step.side_effects import SideEffects

_LOSS_NAME = re.compile("loss|nll|entropy", re.IGNORECASE)
_REDUCTIONS: dict[str, Any] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}


def merged(outcomes: Sequence[Outcome], before: SideEffects, loader_batch_size: int | None) -> list[Logged]:
    """Each outcome's value is what one pass has logged."""
    columns: dict[object, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        seen: Counter[object] = Counter()
        for entry in outcome.value:
            seen[entry.key] += 1
            columns[entry.key, seen[entry.key]].append(outcome._replace(value=entry))
    return [_merged(column, before, loader_batch_size) for column in columns.values()]


def _merged(column: Sequence[Outcome], before: SideEffects, loader_batch_size: int | None) -> Logged:
    entries, weights, samples = map(list, zip(*column, strict=True))
    last: Logged = entries[-1]
    if not isinstance(last.value, Tensor):
        if any(entry.step_value is None for entry in entries):
            return last
        exact, values = before.batch_value(last.value), [entry.step_value for entry in entries]
        return last._replace(step_value=weighted_mean(values, weights) if exact is None else exact)
    sizes, values = [entry.batch_size for entry in entries], [entry.value for entry in entries]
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
    shared = [own.get(key) or _filler(peers) for key, peers in columns.items()]
    return [entry for entry in logged if entry.shared is None] + shared


def _filler(peers: Sequence[Logged]) -> Logged:
    values = [peer.value for peer in peers if peer.value is not None]
    mean = sum(values) / len(values) if values else None
    return peers[0]._replace(value=0.0 if values and peers[0].reduction == "sum" else mean)
