"""How a batch's value follows from the values of its parts."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from keepstep._step.pass_values import Digest, Path

SAMPLES = "samples"
# How many samples a part has, how many labels, and so on.
Tally = Mapping[Hashable, float]


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A microbatch with no weight has a mean of 0/0, and is left out."""
    total = sum(weights)
    terms = [value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight]
    if not terms:
        return values[-1]
    return sum(terms[1:], terms[0])


class Rule(NamedTuple):
    """One way in which a batch's value may follow from its parts'. These are the kinds:

    mean, sum, max, min
    exp, root: of a mean, such as a perplexity or a root mean square error
    total: a mean times the number of samples
    last: the last part's value is the batch's, as that of a constant or of a running metric is
    first: the first part's is, as that of an attribute which keeps the batch's first row
    rows: a tensor or a list with rows for each sample
    fields: a list whose items have rules of their own
    """

    kind: str
    # What a mean counts. It is a key of each part's tally.
    over: Hashable = SAMPLES

    def __str__(self) -> str:
        if self.kind == "mean":
            return f"a mean over {getattr(self.over, '__name__', self.over)}"
        return f"a {self.kind}"

    def combine(self, values: Sequence[Any], tallies: Sequence[Tally]) -> Any:
        """Returns the batch's value. The parts' values are numbers, or tensors of one shape."""
        if self.kind in ("sum", "rows"):
            return sum(values[1:], values[0])
        is_tensor = isinstance(values[0], torch.Tensor)
        if self.kind == "max":
            if is_tensor:
                return functools.reduce(torch.maximum, values)
            return max(values)
        if self.kind == "min":
            if is_tensor:
                return functools.reduce(torch.minimum, values)
            return min(values)
        if self.kind in ("last", "fields"):
            return values[-1]
        if self.kind == "first":
            return values[0]
        weights = [tally[self.over] for tally in tallies]
        if self.kind == "exp":
            return math.prod(v ** (w / sum(weights)) for v, w in zip(values, weights, strict=True) if w)
        if self.kind == "root":
            return weighted_mean([value * value for value in values], weights) ** 0.5
        if self.kind == "total":
            samples = [tally[SAMPLES] for tally in tallies]
            means = [value / count for value, count in zip(values, samples, strict=True)]
            return weighted_mean(means, weights) * sum(samples)
        return weighted_mean(values, weights)

    def factors(self, tallies: Sequence[Tally]) -> list[float]:
        """Returns what each part's loss is multiplied by. The rule must be a mean or a sum."""
        if self.kind == "sum":
            return [1.0] * len(tallies)
        weights = [tally[self.over] for tally in tallies]
        if not any(weights):
            weights = [tally[SAMPLES] for tally in tallies]
        return [weight / sum(weights) for weight in weights]


def is_score(value: float) -> bool:
    """Whether it is a ratio of two small counts, or that in percent."""
    if math.isnan(value):
        return True
    shares = [each for each in (value, value / 100) if 0 <= each <= 1]
    return any(abs(each - Fraction(each).limit_denominator(64)) < 1e-7 for each in shares)


def possible_rules(
    path: Path, seen: Sequence[Digest], counts: Sequence[Hashable], has_metrics: bool
) -> list[Rule]:
    """Returns the likeliest first. If the step `has_metrics`, the value may be a running metric's."""
    first = seen[0]
    if first.kind == "object":
        return []
    if first.kind == "text":
        return [Rule("last")]
    if first.kind == "list":
        return [Rule("rows"), Rule("fields")]
    # A metric takes the maximum or the minimum of the parts' values itself.
    if path[0] == "extremes":
        return [Rule(path[1][-1])]
    means = [Rule("mean", count) for count in counts if first.kind == "float"]
    found = [*means, Rule("sum")]
    if path[0] in ("sums", "added"):
        found = [Rule("sum"), *means]
    if first.shape and path[0] == "set":
        return [Rule("rows"), *found, Rule("last"), Rule("first")]
    if first.shape:
        return [Rule("rows"), *found, Rule("last")]
    if first.kind == "float" and all(is_score(each.value) for each in seen):
        # A score of a few samples is often at its best or its worst, and then follows any other rule too.
        found += [rule._replace(kind="total") for rule in means]
        if has_metrics:
            found.append(Rule("last"))
        return found
    kinds = ["total"]
    if not any(each.value < 0 for each in seen):
        kinds += ["exp", "root"]
    others = [rule._replace(kind=kind) for kind in kinds for rule in means]
    return [*found, *others, Rule("max"), Rule("min"), Rule("last")]


class Part(NamedTuple):
    """What is known of a microbatch that keepstep has cut."""

    # The rules that the check has not refuted, for each of the step's values.
    rules: Mapping[Path, Sequence[Rule]]
    tally: Tally
    # Its place among the parts that make up one pass of a run with enough memory.
    is_first: bool
    is_last: bool
