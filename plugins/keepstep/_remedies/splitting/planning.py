"""Turns one rank's batch into microbatches, each with the factor for its loss."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from keepstep._errors import BatchError
from keepstep._remedies.splitting.counts import TRAINERS, WEIGHT, Weights, tallies
from keepstep._remedies.splitting.cutting import Cutter, Piece, RowCutter, Split
from keepstep._remedies.splitting.findings import Findings
from keepstep._remedies.splitting.rows import Rows
from keepstep._remedies.splitting.sizes import Size
from keepstep._step.rules import Part, Rule
from keepstep._step.step import NO_BATCH, Microbatch, Step


class Planner:
    """A trainer may cut a batch into passes of its own. They are the reference, and each is split alone."""

    def __init__(self, split: Split | None, weight: Any) -> None:
        self._split = split
        self._weight = weight
        self._lists: dict[Hashable, dict[str, bool]] = defaultdict(dict)

    def weights(self, step: Step) -> Weights:
        found = {WEIGHT: self._weight, TRAINERS: step.spec.splitting.weight}
        return {name: function for name, function in found.items() if callable(function)}

    def cutter(self, step: Step, batch: Any) -> Cutter | RowCutter:
        if self._split or (step.spec.splitting.split and not step.spec.splitting.splits_rows):
            return self._by_hand(step, batch)
        return RowCutter(
            batch,
            Rows(batch, self._lists[step.label, step.spec.variant], step.spec.splitting.loader_batch_size),
        )

    def cutter_or_none(self, step: Step, batch: Any) -> Cutter | RowCutter | None:
        try:
            return None if batch is NO_BATCH else self.cutter(step, batch)
        except BatchError:
            if self._split:
                raise
            return None

    def _by_hand(self, step: Step, batch: Any) -> Cutter:
        if self._split:
            return Cutter(batch, self._split, None, 1)
        assert step.spec.splitting.split is not None
        return Cutter(
            batch,
            step.spec.splitting.split,
            step.spec.splitting.count_samples,
            step.spec.splitting.smallest_part,
        )

    def _passes(self, step: Step, batch: Any, reference: int | None) -> list[Piece]:
        if not reference:
            return [Piece(batch, 0)]
        cutter = (
            self._by_hand(step, batch)
            if self._split or step.spec.splitting.split
            else self.cutter(step, batch)
        )
        return cutter.pieces(reference)

    def first_pass(self, step: Step, batch: Any, reference: int | None) -> Any:
        return batch if batch is NO_BATCH else self._passes(step, batch, reference)[0].batch

    def plan(self, step: Step, batch: Any, size: Size, findings: Findings | None) -> list[Microbatch] | None:
        """With no `findings`, the step has not been checked. None if it would be split all the same."""
        if batch is NO_BATCH:
            return []
        if size.is_inexact and size.reference:  # as the trainer itself would, at a smaller size
            return self._weighted(step, self._passes(step, batch, size.in_use()))
        found = []
        for whole in self._weighted(step, self._passes(step, batch, size.fixed)):
            pieces = self._pieces(step, whole.batch, size)
            if len(pieces) < 2:
                found.append(whole._replace(samples=pieces[0].samples) if pieces else whole)
                continue
            if size.is_inexact:
                parts = self._weighted(step, pieces)
            elif findings:
                parts = self._checked(step, pieces, findings)
            else:
                return None
            found += [
                each._replace(share=each.share * whole.share, factor=each.factor * whole.factor)
                for each in parts
            ]
        return found

    def _pieces(self, step: Step, batch: Any, size: Size) -> list[Piece]:
        if not (cutter := self.cutter_or_none(step, batch) if size.value else None):
            return []
        limit = size.for_batch(cutter.whole.samples)
        return cutter.pieces(limit) if limit and limit < cutter.whole.samples else [cutter.whole]

    def _weighted(self, step: Step, pieces: list[Piece]) -> list[Microbatch]:
        """By the user's or the trainer's weights, with no check."""
        if len(pieces) == 1:
            return [Microbatch(pieces[0].batch, samples=pieces[0].samples)]
        weights = self.weights(step)
        rule = Rule("mean", *list(weights)[:1])
        if self._weight == "sum" and not step.spec.splitting.microbatch_size:
            rule = Rule("sum")
        return [each._replace(part=None) for each in self._checked(step, pieces, Findings(rule))]

    def _checked(self, step: Step, pieces: list[Piece], findings: Findings) -> list[Microbatch]:
        rule = findings.weighting
        assert rule is not None
        counts = {rule.over, *(own[0].over for own in findings.rules.values() if own)}
        counted = tallies(pieces, counts, self.weights(step))
        factors = rule.factors(counted)
        shares = Rule("mean").factors(counted) if rule.kind == "sum" else factors
        # A part with no weight has a loss of 0/0, and no factor takes the NaN out of its gradient.
        kept = [index for index, share in enumerate(shares) if share != 0 or not step.is_training]
        return [
            Microbatch(
                pieces[index].batch,
                shares[index],
                pieces[index].samples,
                factors[index],
                weight=factors[index] or 1.0,
                part=Part(findings.rules, counted[index], index == kept[0], index == kept[-1]),
            )
            for index in kept
        ]


def padded(found: list[Microbatch], passes: int, rank_share: float) -> list[Microbatch]:
    """All ranks make equally many passes. One that needs fewer repeats its smallest, to no effect."""
    smallest = min(found, key=lambda each: (not each.share, each.samples))
    scaled = [each._replace(factor=each.factor * rank_share) for each in found]
    return [*[smallest._replace(counts=False)] * (passes - len(found)), *scaled]
