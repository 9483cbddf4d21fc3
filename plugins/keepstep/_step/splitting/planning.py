"""Turns one rank's batch into microbatches, each with the factor for its loss."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

from keepstep._errors import BatchError
from keepstep._step.interface import NO_BATCH, Microbatch, Step
from keepstep._step.readings import LOSS, Path
from keepstep._step.rules import Part, Rule
from keepstep._step.splitting.counts import WEIGHT, tallies
from keepstep._step.splitting.cutting import Cutter, Piece, RowCutter, Split
from keepstep._step.splitting.equations import disagreement
from keepstep._step.splitting.proof import NEAR_TIE, Findings
from keepstep._step.splitting.rows import Rows
from keepstep._step.splitting.sizes import Size

_Rules = dict[Path, list[Rule]]


class Doubt(Exception):
    """What has been proven does not settle how to split this batch."""

    def __init__(self, batch: Any, place: int) -> None:
        self.batch, self.place = batch, place  # among the trainer's own passes


class Planner:
    """A trainer may cut a batch into passes of its own. They are the reference, and each is split alone."""

    def __init__(self, split: Split | None, weight: Callable[[Any], Any] | None) -> None:
        self._split, self._weight = split, weight
        self._lists: dict[Hashable, dict[str, bool]] = defaultdict(dict)
        # Each batch suggests a count of its own, so two could take turns to put each other in doubt.
        self.own_rules: WeakKeyDictionary[Step, dict[int, _Rules | None]] = WeakKeyDictionary()

    def cutter(self, step: Step, batch: Any, is_stacked: bool) -> Cutter | RowCutter:
        if self._split or (step.split and not step.splits_rows):
            return self._by_hand(step, batch)
        rows = Rows(batch, self._lists[step.label, step.variant], step.loader_batch_size)
        return RowCutter(batch, rows, is_stacked)

    def cutter_or_none(self, step: Step, batch: Any, is_stacked: bool) -> Cutter | RowCutter | None:
        try:
            return None if batch is NO_BATCH else self.cutter(step, batch, is_stacked)
        except BatchError:
            if self._split:
                raise
            return None

    def _by_hand(self, step: Step, batch: Any) -> Cutter:
        split: Any = self._split or step.split
        return Cutter(batch, split, None if self._split else step.count_samples)

    def _passes(self, step: Step, batch: Any, reference: int | None) -> list[Piece]:
        if not reference:
            return [Piece(batch, 0)]
        cutter = self._by_hand(step, batch) if self._split or step.split else self.cutter(step, batch, False)
        return cutter.pieces(reference)

    def first_pass(self, step: Step, batch: Any, reference: int | None) -> Any:
        return batch if batch is NO_BATCH else self._passes(step, batch, reference)[0].batch

    def largest_pass(self, step: Step, batch: Any, reference: int | None, is_stacked: bool) -> int:
        """Its samples. Raises BatchError if it cannot be cut."""
        return self.cutter(step, self.first_pass(step, batch, reference), is_stacked).whole.samples

    def plan(
        self, step: Step, batch: Any, size: Size, known: Findings, verdict: str | None
    ) -> list[Microbatch]:
        """`verdict` is why this batch is not split: empty if it is proven, and None if it was not probed."""
        if batch is NO_BATCH:
            return []
        if size.is_inexact and size.reference:  # as the trainer itself would, at a smaller size
            return self._weighted(step, self._passes(step, batch, size.in_use()))
        found = []
        for place, whole in enumerate(self._weighted(step, self._passes(step, batch, size.fixed))):
            is_barred = not size.is_inexact and (verdict or known.obstacle)
            pieces = [] if is_barred else self._pieces(step, whole.batch, size, known.is_stacked)
            if len(pieces) < 2:
                found.append(whole._replace(samples=pieces[0].samples) if pieces else whole)
                continue
            parts = (
                self._weighted(step, pieces)
                if size.is_inexact
                else self._proven(step, place, pieces, known, verdict)
            )
            if parts is None:
                raise Doubt(whole.batch, place)
            found += [
                each._replace(share=each.share * whole.share, factor=each.factor * whole.factor)
                for each in parts
            ]
        return found

    def _pieces(self, step: Step, batch: Any, size: Size, is_stacked: bool) -> list[Piece]:
        if not (cutter := self.cutter_or_none(step, batch, is_stacked) if size.value else None):
            return []
        limit = size.for_batch(cutter.whole.samples)
        return cutter.pieces(limit) if limit and limit < cutter.whole.samples else [cutter.whole]

    def _weighted(self, step: Step, pieces: list[Piece]) -> list[Microbatch]:
        """By the user's or the trainer's weights, with no proof."""
        if len(pieces) == 1:
            return [Microbatch(pieces[0].batch, samples=pieces[0].samples)]
        rule = Rule("mean", WEIGHT) if (weight := self._weight or step.weight) else Rule("mean")
        shares = zip(pieces, rule.factors(tallies(pieces, [rule.over], weight)), strict=True)
        return [
            Microbatch(piece.batch, share, piece.samples, share)
            for piece, share in shares
            if _runs(step, share)
        ]

    def _proven(
        self, step: Step, place: int, pieces: list[Piece], known: Findings, verdict: str | None
    ) -> list[Microbatch] | None:
        """By the latest proof, or else by this batch's own. None if neither settles it."""
        if known.rules is None or (verdict is None and known.due <= 0):
            return None
        parts = self._by_rules(step, pieces, known.rules, 1e-6 if verdict is None else NEAR_TIE)
        own = self.own_rules.get(step, {}).get(place)
        return self._by_rules(step, pieces, own, NEAR_TIE) if parts is None and own else parts

    def _by_rules(
        self, step: Step, pieces: list[Piece], proven: _Rules, tie: float
    ) -> list[Microbatch] | None:
        # In training only the loss is held to all of its rules. In an evaluation each value is.
        wanted = [own if path == LOSS or not step.is_training else own[:1] for path, own in proven.items()]
        counted = tallies(pieces, {rule.over for own in wanted for rule in own}, self._weight or step.weight)
        rules = proven.get(LOSS) or [Rule("mean")]
        if max(disagreement(rules, counted)) > tie:
            return None
        factors = rules[0].factors(counted)
        shares = (Rule("mean") if rules[0].kind == "sum" else rules[0]).factors(counted)
        kept = [row for row in zip(pieces, shares, factors, counted, strict=True) if _runs(step, row[1])]
        return [
            Microbatch(
                piece.batch,
                share,
                piece.samples,
                factor,
                part=Part(proven, tally, i == 0, i == len(kept) - 1),
            )
            for i, (piece, share, factor, tally) in enumerate(kept)
        ]


def _runs(step: Step, share: float) -> bool:
    """A microbatch with no weight has a loss of 0/0, and no factor takes the NaN out of its gradient."""
    return share > 0 or not step.is_training


def padded(found: list[Microbatch], passes: int, rank_share: float) -> list[Microbatch]:
    """All ranks make equally many passes. One that needs fewer repeats its smallest, to no effect."""
    smallest = min(found, key=lambda each: (not each.share, each.samples))
    scaled = [each._replace(factor=each.factor * rank_share) for each in found]
    return [*[smallest._replace(counts=False)] * (passes - len(found)), *scaled]
