"""The check before a split. It runs the parts, and their halves, with no gradients. It can only refuse."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from keepstep._errors import BatchError
from keepstep._remedies.splitting.agreement import Agreement, Equation, Term, breaks_weighting
from keepstep._remedies.splitting.counts import Weights, possible_counts, tallies
from keepstep._remedies.splitting.cutting import Cutter, Piece, RowCutter
from keepstep._remedies.splitting.findings import (
    AT_ONE_SAMPLE,
    Findings,
    NoRoom,
    NotSplit,
    NotThisBatch,
    Ratios,
    Rules,
    Undeclared,
    moves_state,
)
from keepstep._remedies.splitting.known import Witness
from keepstep._remedies.splitting.outside import OutsideCheck, outside_place
from keepstep._remedies.splitting.ratios import possible_ratios
from keepstep._remedies.splitting.sizes import Size
from keepstep._remedies.splitting.tokens import Labels
from keepstep._report import listing, warn
from keepstep._step.probes import Probes, Reading
from keepstep._step.readings import LOSS, Path, name_of
from keepstep._step.rules import Rule
from keepstep._step.step import Microbatch

T = TypeVar("T")

_COUPLED = (
    "its parts do not add up to {}, as {}. Its rows depend on each other, or it is a mean over another count"
)
_NO_LABELS = 'weight="tokens" finds no labels in the batch. Name them with weight=TokenCount(field=...)'
_MORE_CUTS = 4


class Source(NamedTuple):
    """What says how a loss weights its rows."""

    says: str  # as in "as weight= declares"
    rule: Rule | None = None  # None if a probe must see which labels or which stock loss the step uses
    is_known: bool = False
    follows_logs: bool = False  # whether a scheduler may read a logged value


class Check:
    """All ranks run the same stages, so that a collective of the user's finds batches of one size."""

    def __init__(
        self,
        probes: Probes,
        findings: Findings,
        cutter: Cutter | RowCutter | None,
        weights: Weights,
        size: Size,
    ) -> None:
        """With no `cutter`, the rank only keeps in step. It may make the `size` smaller."""
        self._probes = probes
        self._step = probes.step
        self._findings = findings
        self._cutter = cutter if cutter and cutter.whole.samples > cutter.smallest else None
        self._weights = weights
        self._size = size
        self._counts: list[Hashable] = []
        self._equations: list[Equation] = []
        self._parts: list[Term] = []
        self._in_turn: list[Term] = []  # the same parts, each adding to what the last has left in the metrics
        self._readings: list[Reading] = []  # of one part's halves, and of that part
        self._ratios: Ratios = {}
        self._outside = OutsideCheck(probes, self._run)

    def of_training(self, sources: Sequence[Source]) -> None:
        """Fills in the findings by the first source that holds, or raises NotSplit. Collective."""
        refusals = []
        for source in sources:
            try:
                return self._of_source(source)
            except NotSplit as refusal:
                refusals.append(refusal)
        # That a loss is not known says least, if it is declared.
        reasons = [each for each, source in zip(refusals, sources, strict=True) if not source.is_known]
        raise (reasons or refusals)[0]

    def _of_source(self, source: Source) -> None:
        rule = source.rule or self._observe(source)
        try:
            agreement, rules = self._until_it_fits(partial(self._compare_cuts, rule, 1))
        except NoRoom:  # A check that does not fit has found nothing against the split.
            self._equations = []
            agreement = self._agreement(1)
            rules = {}
            self._outside.give_up()
        rounding = self._probes.rounding
        is_broken = any(breaks_weighting(each, rule, rounding) for each in self._equations)
        if self._probes.any(is_broken and not self._has_noise_left()):
            raise NotSplit(_COUPLED.format(rule, source.says))
        rules |= {path: [] for path in self._unsettled(agreement, rules) if path[0] in ("set", "added")}
        rules = {path: _by_likelihood(own, rule) for path, own in rules.items()}
        lacking = _without_rule(rules)
        state = [moves_state(self._name(path)) for path in lacking if path[0] == "set"]
        if reason := self._probes.first_of_all(next(iter(state), "")):
            raise NotSplit(reason)
        # A later batch may depend on such state. Only a declaration says that none does.
        unjoined = self._outside.unjoined
        if source.is_known:
            read_later = unjoined + self._read_later(lacking, source)
            if name := self._probes.first_of_all(next(iter(read_later), "")):
                raise Undeclared(moves_state(name))
        names = list(dict.fromkeys(self._name(path) for path in lacking if path[0] != "outputs")) + unjoined
        if names and not self._findings.rules:
            inexact = listing(names, 4)
            warn(f"The weights stay exact, but a split batch gives only its parts' values of: {inexact}.")
        self._conclude(rule, rules | {LOSS: [rule]})
        self._findings.is_known = source.is_known

    def _read_later(self, reported: list[Path], source: Source) -> list[str]:
        """Names those of the values that a later batch may depend on."""
        lists = self._probes.saver.places_of_lists()
        found = []
        for path in reported:
            if path[0] == "lists" and path[1] in lists:
                found.append(str(lists[path[1]]))
            elif path[0] == "logged" and source.follows_logs:
                found.append(self._name(path))
        return found

    def of_evaluation(self, promised: Rule | None) -> None:
        """Fills in the findings for this batch, or raises NotSplit. Collective.

        A loss is `promised` to follow a rule if the step is the trainer's own, whose rows are independent.
        """
        rule = promised or Rule("mean")
        try:
            # With the promise, a GPU's rounding must not end the run, as it could in a difference of scores.
            agreement, rules = self._until_it_fits(partial(self._compare_cuts, rule, 10 if promised else 1))
        except NoRoom:
            self._run(self._read_one_sample)
            if self._probes.any(promised is None and self._cutter):
                reason = f"only one sample fits, so no second cut can check it. {self._advice(1)}"
                raise NoRoom(reason) from None
            self._outside.give_up()
            self._conclude(rule, {})
            return
        reason = ""
        names = [*map(self._name, _without_rule(rules) + self._unsettled(agreement, rules))]
        for name in (names + self._outside.unjoined)[:1]:
            reason = f"{name} does not follow from its values for the parts. "
            reason += self._advice(self._limit())
        if reason := self._probes.first_of_all(reason):
            raise NotThisBatch(reason)
        self._conclude(rule, rules)

    def _compare_cuts(self, rule: Rule, slack: float) -> tuple[Agreement, Rules]:
        """The parts and their halves, and further cuts for as long as those leave a doubt."""
        self._run(partial(self._outside.watch, partial(self._read_halves, rule)))
        agreement = self._agreement(slack)
        rules = agreement.rules(self._findings.refuted)
        again: list[Reading] = []
        for turn in range(_MORE_CUTS):
            if not self._probes.any(self._is_in_doubt(agreement, rules, turn)):
                break
            self._run(partial(self._read_other_parts, rule, turn, again))
            rules = agreement.rules(self._findings.refuted)
        rules = self._with_joined_outside(agreement, rules, rule)
        for reading in again[:1]:
            # A value that differs from run to run, such as a time, has no exact form.
            first = self._parts[0].values
            unrepeatable = [path for path in rules if repr(reading.values.get(path)) != repr(first.get(path))]
            rules = {path: own for path, own in rules.items() if own or path not in unrepeatable}
        return agreement, rules

    def _with_joined_outside(self, agreement: Agreement, rules: Rules, rule: Rule) -> Rules:
        """Of the rules for places outside the model, it keeps those by which the parts will be joined."""
        outside = {path: place for path in rules if (place := outside_place(path))}
        rules = rules | {path: [] for path in self._unsettled(agreement, rules) if path in outside}
        self._ratios = possible_ratios(rules, self._equations)
        by_ratio = {path[1] for path in _without_rule(rules) if path[0] == "set"} & self._ratios.keys()
        rules = {path: own for path, own in rules.items() if not (path in outside and path[1] in by_ratio)}
        lacking = _without_rule(rules)
        # Only some parts set a dict's entry for one sample or one token.
        for part in self._parts:
            lacking += [path for path in outside if path[0] == "set" and path[:2] not in part.values]
        without_rule = {outside[path] for path in lacking if path in outside}
        self._outside.run(set(outside.values()), without_rule, partial(self._two_cuts, rule), agreement)
        unjoined = {path for path, place in outside.items() if not place.is_in(self._outside.joined)}
        return {path: own for path, own in rules.items() if path not in unjoined}

    def _two_cuts(self, rule: Rule) -> list[list[Microbatch]]:
        """The parts, and their halves."""
        if not self._cutter:
            return []
        pieces = self._cutter.pieces(self._limit())
        halves = [half for each in pieces for half in self._halves(each)]
        return [list(self._weighted(cut, rule, 1.0)) for cut in (pieces, halves)]

    def _is_in_doubt(self, agreement: Agreement, rules: Rules, turn: int) -> bool:
        if self._unsettled(agreement, rules):
            return True
        if self._step.is_training:  # Its rules are kept for later batches.
            return any(map(_may_be_running, rules.values()))
        # Until earlier batches have refuted most rules, one may fit by chance.
        is_early = self._findings.weighting is None
        if turn == 0:
            return is_early or bool(_without_rule(rules))
        return is_early and agreement.has_a_score()

    def _unsettled(self, agreement: Agreement, rules: Rules) -> list[Path]:
        return [path for path, own in rules.items() if not agreement.is_settled(path, own, self._parts)]

    def _advice(self, samples: int) -> str:
        return f"Set {self._step.spec.splitting.batch_size_option} to {samples}"

    def _name(self, path: Path) -> str:
        return name_of(path, self._probes.labels)

    def _run(self, stage: Callable[[], None]) -> None:
        failure = self._probes.run(stage)
        if failure is None:
            return
        if isinstance(failure.fatal, BatchError):  # as from the user's `weight=`
            raise failure.fatal
        if failure.fatal:
            text = self._probes.first_of_all(f"{type(failure.fatal).__name__}: {failure.fatal}")
            raise NotSplit(f"the step fails on a part of the batch, with {text.splitlines()[0]:.200}")
        raise NoRoom(AT_ONE_SAMPLE)

    def _observe(self, source: Source) -> Rule:
        """The labels that the step counts, or the rule of the stock loss that it returns."""
        found: list[Rule | str] = []
        try:
            self._run(partial(self._read_observed, source, 2, found))
        except NoRoom:
            self._run(partial(self._read_observed, source, 1, found))
        everyones = [each for own in self._probes.ranks.gather(found[-1:]) for each in own]
        for each in everyones:
            if isinstance(each, str):
                raise Undeclared(each)
        if not everyones:
            raise NotThisBatch("the batch has only one sample")
        assert isinstance(everyones[0], Rule)
        return everyones[0]

    def _read_observed(self, source: Source, units: int, found: list[Rule | str]) -> None:
        if not self._cutter:
            return
        batch = self._cutter.ends(units * self._cutter.smallest)[0].batch
        if source.is_known:
            witness = Witness(batch)
            self._read_under(
                witness.watching(self._step, self._probes.saver.modules, self._probes.passes), batch
            )
            found.append(witness.rules[0] if witness.rules else witness.reason)
        else:
            labels = Labels(batch)
            self._read_under(labels, batch)
            count = labels.count()
            found.append(Rule("mean", count) if count else _NO_LABELS)

    def _read_under(self, watching: AbstractContextManager[Any], batch: Any) -> None:
        self._probes.read_in_turn([Microbatch(batch)], has_noise=True, around=watching)

    def _read_one_sample(self) -> None:
        if self._cutter:
            self._probes.read(self._cutter.ends(1)[0].batch, has_noise=True)

    def _limit(self) -> int:
        """The samples of a part that is checked, which must have two halves."""
        assert self._cutter is not None
        return max(self._size.for_batch(self._cutter.whole.samples) or 1, 2 * self._cutter.smallest)

    def _until_it_fits(self, read: Callable[[], T]) -> T:
        """A part that does not fit with no gradients would fail anyway, so the size is halved at once."""
        size = self._size
        own = [self._cutter.whole.samples, self._cutter.smallest] if self._cutter else [0, 1]
        largest, smallest = max(self._probes.ranks.exchange(own))
        while True:
            try:
                return read()
            except NoRoom:
                samples = size.for_batch(largest) or 1
                size.batch = max(size.batch, largest)
                if samples <= 2 * smallest:
                    size.value = smallest
                    raise
                size.value = -(-samples // 2)

    def _halves(self, piece: Piece) -> list[Piece]:
        assert self._cutter is not None
        return self._cutter.pieces(-(-piece.samples // 2), of=piece)

    def _read_halves(self, rule: Rule) -> None:
        self._equations = []
        self._parts = []
        if not self._cutter:
            return
        counts = [rule.over, *possible_counts(self._cutter.whole.batch, self._weights)]
        self._counts = list(dict.fromkeys(counts))
        pieces = self._cutter.pieces(self._limit())
        for piece, part in zip(pieces, self._weighted(pieces, rule, 1.0), strict=True):
            halves = self._halves(piece)
            readings = []
            if len(halves) > 1:
                readings = self._probes.read_in_turn(list(self._weighted(halves, rule, part.weight)))
            readings += self._probes.read_in_turn([part])
            self._parts += self._terms([piece], readings[-1:])
            if len(halves) > 1:
                self._equations.append(Equation(self._terms(halves, readings[:-1]), self._parts[-1:]))
                self._readings = readings

    def _read_other_parts(self, rule: Rule, turn: int, again: list[Reading]) -> None:
        if not (self._cutter and self._equations):
            return
        if not again:
            self._in_turn = self._read_cut(self._cutter.pieces(self._limit()), rule, again)
        other = self._read_cut(self._cutter.other_pieces(self._limit(), turn), rule, [])
        self._equations.append(Equation(other, self._in_turn, is_in_order=False))

    def _read_cut(self, pieces: list[Piece], rule: Rule, readings: list[Reading]) -> list[Term]:
        readings += self._probes.read_in_turn(list(self._weighted(pieces, rule, 1.0)))
        return self._terms(pieces, readings)

    def _weighted(self, pieces: list[Piece], rule: Rule, weight: float) -> Iterator[Microbatch]:
        factors = rule.factors(tallies(pieces, [rule.over], self._weights))
        for piece, factor in zip(pieces, factors, strict=True):
            yield Microbatch(piece.batch, samples=piece.samples, weight=weight * factor or 1.0)

    def _terms(self, pieces: list[Piece], readings: list[Reading]) -> list[Term]:
        counted = tallies(pieces, self._counts, self._weights)
        return [Term(each.values, tally) for each, tally in zip(readings, counted, strict=True)]

    def _agreement(self, slack: float) -> Agreement:
        probes = self._probes
        may_flip = probes.rounding > 1e-4 or probes.has_noise_left
        agreement = Agreement(
            self._counts, slack * probes.rounding, may_flip, self._step.spec.splitting.padded_outputs
        )
        agreement.equations = self._equations
        return agreement

    def _generators_by_row(self) -> set[str]:
        """Those that have drawn more for a part than for its half."""
        if not self._readings:
            return set()
        return self._readings[0].random.differences(self._readings[-1].random)

    def _has_noise_left(self) -> bool:
        return self._probes.has_noise_left or not self._generators_by_row().isdisjoint({"python", "numpy"})

    def _conclude(self, rule: Rule, rules: Rules) -> None:
        findings = self._findings
        findings.weighting = rule
        findings.rules = rules
        findings.joined = self._outside.joined
        findings.ratios = self._ratios
        findings.running_on = self._outside.running_on
        findings.generators = set()
        if self._equations:
            on_host = {"python", "numpy"} if self._probes.has_noise_on_host else {"python", "numpy", "torch"}
            findings.generators = on_host - self._generators_by_row()


def _by_likelihood(rules: list[Rule], of_loss: Rule) -> list[Rule]:
    """A value that could be a mean over several counts is most likely one over the loss's."""
    if rules and rules[0].kind == of_loss.kind:
        return sorted(rules, key=lambda each: each != of_loss)
    return rules


def _may_be_running(rules: list[Rule]) -> bool:
    """A running metric that happens to rise from part to part looks like a maximum."""
    return Rule("last") in rules and rules[0].kind in ("max", "min")


def _without_rule(rules: Rules) -> list[Path]:
    """An attribute needs one for its new value, or for what was added to it."""
    found = [path for path, own in rules.items() if not own and path[0] != "added"]
    return [path for path in found if not (path[0] == "set" and rules.get(("added", path[1])))]
