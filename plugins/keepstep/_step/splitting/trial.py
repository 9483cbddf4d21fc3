"""One rank's probes of one way to cut a batch, and the rules that they leave standing."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from keepstep._step.attributes import Key
from keepstep._step.probes import Habits, MakeBatch, Probes, Reading
from keepstep._step.readings import LOSS, Digest, Path
from keepstep._step.rules import Rule, Tally, possible_rules
from keepstep._step.splitting.counts import by_row, possible_counts, tallies
from keepstep._step.splitting.cutting import Cutter, Piece, RowCutter
from keepstep._step.splitting.equations import Equation, Term, disagreement
from keepstep._step.splitting.sizes import Size

_PAIRS = 3  # the most that are tried
_NEIGHBOURS = 16  # the pairs to choose from, if a `split` function cuts them
# Of one sum in float32. A value that is only reported may be a little further off.
_TOLERANCE = {True: 1e-6, False: 1e-5}


def _doubled(cutter: RowCutter, unit: int) -> Any:
    return cutter.take([unit, unit]).batch


class Trial:
    """Its methods that probe are stages for `Probes.run`. With no `cutter`, the rank only keeps in step."""

    def __init__(
        self,
        probes: Probes,
        cutter: Cutter | RowCutter | None,
        weight: Callable[[Any], Any] | None,
        is_training: bool,
    ) -> None:
        self._probes, self._weight, self._is_training = probes, weight, is_training
        self.cutter = cutter if cutter and cutter.whole.samples >= 2 * cutter.smallest else None
        self.equations: list[Equation] = []
        self.habits, self.counts = Habits(), list[Hashable]()
        self.refuted: set[Rule] = set()  # for the loss, by earlier trials or by other ranks
        self.part_tallies: list[Tally] = []
        self.is_coarse = False  # whether rounding could hide a wrong count, as in half precision
        self._tight = self._loose = _TOLERANCE[is_training]
        self._pairs: list[tuple[int, int]] = []  # that have been exchanged
        self._examined: Term | None = None  # the first of them, if that probe can serve twice
        self._cut_examined: MakeBatch = lambda: probes.batch
        self._cut_others: list[MakeBatch] = []  # batches of the same shapes
        self._by_samples: dict[int, Reading] = {}  # the first of two sizes

    def _read(self, piece: Piece) -> Term:
        is_new_size = piece.samples not in self._by_samples and len(self._by_samples) < 2
        return self._term(piece, self._probes.read(piece.batch, counts_operators=is_new_size))

    def _term(self, piece: Piece, reading: Reading) -> Term:
        if len(self._by_samples) < 2:
            self._by_samples.setdefault(piece.samples, reading)
        rounding = self._probes.rounding(reading)
        self._loose, self.is_coarse = max(self._loose, rounding), self.is_coarse or rounding > 1e-4
        self._tight = self._loose if self.is_coarse and not self._is_training else self._tight
        self.habits = self.habits._replace(moved=self.habits.moved or reading.moved)
        return Term(reading.values, tallies([piece], self.counts, self._weight)[0])

    def examine(self, units: int) -> None:
        """On so many rows or pairs of rows, or on the whole batch if it cannot be cut."""
        if not (cutter := self.cutter):
            self.habits, _ = self._probes.examine(self._probes.batch)
            return
        self.counts = possible_counts(cutter.whole.batch, bool(self._weight))
        pair = self._telling_pair(cutter) if isinstance(cutter, RowCutter) and units == 2 else None
        cut = partial(cutter.first, units)
        if isinstance(cutter, RowCutter) and pair:
            cut = partial(cutter.take, pair)
            self._cut_others = [partial(_doubled, cutter, unit) for unit in pair]
        self._cut_examined = lambda: cut().batch
        piece = cut()
        self.habits, reading = self._probes.examine(piece.batch)
        has_sums = reading.attributes or any(path[0] in ("sums", "extremes") for path in reading.values)
        self._examined = None if has_sums else self._term(piece, reading)

    def examine_strays(self, strays: list[Key]) -> None:
        if strays and not self.habits.has_hidden_state:
            moved = self._probes.examine_strays(self._probes.filler, strays)
            self.habits = self.habits._replace(moved=self.habits.moved or moved)

    def examine_after_another(self) -> None:
        if not self.habits.has_hidden_state:
            found = self._probes.examine_after_another(self._cut_examined, self._cut_others)
            moved = self.habits.moved or found.moved
            self.habits = self.habits._replace(moved=moved, has_hidden_state=found.has_hidden_state)

    def exchange_a_pair(self) -> None:
        if isinstance(cutter := self.cutter, RowCutter) and (pair := self._telling_pair(cutter)):
            (a, b), known, self._examined = pair, self._examined, None
            aa, bb, ba = (self._read(cutter.take(rows)) for rows in ([a, a], [b, b], [b, a]))
            ab, self._pairs, self._doubled = (
                known or self._read(cutter.take(pair)),
                [*self._pairs, pair],
                (a, aa),
            )
            self.equations += [
                Equation([aa, bb], [ab, ba], self._tight, True),
                Equation([ab], [ba], self._loose),
            ]

    def forget(self) -> None:
        self.equations, self._pairs = [], []

    def exchange_more_pairs(self) -> None:
        """While the surviving rules would weight the parts in different ways."""
        for _ in range(1, _PAIRS):
            if not (self._is_training and self._rivals(self.part_tallies) == 0):
                self.exchange_a_pair()

    def _telling_pair(self, cutter: RowCutter) -> tuple[int, int] | None:
        """Two units that differ in what the surviving rules count. None if no pair can tell more."""
        paths, used = (
            [LOSS] if self._is_training else [path for path in self._paths() if path != LOSS],
            self._pairs,
        )
        rivals = [[rule.over for rule in self.survivors(path)] for path in paths] if used else [self.counts]
        rows = by_row(cutter.whole.batch, {count for own in rivals for count in own}, cutter.whole.samples)
        units = {
            count: each.view(cutter.smallest, -1).sum(0) for count, each in rows.items() if (each >= 0).all()
        }
        # A row with no labels has no loss, and so shows no coupling. The first pair avoids such rows.
        filled = sum((each > 0).int() for each in units.values()) + units["samples"]
        usable = (filled >= (0 if used else filled.topk(2).values[1])).nonzero().flatten()
        for first, *others in filter(None, ([count for count in own if count in units] for own in rivals)):
            for other in others:
                ratio = (units[other] / (units[first] + units[other]))[usable].nan_to_num(0.5)
                pair = int(usable[ratio.argmin()]), int(usable[ratio.argmax()])
                if ratio.max() - ratio.min() > 1e-6 and pair not in used:
                    return pair
        return None if used else (int(usable[0]), int(usable[-1]))

    def halve_a_pair(self) -> None:
        """Tells a mean from a sum."""
        if isinstance(cutter := self.cutter, RowCutter):
            single = self._read(cutter.take([self._doubled[0]]))
            self.equations.append(Equation([single, single], [self._doubled[1]], self._loose))
        elif cutter:
            pairs = [(pair, cutter.pieces(1, of=pair)) for pair in cutter.pieces(2)[:_NEIGHBOURS]]
            counted = [tallies(singles, self.counts, self._weight) for _, singles in pairs]
            for _ in range(min(_PAIRS, len(pairs))):
                best = max(range(len(pairs)), key=lambda place: self._rivals(counted[place]))
                (pair, singles), _ = pairs.pop(best), counted.pop(best)
                self.equations.append(Equation([*map(self._read, singles)], [self._read(pair)], self._loose))

    def _rivals(self, counted: list[Tally]) -> int:
        """How many of the loss's surviving rules weight such pieces in another way than the first does."""
        rules = self.survivors(LOSS)
        return sum(gap > 1e-6 for gap in disagreement(rules, counted)) if rules and counted else 0

    def read_parts(self, size: Size) -> None:
        self._size = (self.cutter and size.for_batch(self.cutter.whole.samples)) or 1
        self._parts = [*map(self._read, self.cutter.pieces(self._size))] if self.cutter else []
        self.part_tallies = [term.tally for term in self._parts]

    def mix_parts(self) -> None:
        """Deals the rows of equally long parts out anew, each at its position. That tries every row."""
        if not isinstance(cutter := self.cutter, RowCutter):
            return
        for _, group in itertools.groupby(
            zip(cutter.ranges(self._size), self._parts, strict=True), lambda p: len(p[0])
        ):
            ranges, terms = zip(*group, strict=True)
            if len(ranges) > 1 and (length := len(ranges[0])) > 1:
                dealt = [
                    [ranges[(start + i) % len(ranges)][i] for i in range(length)]
                    for start in range(len(ranges))
                ]
                self.equations.append(
                    Equation(terms, [self._read(cutter.take(u)) for u in dealt], self._tight, True)
                )

    def halve_parts(self) -> None:
        """Shows a score that only looks like a mean or a maximum while it is near its best."""
        if isinstance(cutter := self.cutter, RowCutter):
            for units, term in zip(cutter.ranges(self._size), self._parts, strict=True):
                if half := len(units) // 2:
                    halves = [self._read(cutter.take(each)) for each in (units[:half], units[half:])]
                    self.equations.append(Equation(halves, [term], self._loose))

    def loops_over_samples(self) -> bool:
        counts = [(samples, each.noise.reductions) for samples, each in sorted(self._by_samples.items())]
        return len(counts) > 1 and counts[1][1] - counts[0][1] >= counts[1][0] - counts[0][0]

    def generators(self) -> set[str]:
        """Those of the host that draw once for a batch of any size, as LayerDrop does."""
        if len(self._by_samples) < 2:
            return set()
        first, *others = self._by_samples.values()
        found = {"python", "numpy"} if first.noise.has_drawn_on_host else {"python", "numpy", "torch"}
        return found.difference(*(first.random.differences(other.random) for other in others))

    def read_whole(self) -> None:
        if self.cutter and len(self._parts) > 1:
            self.equations.append(Equation(self._parts, [self._read(self.cutter.whole)], self._loose))

    def terms(self) -> list[Term]:
        return [term for equation in self.equations for term in (*equation.left, *equation.right)]

    def _paths(self) -> dict[Path, list[Digest]]:
        found: dict[Path, list[Digest]] = {}
        for term in self.terms():
            for path, digest in term.values.items():
                found.setdefault(path, []).append(digest)
        return found

    def possible(self, path: Path, seen: Sequence[Digest] = ()) -> list[Rule]:
        if path == LOSS:
            return [
                rule
                for rule in possible_rules(LOSS, [Digest(None, is_float=True)], self.counts)
                if rule not in self.refuted
            ]
        return possible_rules(path, seen or self._paths()[path], self.counts)

    def survivors(self, path: Path, seen: Sequence[Digest] = ()) -> list[Rule]:
        """The likeliest first, unless another fits clearly better."""
        rules = self.possible(path, seen)
        for equation in (equation for equation in self.equations if equation.is_exchange):
            rules = [rule for rule in rules if equation.error(path, rule) <= 1]
        errors = {rule: [equation.error(path, rule) for equation in self.equations] for rule in rules}
        found = [rule for rule in rules if max(errors[rule], default=0) <= 1]
        if not found and self.is_coarse and path != LOSS:  # rounding may have changed a prediction or two
            likely = [rule for rule in rules if rule.kind in ("mean", "sum", "rows")]
            few = [rule for rule in likely if sum(error > 1 for error in errors[rule]) <= 2]
            return sorted(few, key=lambda rule: sum(errors[rule]))[:1]
        fits = {
            rule: sum(e for e, each in zip(errors[rule], self.equations, strict=True) if each.is_exchange)
            for rule in found
        }
        return sorted(found, key=lambda rule: fits[rule] > min(fits.values()) + 0.4)

    def rules(self) -> dict[Path, list[Rule]]:
        """For each value but the loss. The items of a list of rows need none."""
        found: dict[Path, list[Rule]] = {}
        for path, seen in sorted(self._paths().items(), key=lambda item: len(item[0])):
            if path != LOSS and not is_in_rows(path, found):
                is_running = path in self.habits.unrepeatable and path[0] != "sums" and seen[0].length is None
                found[path] = [Rule("same")] if is_running else self.survivors(path, seen)
        return found


def is_in_rows(path: Path, rules: dict[Path, list[Rule]]) -> bool:
    return any(rules.get(path[:length], [])[:1] == [Rule("rows")] for length in range(1, len(path)))
