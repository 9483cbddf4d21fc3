"""Turns one rank's batch into microbatches, each with the factor for its loss."""

from collections import defaultdict
from collections.abc import Hashable

from keepstep._errors import BatchError
from keepstep._remedies.options import RemedyOptions
from keepstep._remedies.splitting.counts import TRAINERS, WEIGHT, Weights, tallies
from keepstep._remedies.splitting.cutting import Cutter, Piece, RowCutter
from keepstep._remedies.splitting.history import SplitRules
from keepstep._remedies.splitting.rows import Rows
from keepstep._remedies.splitting.sizes import Size
from keepstep._step.rules import SAMPLES, Part, Rule
from keepstep._step.step import NO_BATCH, Microbatch, Step


class Planner:
    """A trainer may cut a batch into passes of its own. They are the reference, and each is split alone."""

    def __init__(self, options: RemedyOptions | None) -> None:
        self._split = None
        self._weight = None
        if options:
            self._split = options.split
            self._weight = options.weight
        # For each kind of step, whether the lists in its earlier batches held samples.
        self._lists: dict[Hashable, dict[str, bool]] = defaultdict(dict)

    def weights(self, step: Step) -> Weights:
        """Returns the functions that count a piece, with the user's before the trainer's."""
        found = {WEIGHT: self._weight, TRAINERS: step.spec.splitting.weight}
        return {name: function for name, function in found.items() if callable(function)}

    def cutter(self, step: Step, batch: object) -> Cutter | RowCutter:
        """Raises BatchError if the batch cannot be cut."""
        spec = step.spec.splitting
        if self._split or (spec.split and not spec.splits_rows):
            return self._function_cutter(step, batch)
        lists = self._lists[step.label, step.spec.variant]
        return RowCutter(batch, Rows(batch, lists, spec.loader_batch_size))

    def cutter_or_none(self, step: Step, batch: object) -> Cutter | RowCutter | None:
        """An error from the user's own `split=` is raised all the same."""
        if batch is NO_BATCH:
            return None
        try:
            return self.cutter(step, batch)
        except BatchError:
            if self._split:
                raise
            return None

    def _function_cutter(self, step: Step, batch: object) -> Cutter:
        if self._split:
            return Cutter(batch, self._split, None, 1)
        spec = step.spec.splitting
        assert spec.split is not None
        return Cutter(batch, spec.split, spec.count_samples, spec.smallest_part)

    def _passes(self, step: Step, batch: object, reference: int | None) -> list[Piece]:
        """Cuts the batch as the trainer itself would."""
        if not reference:
            return [Piece(batch, 0)]
        if self._split or step.spec.splitting.split:
            return self._function_cutter(step, batch).pieces(reference)
        return self.cutter(step, batch).pieces(reference)

    def first_pass(self, step: Step, batch: object, reference: int | None) -> object:
        if batch is NO_BATCH:
            return batch
        return self._passes(step, batch, reference)[0].batch

    def microbatches(
        self, step: Step, batch: object, size: Size, rules: SplitRules | None
    ) -> list[Microbatch] | None:
        """Returns None if the batch would be split although no check has given it `rules`."""
        if batch is NO_BATCH:
            return []
        # It is then cut as the trainer itself would cut it, at a smaller size.
        if size.is_inexact and size.reference:
            return self._weighted(step, self._passes(step, batch, size.in_use()))
        found = []
        for whole in self._weighted(step, self._passes(step, batch, size.fixed)):
            pieces = self._pieces(step, whole.batch, size)
            if not pieces:
                found.append(whole)
                continue
            if len(pieces) == 1:
                found.append(whole._replace(samples=pieces[0].samples))
                continue
            if size.is_inexact:
                parts = self._weighted(step, pieces)
            elif rules:
                parts = self._parts(step, pieces, rules)
            else:
                return None
            found += [
                each._replace(share=each.share * whole.share, factor=each.factor * whole.factor)
                for each in parts
            ]
        return found

    def _pieces(self, step: Step, batch: object, size: Size) -> list[Piece]:
        """Returns none if there is no limit, or the batch cannot be cut."""
        if not size.value:
            return []
        cutter = self.cutter_or_none(step, batch)
        if cutter is None:
            return []
        limit = size.for_batch(cutter.whole.samples)
        if limit and limit < cutter.whole.samples:
            return cutter.pieces(limit)
        return [cutter.whole]

    def _weighted(self, step: Step, pieces: list[Piece]) -> list[Microbatch]:
        """Weights the pieces by the user's or the trainer's count, with no check."""
        if len(pieces) == 1:
            return [Microbatch(pieces[0].batch, samples=pieces[0].samples)]
        rule = Rule("mean", next(iter(self.weights(step)), SAMPLES))
        if self._weight == "sum" and not step.spec.splitting.microbatch_size:
            rule = Rule("sum")
        return [each._replace(part=None) for each in self._parts(step, pieces, SplitRules(rule))]

    def _parts(self, step: Step, pieces: list[Piece], split_rules: SplitRules) -> list[Microbatch]:
        """Gives each piece its factor, and the counts by which its values will be merged."""
        rule = split_rules.weighting
        counts = {rule.over, *(own[0].over for own in split_rules.rules.values() if own)}
        counted = tallies(pieces, counts, self.weights(step))
        factors = rule.factors(counted)
        shares = factors
        if rule.kind == "sum":
            shares = Rule("mean").factors(counted)
        # A part with no weight has a loss of 0/0, and no factor takes the NaN out of its gradient.
        # A step that needs the outputs of all rows sees to that itself.
        keeps_all = not step.is_training or step.spec.splitting.needs_exact_outputs
        kept = [index for index, share in enumerate(shares) if share != 0 or keeps_all]
        return [
            Microbatch(
                pieces[index].batch,
                shares[index],
                pieces[index].samples,
                factors[index],
                weight=factors[index] or 1.0,
                part=Part(split_rules.rules, counted[index], index == kept[0], index == kept[-1]),
            )
            for index in kept
        ]


def padded(found: list[Microbatch], passes: int, rank_share: float) -> list[Microbatch]:
    """All ranks make equally many passes. One that needs fewer repeats its smallest, to no effect."""
    smallest = min(found, key=lambda each: (not each.share, each.samples))
    scaled = [each._replace(factor=each.factor * rank_share) for each in found]
    repeats = [smallest._replace(counts=False)] * (passes - len(found))
    return repeats + scaled
