"""Two ways to cut the same samples must give the same value. Each such equation rules out some rules."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keepstep._step.readings import LOSS, Digest, Path
from keepstep._step.rules import Rule, Tally

_SIGHT = 100  # times its tolerance, by which an equation's terms must differ to show anything


class Term(NamedTuple):
    values: dict[Path, Digest]
    tally: Tally


class Equation(NamedTuple):
    """In an exchange, each row keeps its position and each pass its shape, so the rounding cancels."""

    left: Sequence[Term]
    right: Sequence[Term]
    tolerance: float
    is_exchange: bool = False

    def error(self, path: Path, rule: Rule) -> float:
        """In tolerances. Infinite if the rule does not fit the values' shapes."""
        seen = [term.values.get(path) for term in (*self.left, *self.right)]
        if not any(seen):
            return 0.0
        found = [each for each in seen if each]
        if len(found) < len(seen):
            return math.inf
        lengths = [each.length for each in found]
        if rule.kind == "rows":
            total = [
                sum(n or 0 for n in side) for side in (lengths[: len(self.left)], lengths[len(self.left) :])
            ]
            if None in lengths or total[0] != total[1]:
                return math.inf
        elif len(set(lengths)) > 1:
            return math.inf
        if rule.kind == "fields" or (rule.kind == "rows" and not found[0].is_float):
            return 0.0  # rounding may change a prediction altogether
        numbers = [each.magnitude if rule.kind == "rows" else each.value for each in found]
        if len(set(map(repr, numbers))) == 1 and not math.isfinite(numbers[0]) and path != LOSS:
            return 0.0
        sides = numbers if rule.kind == "same" else self._combined(rule, numbers)
        if not all(map(math.isfinite, sides)):
            return math.inf
        scale = max(filter(math.isfinite, [*map(abs, sides), *(each.magnitude for each in found)]))
        return (max(sides) - min(sides)) / scale / self.tolerance if scale else 0.0

    def _combined(self, rule: Rule, numbers: list[float]) -> list[float]:
        sides = [(numbers[: len(self.left)], self.left), (numbers[len(self.left) :], self.right)]
        return [rule.combine(values, [term.tally for term in terms]) for values, terms in sides]

    def losses(self) -> list[float]:
        return [
            term.values[LOSS].value if LOSS in term.values else math.nan for term in (*self.left, *self.right)
        ]

    def is_sighted(self) -> bool:
        """Losses that are all alike, as DPO's are on its first step, fit any mean."""
        losses = list(filter(math.isfinite, self.losses()[: len(self.left)]))
        return len(losses) > 1 and max(losses) - min(losses) > _SIGHT * self.tolerance * max(map(abs, losses))


def disagreement(rules: Sequence[Rule], tallies: Sequence[Tally]) -> list[float]:
    """For each rule of a loss, by what fraction its factors for these parts differ from the first rule's."""
    first, found = rules[0].factors(tallies), []
    for rule in rules:
        gap = sum(abs(a - b) for a, b in zip(first, rule.factors(tallies), strict=True)) / sum(first)
        found.append(gap if math.isfinite(gap) else math.inf)
    return found


def is_constant(path: Path, rule: Rule, terms: Iterable[Term]) -> bool:
    """Among the terms that count. Such a value, as a perfect score, shows nothing of its rule."""
    return (
        len({term.values[path].value for term in terms if path in term.values and term.tally[rule.over]}) < 2
    )
