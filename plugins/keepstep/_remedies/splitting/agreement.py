"""Two cuts of the same samples must give the same value. Each such equation rules out some rules."""

import math
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from keepstep._remedies.splitting.history import Rules
from keepstep._step.pass_values import FLIPS, LOSS, Digest, Path
from keepstep._step.rules import Rule, Tally, is_score, possible_rules


class Term(NamedTuple):
    """What one probe has given, and how much of the batch it has run on."""

    values: dict[Path, Digest]
    tally: Tally


class Equation(NamedTuple):
    """Two cuts of the same samples."""

    left: Sequence[Term]
    right: Sequence[Term]
    # Whether both sides have the rows in the same order.
    is_in_order: bool = True

    def digests(self, path: Path) -> list[Digest | None]:
        return [term.values.get(path) for term in (*self.left, *self.right)]

    def sides(self, path: Path, rule: Rule) -> tuple[float, float]:
        return combined(path, rule, self.left), combined(path, rule, self.right)


def combined(path: Path, rule: Rule, terms: Sequence[Term]) -> float:
    """Returns the value that the rule gives for these terms together."""
    values = [term.values[path].value for term in terms]
    if rule.kind in ("max", "min") and any(map(math.isnan, values)):
        return math.nan
    try:
        return float(rule.combine(values, [term.tally for term in terms]))
    except (ArithmeticError, TypeError):
        # The root of a negative number is one such case.
        return math.inf


def breaks_weighting(equation: Equation, rule: Rule, rounding: float) -> bool:
    """Tells whether the parts' losses plainly do not add up. A loss that is not finite shows nothing."""
    if None in equation.digests(LOSS):
        return any(equation.digests(LOSS))
    left, right = equation.sides(LOSS, rule)
    if not (math.isfinite(left) and math.isfinite(right)):
        return False
    losses = [abs(each.value) for each in equation.digests(LOSS) if each and math.isfinite(each.value)]
    # The terms of a loss may cancel out, and then their own rounding is all that is left.
    return abs(left - right) > rounding * (10 * max(losses) + 1)


class Agreement:
    """Finds the rules that fit all equations, for each of the step's values but its loss."""

    def __init__(
        self,
        equations: Sequence[Equation],
        counts: Sequence[Hashable],
        rounding: float,
        may_flip: bool,
        padded: Container[Path],
    ) -> None:
        """If it `may_flip`, rounding or noise can change a prediction. The `padded` values may be ragged."""
        # The caller adds to them as it probes further cuts.
        self.equations = equations
        self._counts = counts
        self.rounding = rounding
        self.may_flip = may_flip
        self._padded = padded

    def _seen(self) -> dict[Path, list[Digest]]:
        found: dict[Path, list[Digest]] = {}
        for equation in self.equations:
            for term in (*equation.left, *equation.right):
                for path, digest in term.values.items():
                    found.setdefault(path, []).append(digest)
        return found

    def _fill_in_zeros(self) -> None:
        """A part that has left a total as it was has added zero, as one with no correct prediction has."""
        terms = [term for equation in self.equations for term in (*equation.left, *equation.right)]
        for path, (digest, *_) in self._seen().items():
            if path[0] != "added":
                continue
            zero = digest._replace(value=0.0, magnitude=0.0, rows=[0.0] * len(digest.rows), is_whole=True)
            for term in terms:
                if ("set", *path[1:]) not in term.values:
                    term.values.setdefault(path, zero)

    def rules(self, refuted: dict[Path, set[Rule]]) -> Rules:
        """Returns the rules that still fit, and adds the others to `refuted`. A list's rows need none."""
        found: Rules = {}
        self._fill_in_zeros()
        every = self._seen()
        has_metrics = any(path[0] == "sums" for path in every)
        for path, seen in sorted(every.items(), key=lambda item: len(item[0])):
            outer = (found.get(path[:length], [])[:1] for length in range(1, len(path)))
            if path != LOSS and [Rule("rows")] not in outer:
                found[path] = self._fitting(path, seen, refuted[path], has_metrics)
        return found

    def _fitting(self, path: Path, seen: list[Digest], refuted: set[Rule], has_metrics: bool) -> list[Rule]:
        """Returns the rules that fit one value, with the likeliest first."""
        possible = [
            rule for rule in possible_rules(path, seen, self._counts, has_metrics) if rule not in refuted
        ]
        errors = {
            rule: max(self._error(each, path, rule, seen) for each in self.equations) for rule in possible
        }
        exact = [rule for rule in possible if errors[rule] <= 1]
        but_for_flips = [rule for rule in possible if errors[rule] > 1 and self._has_flipped(path, rule)]
        refuted.update(set(possible) - {*exact, *but_for_flips})
        if not exact:
            return but_for_flips[:1]
        # In half precision several counts may fit, and then one that fits clearly better goes first.
        best = min(errors[rule] for rule in exact if rule.kind == exact[0].kind)
        return sorted(exact, key=lambda rule: errors[rule] > best + 0.4)

    def _error(self, equation: Equation, path: Path, rule: Rule, seen: list[Digest]) -> float:
        """Returns the error in tolerances. It is infinite if the rule does not fit the values' shapes."""
        digests = [each for each in equation.digests(path) if each]
        if not digests:
            return 0.0
        if len(digests) < len(equation.digests(path)) or len({each.kind == "text" for each in seen}) > 1:
            return math.inf
        if rule.kind == "rows":
            return self._error_of_rows(equation, path, seen)
        if len({each.shape for each in seen}) > 1:
            return math.inf
        if rule.kind == "fields" or (rule.kind == "first" and not equation.is_in_order):
            return 0.0
        if digests[0].kind == "text":
            return _all_or_nothing(len({each.value for each in seen}) == 1)
        if not all(_can_be_counted(term, path, rule) for term in (*equation.left, *equation.right)):
            return math.inf
        left, right = equation.sides(path, rule)
        if not (math.isfinite(left) and math.isfinite(right)):
            return _all_or_nothing(repr(left) == repr(right))
        if digests[0].kind == "integer":
            return abs(left - right) / (1e-9 * max(1, abs(right)))
        return self._in_tolerances(left, right, seen)

    def _in_tolerances(self, a: float, b: float, seen: list[Digest]) -> float:
        scale = max(abs(a), abs(b), *(each.magnitude for each in seen if math.isfinite(each.magnitude)))
        if not scale:
            return 0.0
        return abs(a - b) / scale / self.rounding

    def _error_of_rows(self, equation: Equation, path: Path, seen: list[Digest]) -> float:
        """Both sides must have the same rows, which are compared by their magnitudes."""
        left = [term.values[path] for term in equation.left]
        right = [term.values[path] for term in equation.right]
        if not all(each.shape for each in seen):
            return math.inf
        if sum(each.shape[0] for each in left) != sum(each.shape[0] for each in right):
            return math.inf
        if path in self._padded:
            return 0.0
        # Nothing tells with what the whole batch would have padded rows of different lengths.
        if len({each.shape[1:] for each in seen}) > 1:
            return math.inf
        if not equation.is_in_order or (seen[0].kind == "integer" and self.may_flip):
            return 0.0
        left_rows = [row for each in left for row in each.rows]
        right_rows = [row for each in right for row in each.rows]
        gap = max((abs(a - b) for a, b in zip(left_rows, right_rows, strict=True)), default=0)
        if not gap:
            return 0.0
        return gap / max(row for each in seen for row in each.rows) / (10 * self.rounding)

    def _has_flipped(self, path: Path, rule: Rule) -> bool:
        """Tells whether the value counts predictions, as an accuracy does, and very few have changed."""
        if not self.may_flip or rule.kind not in ("mean", "sum"):
            return False
        halves = [each for each in self.equations if each.is_in_order]
        others = [[each] for each in self.equations if not each.is_in_order]
        return all(_differ_by_flips(cut, path, rule) for cut in (halves, *others))

    def has_a_score(self) -> bool:
        """Tells whether a value is a ratio of small counts, which may fit a rule by chance."""
        scalars = [seen for seen in self._seen().values() if seen[0].kind == "float" and not seen[0].shape]
        values = [{each.value for each in seen} for seen in scalars]
        return any(len(own) > 1 and all(map(is_score, own)) for own in values)

    def is_settled(self, path: Path, rules: Sequence[Rule], parts: Sequence[Term]) -> bool:
        """Tells whether all these rules give the batch the same value."""
        if len(rules) < 2 or rules[0].kind == "rows" or not all(path in each.values for each in parts):
            return True
        first, *others = (combined(path, rule, parts) for rule in rules)
        if not math.isfinite(first):
            return True
        seen = [each.values[path] for each in parts]
        return all(self._in_tolerances(first, other, seen) <= 2 for other in others)


def _all_or_nothing(fits: bool) -> float:
    if fits:
        return 0.0
    return math.inf


def _can_be_counted(term: Term, path: Path, rule: Rule) -> bool:
    """A mean over nothing is NaN, or zero if its divisor is clamped."""
    count = term.tally[rule.over]
    value = term.values[path].value
    return count > 0 or (count == 0 and (math.isnan(value) or value == (rule.kind == "exp")))


def _differ_by_flips(equations: Sequence[Equation], path: Path, rule: Rule) -> bool:
    """The equations are those of one cut of the whole batch."""
    flips = 0.0
    total = 0.0
    for equation in equations:
        terms = (*equation.left, *equation.right)
        if not all(path in term.values and _is_a_count(term, path, rule) for term in terms):
            return False
        if len({term.values[path].shape for term in terms}) > 1:
            return False
        left, right = equation.sides(path, rule)
        count = sum(term.tally[rule.over] for term in equation.right)
        if rule.kind == "mean":
            flips += abs(left - right) * count
            total += count
        else:
            flips += abs(left - right)
            total += max(count, abs(right))
    return flips <= 1.01 + FLIPS * total


def _is_a_count(term: Term, path: Path, rule: Rule) -> bool:
    """Tells whether the value is a whole number, or the mean of whole numbers."""
    digest = term.values[path]
    if rule.kind == "sum":
        return digest.is_whole
    count = digest.value * term.tally[rule.over]
    return not term.tally[rule.over] or (math.isfinite(count) and abs(count - round(count)) < 0.01)
