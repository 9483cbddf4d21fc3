"""Probes the parts of a batch, their halves and other cuts, to find the rules that the values follow."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from keepstep._remedies.splitting.agreement import Agreement, Equation, Term, breaks_weighting
from keepstep._remedies.splitting.counts import Weights, possible_counts, tallies
from keepstep._remedies.splitting.cutting import Cutter, Piece, RowCutter
from keepstep._remedies.splitting.history import CheckHistory, Ratios, Rules, SplitRules
from keepstep._remedies.splitting.obstacles import Obstacle, run_probes
from keepstep._remedies.splitting.outside import OutsideCheck, outside_place
from keepstep._remedies.splitting.ratios import possible_ratios
from keepstep._remedies.splitting.sizes import Size, half_of
from keepstep._step.pass_values import Path, name_of
from keepstep._step.probes import ProbeResult, Probes
from keepstep._step.rules import Rule
from keepstep._step.step import Microbatch

_MORE_CUTS = 4


class Comparison(NamedTuple):
    """The rules that fit every cut that was probed. A value with none has an empty list."""

    rules: Rules
    # These values have several rules left, which would give the batch different values.
    unsettled: list[Path]


class CutComparer:
    """All ranks run the same stages, so that a collective of the user's finds batches of one size."""

    def __init__(
        self,
        probes: Probes,
        history: CheckHistory,
        cutter: Cutter | RowCutter | None,
        weights: Weights,
        size: Size,
    ) -> None:
        self.probes = probes
        self.history = history
        # It is None on a rank with nothing to cut, which only keeps in step.
        self.cutter: Cutter | RowCutter | None = None
        if cutter and cutter.whole.samples > cutter.smallest:
            self.cutter = cutter
        # The size at which the probes have fitted so far.
        self.size = size
        self.outside = OutsideCheck(probes)
        self._weights = weights
        self._counts: list[Hashable] = []
        self._equations: list[Equation] = []
        self._parts: list[Term] = []
        # These are the same parts, but each has added to what the last has left in the metrics.
        self._parts_in_turn: list[Term] = []
        # The results for the halves of one part, and then for that part.
        self._halves_and_part: list[ProbeResult] = []
        self._ratios: Ratios = {}

    def compare(self, rule: Rule, slack: float) -> Comparison | Obstacle:
        """Weights the losses by `rule`, and allows `slack` times the usual rounding. Collective.

        A part that does not fit with no gradients would fail anyway, so the size is then halved at once.
        """
        own = [0, 1]
        if self.cutter:
            own = [self.cutter.whole.samples, self.cutter.smallest]
        largest, smallest = max(self.probes.ranks.exchange(own))
        while True:
            found = self._compare_at_size(rule, slack)
            if not (isinstance(found, Obstacle) and found.is_lack_of_memory):
                return found
            samples = self.size.for_batch(largest) or 1
            batch = max(self.size.batch, largest)
            if samples <= 2 * smallest:
                self.size = replace(self.size, value=smallest, batch=batch)
                return found
            self.size = replace(self.size, value=half_of(samples), batch=batch)

    def give_up(self) -> Comparison:
        """Forgets a comparison that has not fitted in memory, and returns an empty one."""
        self._equations = []
        self.outside.give_up()
        return Comparison({}, [])

    def refutes(self, rule: Rule) -> bool:
        """Tells whether this rank's losses plainly do not add up, with no noise to explain it."""
        if not any(breaks_weighting(each, rule, self.probes.rounding) for each in self._equations):
            return False
        return not self.probes.has_noise_left and self._generators_by_row().isdisjoint({"python", "numpy"})

    def split_rules(self, weighting: Rule, rules: Rules) -> SplitRules:
        """Completes the rules that a check has accepted with what else the probes have shown."""
        generators: set[str] = set()
        if self._equations:
            generators = {"python", "numpy"}
            if not self.probes.has_noise_on_host:
                generators.add("torch")
            generators -= self._generators_by_row()
        return SplitRules(
            weighting, rules, self._ratios, self.outside.joined, self.outside.running_on, generators
        )

    def limit(self) -> int:
        """Returns the most samples in a part that is probed, which must have two halves."""
        assert self.cutter is not None
        return max(self.size.for_batch(self.cutter.whole.samples) or 1, 2 * self.cutter.smallest)

    def name_of(self, path: Path) -> str:
        return name_of(path, self.probes.labels)

    def _compare_at_size(self, rule: Rule, slack: float) -> Comparison | Obstacle:
        """Probes the parts and their halves, and further cuts for as long as those leave a doubt."""
        probes = self.probes
        if obstacle := run_probes(probes, partial(self.outside.watch, partial(self._probe_halves, rule))):
            return obstacle
        agreement = Agreement(
            self._equations,
            self._counts,
            rounding=slack * probes.rounding,
            may_flip=probes.rounding > 1e-4 or probes.has_noise_left,
            padded=probes.step.spec.splitting.padded_outputs,
        )
        rules = agreement.rules(self.history.refuted)
        second_run: list[ProbeResult] = []
        for turn in range(_MORE_CUTS):
            if not probes.ranks.any(self._is_in_doubt(agreement, rules, turn)):
                break
            if obstacle := run_probes(probes, partial(self._probe_other_cut, rule, turn, second_run)):
                return obstacle
            rules = agreement.rules(self.history.refuted)

        with_outside = self._with_joined_outside(agreement, rules, rule)
        if isinstance(with_outside, Obstacle):
            return with_outside
        rules = with_outside
        if second_run:
            rules = self._without_unrepeatable(rules, second_run[0])
        return Comparison(rules, self._unsettled(agreement, rules))

    def _without_unrepeatable(self, rules: Rules, again: ProbeResult) -> Rules:
        """A value that differs from run to run, such as a time, has no exact form and needs no rule."""
        first = self._parts[0].values
        return {
            path: own
            for path, own in rules.items()
            if own or repr(again.values.get(path)) == repr(first.get(path))
        }

    def _with_joined_outside(self, agreement: Agreement, rules: Rules, rule: Rule) -> Rules | Obstacle:
        """Of the rules for places outside the model, it keeps those by which the parts will be joined."""
        outside = {}
        for path in rules:
            if place := outside_place(path):
                outside[path] = place
        rules = rules | {path: [] for path in self._unsettled(agreement, rules) if path in outside}
        self._ratios = possible_ratios(rules, self._equations)
        by_ratio = {path[1] for path in without_rule(rules) if path[0] == "set"} & self._ratios.keys()
        rules = {path: own for path, own in rules.items() if not (path in outside and path[1] in by_ratio)}
        lacking = without_rule(rules)
        # Only some parts set a dict's entry for one sample or one token.
        for part in self._parts:
            lacking += [path for path in outside if path[0] == "set" and path[:2] not in part.values]
        lacking_places = {outside[path] for path in lacking if path in outside}
        cuts = partial(self._parts_and_halves, rule)
        if obstacle := self.outside.run(set(outside.values()), lacking_places, cuts, agreement):
            return obstacle
        unjoined = {path for path, place in outside.items() if not place.is_in(self.outside.joined)}
        return {path: own for path, own in rules.items() if path not in unjoined}

    def _parts_and_halves(self, rule: Rule) -> list[list[Microbatch]]:
        if not self.cutter:
            return []
        pieces = self.cutter.pieces(self.limit())
        halves = [half for each in pieces for half in self._halves(each)]
        return [self._weighted(pieces, rule), self._weighted(halves, rule)]

    def _is_in_doubt(self, agreement: Agreement, rules: Rules, turn: int) -> bool:
        """Tells whether one more cut could change this rank's rules."""
        if self._unsettled(agreement, rules):
            return True
        # The rules of training are kept for later batches, which a lucky one would not fit.
        if self.probes.step.is_training:
            return any(_may_be_running(own) for own in rules.values())
        # Until earlier batches have refuted most rules, one may fit by chance.
        is_early = self.history.passed is None
        if turn == 0:
            return is_early or bool(without_rule(rules))
        return is_early and agreement.has_a_score()

    def _unsettled(self, agreement: Agreement, rules: Rules) -> list[Path]:
        return [path for path, own in rules.items() if not agreement.is_settled(path, own, self._parts)]

    def _halves(self, piece: Piece) -> list[Piece]:
        assert self.cutter is not None
        return self.cutter.pieces(half_of(piece.samples), of=piece)

    def _probe_halves(self, rule: Rule) -> None:
        """Each part gives one equation: its halves must add up to it."""
        self._equations = []
        self._parts = []
        if not self.cutter:
            return
        counts = [rule.over, *possible_counts(self.cutter.whole.batch, self._weights)]
        self._counts = list(dict.fromkeys(counts))
        pieces = self.cutter.pieces(self.limit())
        for piece, microbatch in zip(pieces, self._weighted(pieces, rule), strict=True):
            halves = self._halves(piece)
            results = []
            if len(halves) > 1:
                results = self.probes.read_in_turn(self._weighted(halves, rule, microbatch.weight))
            results += self.probes.read_in_turn([microbatch])
            self._parts += self._terms([piece], results[-1:])
            if len(halves) > 1:
                self._equations.append(Equation(self._terms(halves, results[:-1]), self._parts[-1:]))
                self._halves_and_part = results

    def _probe_other_cut(self, rule: Rule, turn: int, second_run: list[ProbeResult]) -> None:
        """Adds an equation for another cut of the whole batch. The first call fills in `second_run`."""
        if not (self.cutter and self._equations):
            return
        if not second_run:
            pieces = self.cutter.pieces(self.limit())
            second_run += self.probes.read_in_turn(self._weighted(pieces, rule))
            self._parts_in_turn = self._terms(pieces, second_run)
        pieces = self.cutter.other_pieces(self.limit(), turn)
        other = self._terms(pieces, self.probes.read_in_turn(self._weighted(pieces, rule)))
        self._equations.append(Equation(other, self._parts_in_turn, is_in_order=False))

    def _weighted(self, pieces: list[Piece], rule: Rule, weight: float = 1.0) -> list[Microbatch]:
        """Gives each piece its share of `weight`. A step may divide by that, so it is never zero."""
        factors = rule.factors(tallies(pieces, [rule.over], self._weights))
        return [
            Microbatch(piece.batch, samples=piece.samples, weight=weight * factor or 1.0)
            for piece, factor in zip(pieces, factors, strict=True)
        ]

    def _terms(self, pieces: list[Piece], results: list[ProbeResult]) -> list[Term]:
        counted = tallies(pieces, self._counts, self._weights)
        return [Term(each.values, tally) for each, tally in zip(results, counted, strict=True)]

    def _generators_by_row(self) -> set[str]:
        """Names those that have drawn more for a part than for its half."""
        if not self._halves_and_part:
            return set()
        return self._halves_and_part[0].random.differences(self._halves_and_part[-1].random)


def _may_be_running(rules: list[Rule]) -> bool:
    """A running metric that happens to rise from part to part looks like a maximum."""
    return Rule("last") in rules and rules[0].kind in ("max", "min")


def without_rule(rules: Rules) -> list[Path]:
    """An attribute needs a rule either for its new value or for what was added to it."""
    found = [path for path, own in rules.items() if not own and path[0] != "added"]
    return [path for path in found if not (path[0] == "set" and rules.get(("added", path[1])))]
