"""TRL's running metrics, which its `compute_loss` adds to on the trainer. Each batch adds to them once.

A metric is a formula of values that were gathered from all ranks, such as the correct tokens over all
tokens. For a split batch, the formula that fits each part is applied to the values of all parts.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from keepstep._patching import replaced, wrapped

_TOKENS = "_total_train_tokens"
_ROUNDINGS = (1e-6, 1e-2)  # of float32, and of half precision
_Gathered = Sequence[Sequence[float]]  # the numbers that each call has returned


@dataclass
class _Part:
    share: float
    metrics: dict[str, Any]  # for each mode, a list of values for each name
    tokens: int = 0
    gathered: list[Tensor] = field(default_factory=list)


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

        def record(gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(result := gather(*args, **kwargs), Tensor) and result.ndim < 2:
                # What is reduced is a stack of separate sums.
                part.gathered += [*result.detach().flatten()] if gather is reduce else [result.detach()]
            return result

        with ExitStack() as patches:
            patches.enter_context(replaced(trainer, "_metrics", part.metrics))
            patches.enter_context(replaced(trainer, _TOKENS, before := getattr(trainer, _TOKENS, 0)))
            reduce = trainer.accelerator.reduce
            for name in () if is_whole else ("gather", "gather_for_metrics", "reduce"):
                patches.enter_context(wrapped(trainer.accelerator, name, record))
            yield
            part.tokens = getattr(trainer, _TOKENS) - before

    def add(self) -> None:
        """After the batch has succeeded."""
        trainer, parts = self._trainer, self._parts
        if tokens := sum(part.tokens for part in parts):
            setattr(trainer, _TOKENS, getattr(trainer, _TOKENS) + tokens)
        for mode, metrics in parts[-1].metrics.items() if parts else ():
            for name, values in metrics.items():
                if name == "num_tokens":  # a total, which replaces the earlier one
                    trainer._metrics[mode][name] = [value + tokens - parts[-1].tokens for value in values]
                else:
                    trainer._metrics[mode][name] += self._of_the_batch(mode, name) if parts[1:] else values

    def _of_the_batch(self, mode: str, name: str) -> list[float]:
        parts = [part for part in self._parts if part.metrics[mode].get(name)]
        for part in (part for part in parts if part.gathered and isinstance(part.gathered[0], Tensor)):
            part.gathered = [each.flatten().tolist() for each in part.gathered]  # type: ignore[misc]
        columns = zip(*(part.metrics[mode][name] for part in parts), strict=False)
        return [_combined(name, values, parts) for values in columns]


def _combined(name: str, values: Sequence[float], parts: Sequence[Any]) -> float:
    calls = zip(*(part.gathered for part in parts), strict=False)
    whole = [[number for numbers in call for number in numbers] for call in calls]
    for rounding, formula in itertools.product(_ROUNDINGS, _formulas(name, len(whole))):
        pairs = ((formula(part.gathered), value) for part, value in zip(parts, values, strict=True))
        if all(math.isclose(a, b, rel_tol=rounding) or (math.isnan(a) and math.isnan(b)) for a, b in pairs):
            return formula(whole)
    shares = [part.share for part in parts]
    return sum(value * share for value, share in zip(values, shares, strict=True)) / (sum(shares) or 1)


def _formulas(name: str, calls: int) -> list[Callable[[_Gathered], float]]:
    """A part of one sample cannot tell its mean from its extreme, but the metric's name does."""
    reduction = {"min": min, "max": max}.get(name[-3:], _mean)

    def reduced(call: int) -> Callable[[_Gathered], float]:
        return lambda gathered: reduction([x for x in gathered[call] if not math.isnan(x)] or [math.nan])

    def ratio(above: int, below: int) -> Callable[[_Gathered], float]:
        return lambda gathered: sum(gathered[above]) / total if (total := sum(gathered[below])) else 0.0

    # A sum and its count are gathered close to each other.
    pairs = sorted(itertools.permutations(range(calls), 2), key=lambda pair: abs(pair[1] - pair[0] - 0.5))
    return [*map(reduced, range(calls)), *itertools.starmap(ratio, pairs)]


def _mean(numbers: Sequence[float]) -> float:
    return sum(numbers) / len(numbers)
