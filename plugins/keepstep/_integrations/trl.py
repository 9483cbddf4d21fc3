"""TRL's running metrics, which its `compute_loss` adds to on the trainer. Each batch adds to them once.

A metric is a formula of values that were gathered from all ranks, such as the correct tokens over all
tokens. For a split batch, the formula that fits each part is applied to the values of all parts.
"""

import itertools
import math
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from keepstep._patching import replaced, wrapped

_TOKENS = "_total_train_tokens"
_ROUNDINGS = (1e-6, 1e-2)  # of float32, and of half precision
_Gathered = Mapping[Hashable, Sequence[float]]  # the numbers that each call has returned


@dataclass
class _Part:
    share: float
    metrics: dict[str, Any]  # for each mode, a list of values for each name
    tokens: int = 0
    gathered: dict[Hashable, Any] = field(default_factory=dict)

    def note(self, values: Tensor) -> None:
        """A call is known by its lines, because a part may skip the calls for samples that it lacks."""
        lines = tuple(line for _, line in traceback.walk_stack(None))
        repeat = next(n for n in itertools.count() if (lines, n) not in self.gathered)
        self.gathered[lines, repeat] = values.detach().flatten()


class RunningMetrics:
    """Of one batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._parts = trainer, list[_Part]()

    @staticmethod
    def are_kept_by(trainer: Any) -> bool:
        metrics = vars(trainer).get("_metrics")
        return isinstance(metrics, dict) and isinstance(metrics.get("train"), defaultdict)

    @contextmanager
    def held_back(self, is_first: bool, is_whole: bool, share: float) -> Iterator[None]:
        """Around a pass, which then leaves the trainer as it was. An attempt's first forgets the others."""
        trainer = self._trainer
        part = _Part(share, {mode: defaultdict(list) for mode in trainer._metrics})
        self._parts[0 if is_first else len(self._parts) :] = [part]

        def record(name: str, gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(result := gather(*args, **kwargs), Tensor) and result.shape[1:].numel() == 1:
                for values in result.flatten() if name == "reduce" else [result]:  # a stack of separate sums
                    part.note(values)
            return result

        with ExitStack() as patches:
            patches.enter_context(replaced(trainer, "_metrics", part.metrics))
            patches.enter_context(replaced(trainer, _TOKENS, before := getattr(trainer, _TOKENS, 0)))
            for name in () if is_whole else ("gather", "gather_for_metrics", "reduce"):
                patches.enter_context(wrapped(trainer.accelerator, name, partial(record, name)))
            yield
            part.tokens = getattr(trainer, _TOKENS) - before

    def add(self) -> None:
        """After the batch has succeeded."""
        trainer, parts = self._trainer, self._parts
        if tokens := sum(part.tokens for part in parts):
            setattr(trainer, _TOKENS, getattr(trainer, _TOKENS) + tokens)
        for part in parts:
            part.gathered = {call: values.tolist() for call, values in part.gathered.items()}
        for mode in trainer._metrics:
            for name, values in {n: v for part in parts for n, v in part.metrics[mode].items()}.items():
                if name == "num_tokens":  # a total, which replaces the earlier one
                    trainer._metrics[mode][name] = [value + tokens - parts[-1].tokens for value in values]
                else:
                    trainer._metrics[mode][name] += self._of_the_batch(mode, name) if parts[1:] else values

    def _of_the_batch(self, mode: str, name: str) -> list[float]:
        parts = [part for part in self._parts if part.metrics[mode].get(name)]
        columns = zip(*(part.metrics[mode][name] for part in parts), strict=False)
        return [_combined(name, values, parts) for values in columns]


def _combined(name: str, values: Sequence[float], parts: Sequence[Any]) -> float:
    calls = [call for call in parts[0].gathered if all(call in part.gathered for part in parts)]
    whole = {call: [number for part in parts for number in part.gathered[call]] for call in calls}
    for rounding, formula in itertools.product(_ROUNDINGS, _formulas(name, calls)):
        pairs = ((formula(part.gathered), value) for part, value in zip(parts, values, strict=True))
        if all(math.isclose(a, b, rel_tol=rounding) or (math.isnan(a) and math.isnan(b)) for a, b in pairs):
            return formula(whole)
    shares = [part.share for part in parts]
    return sum(value * share for value, share in zip(values, shares, strict=True)) / (sum(shares) or 1)


def _formulas(name: str, calls: Sequence[Hashable]) -> list[Callable[[_Gathered], float]]:
    """A part of one sample cannot tell its mean from its extreme, but the metric's name does."""
    words = re.split("[/_]", name)
    reduction: Any = min if "min" in words else max if "max" in words else _mean

    def reduced(call: Hashable) -> Callable[[_Gathered], float]:
        return lambda gathered: reduction([x for x in gathered[call] if not math.isnan(x)] or [math.nan])

    def ratio(above: Hashable, below: Hashable) -> Callable[[_Gathered], float]:
        return lambda gathered: sum(gathered[above]) / total if (total := sum(gathered[below])) else 0.0

    # A sum and its count are gathered close to each other.
    pairs = sorted(itertools.permutations(range(len(calls)), 2), key=lambda p: abs(p[1] - p[0] - 0.5))
    return [*map(reduced, calls), *(ratio(calls[above], calls[below]) for above, below in pairs)]


def _mean(numbers: Sequence[float]) -> float:
    return sum(numbers) / len(numbers)
