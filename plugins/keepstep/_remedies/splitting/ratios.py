"""Values outside the model that are the ratio of two totals beside them, as a meter's mean is."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import SupportsFloat

from keepstep._remedies.splitting.agreement import Equation, Term
from keepstep._remedies.splitting.history import Ratios, Rules
from keepstep._remedies.splitting.outside import outside_place
from keepstep._step.state.model.attributes import Key


def holds(key: Key, pair: tuple[Key, Key], values: Mapping[Key, SupportsFloat]) -> bool:
    """Tells whether the value at `key` is the ratio of the pair's, to the rounding of float32."""
    if not all(each in values for each in (key, *pair)):
        return False
    value, numerator, denominator = (float(values[each]) for each in (key, *pair))
    return bool(denominator) and math.isclose(value, numerator / denominator, rel_tol=1e-6)


def _numbers_set_in(term: Term, kinds: tuple[str, ...]) -> dict[Key, float]:
    found = {}
    for path, digest in term.values.items():
        if path[0] == "set" and len(path) == 2 and digest.kind in kinds and not digest.shape:
            found[path[1]] = digest.value
    return found


def possible_ratios(rules: Rules, equations: Sequence[Equation]) -> Ratios:
    """Returns those that hold in every probe. For a new meter several may, so each part is tested too."""
    if not equations:
        return {}
    terms = [term for each in equations for term in (*each.left, *each.right)]
    numbers = [_numbers_set_in(term, ("float", "integer")) for term in terms]
    totals: dict[object, list[Key]] = defaultdict(list)
    for path, own in rules.items():
        if path[0] == "added" and own and (place := outside_place(path)):
            totals[place[:-1]].append(path[1])
    found: Ratios = {}
    for key in _numbers_set_in(terms[0], ("float",)):
        if place := outside_place(("set", key)):
            pairs = permutations((each for each in totals[place[:-1]] if each != key), 2)
            found[key] = [pair for pair in pairs if all(holds(key, pair, each) for each in numbers)]
    return {key: pairs for key, pairs in found.items() if pairs}
