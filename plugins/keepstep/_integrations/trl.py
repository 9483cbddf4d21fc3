"""Keeps TRL's running metrics right when a batch is retried or split.

TRL's `compute_loss` appends to lists on the trainer, so it would count a failed attempt, and count a split
batch once for each microbatch. Here each pass writes to lists of its own, which are added when the batch has
succeeded.

A metric is a formula of values that were gathered from all ranks, such as the correct tokens over all tokens.
For a split batch, the formula that fits every microbatch is applied to the values of all of them together.
"""

from __future__ import annotations

import itertools
import math
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from keepstep._patching import replaced, wrapped

if TYPE_CHECKING:
    from transformers import Trainer

_TOKENS = "_total_train_tokens"
# A formula must fit to the rounding of float32 or, if none does, to that of half precision.
_TOLERANCES = (1e-6, 1e-2)


class _Call(NamedTuple):
    """Identifies one gather across microbatches. Its turn would not: a microbatch may skip some gathers."""

    stack_lines: tuple[int, ...]
    repetition: int


_Gathered = Mapping[_Call, Sequence[float]]
_Formula = Callable[[_Gathered], float]


@dataclass
class _Pass:
    """What the pass of one microbatch has logged and gathered."""

    share: float
    # For "train" and for "eval", it has a list of values under each metric's name.
    metrics: dict[str, dict[str, list[float]]]
    tokens: int = 0
    # The tensors are read only when the batch has succeeded, because reading them syncs the device.
    tensors: dict[_Call, Tensor] = field(default_factory=dict)
    gathered: dict[_Call, list[float]] = field(default_factory=dict)

    def record(self, name: str, gather: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Runs the accelerator's method `name`, and keeps its result if that is a row of numbers."""
        result = gather(*args, **kwargs)
        if not isinstance(result, Tensor) or result.shape[1:].numel() != 1:
            return result
        if name == "reduce":
            # TRL reduces several separate sums at once, as a stack.
            for total in result.flatten():
                self._keep(total)
        else:
            self._keep(result)
        return result

    def _keep(self, values: Tensor) -> None:
        stack_lines = tuple(line for _, line in traceback.walk_stack(sys._getframe()))
        repetition = sum(call.stack_lines == stack_lines for call in self.tensors)
        self.tensors[_Call(stack_lines, repetition)] = values.detach().flatten()

    def read_tensors(self) -> None:
        self.gathered = {call: values.tolist() for call, values in self.tensors.items()}
        self.tensors = {}


class RunningMetrics:
    """Collects what the passes of one batch add to a TRL trainer's metrics, and adds that once."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._passes: list[_Pass] = []

    @staticmethod
    def are_kept_by(trainer: Trainer) -> bool:
        metrics = vars(trainer).get("_metrics")
        return isinstance(metrics, dict) and isinstance(metrics.get("train"), defaultdict)

    @staticmethod
    def are_gathered_by(trainer: Trainer) -> bool:
        """Whether its loss gathers metrics. Older DPO and KTO trainers hand theirs to `store_metrics`."""
        return RunningMetrics.are_kept_by(trainer) or "_stored_metrics" in vars(trainer)

    @contextmanager
    def held_back(self, is_first: bool, is_whole: bool, share: float) -> Iterator[None]:
        """Surrounds a pass, which then leaves the trainer as it was.

        The first pass of an attempt discards those of earlier attempts. `share` is the microbatch's fraction
        of the batch.
        """
        trainer = self._trainer
        current = _Pass(share, {mode: defaultdict(list) for mode in trainer._metrics})
        if is_first:
            self._passes.clear()
        self._passes.append(current)

        tokens_before = getattr(trainer, _TOKENS, 0)
        with ExitStack() as patches:
            patches.enter_context(replaced(trainer, "_metrics", current.metrics))
            patches.enter_context(replaced(trainer, _TOKENS, tokens_before))
            if not is_whole:
                for name in ("gather", "gather_for_metrics", "reduce"):
                    patches.enter_context(wrapped(trainer.accelerator, name, partial(current.record, name)))
            yield
            current.tokens = getattr(trainer, _TOKENS) - tokens_before

    def add(self) -> None:
        """Gives the trainer the metrics of the whole batch. The caller must know that it has succeeded."""
        trainer = self._trainer
        tokens = sum(each.tokens for each in self._passes)
        if tokens:
            setattr(trainer, _TOKENS, getattr(trainer, _TOKENS) + tokens)
        for each in self._passes:
            each.read_tensors()

        for mode in trainer._metrics:
            latest: dict[str, list[float]] = {}
            for each in self._passes:
                latest.update(each.metrics[mode])
            for name, values in latest.items():
                if name == "num_tokens":
                    # This one is a running total, and the last pass has counted only its own tokens into it.
                    missing = tokens - self._passes[-1].tokens
                    trainer._metrics[mode][name] = [value + missing for value in values]
                elif len(self._passes) == 1:
                    trainer._metrics[mode][name] += values
                else:
                    trainer._metrics[mode][name] += self._of_split_batch(mode, name)

    def _of_split_batch(self, mode: str, name: str) -> list[float]:
        passes = [each for each in self._passes if each.metrics[mode].get(name)]
        logged = [each.metrics[mode][name] for each in passes]
        return [_combined(name, values, passes) for values in zip(*logged, strict=False)]


def _combined(name: str, values: Sequence[float], passes: Sequence[_Pass]) -> float:
    """Returns the whole batch's value of a metric, of which each pass has logged one of `values`."""
    whole: dict[_Call, list[float]] = {}
    for call in passes[0].gathered:
        if all(call in each.gathered for each in passes):
            whole[call] = [number for each in passes for number in each.gathered[call]]

    formulas = _formulas(name, list(whole))
    logged = list(zip(passes, values, strict=True))
    for tolerance in _TOLERANCES:
        for formula in formulas:
            if all(_are_close(formula(each.gathered), value, tolerance) for each, value in logged):
                return formula(whole)

    # No formula fits, so the metric is taken to be a mean.
    weighted_sum = sum(value * each.share for each, value in logged)
    total_share = sum(each.share for each in passes)
    if total_share == 0:
        return weighted_sum
    return weighted_sum / total_share


def _are_close(a: float, b: float, tolerance: float) -> bool:
    return math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b))


def _formulas(name: str, calls: Sequence[_Call]) -> list[_Formula]:
    """Returns the formulas that the metric may have, the likeliest first."""
    reduction = _reduction_named_by(name)
    formulas: list[_Formula] = [partial(_reduced, reduction, call) for call in calls]
    # A sum and its count are gathered close to each other, and mostly in that order.
    pairs = list(itertools.permutations(range(len(calls)), 2))
    pairs.sort(key=lambda pair: abs(pair[1] - pair[0] - 0.5))
    for numerator, denominator in pairs:
        formulas.append(partial(_ratio, calls[numerator], calls[denominator]))
    return formulas


def _reduction_named_by(name: str) -> Callable[[Sequence[float]], float]:
    """The mean of a single sample is also its extreme, so only the metric's name can tell them apart."""
    words = re.split("[/_]", name)
    if "min" in words:
        return min
    if "max" in words:
        return max
    return _mean


def _mean(numbers: Sequence[float]) -> float:
    return sum(numbers) / len(numbers)


def _reduced(reduction: Callable[[Sequence[float]], float], call: _Call, gathered: _Gathered) -> float:
    numbers = [number for number in gathered[call] if not math.isnan(number)]
    if not numbers:
        return math.nan
    return reduction(numbers)


def _ratio(numerator: _Call, denominator: _Call, gathered: _Gathered) -> float:
    total = sum(gathered[denominator])
    if total == 0:
        return 0.0
    return sum(gathered[numerator]) / total
