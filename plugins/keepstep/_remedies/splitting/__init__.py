"""The remedy of splitting: runs a batch in parts, if its loss is declared or known."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from keepstep._distributed import Coordinator, Redo
from keepstep._errors import BatchError
from keepstep._integrations import stock_models
from keepstep._patching import wrapped
from keepstep._remedies.base import NeedsProbes, Refusal, Remedy, Shortage
from keepstep._remedies.splitting.checking import Check, Source
from keepstep._remedies.splitting.counts import TRAINERS, WEIGHT, rule_of
from keepstep._remedies.splitting.findings import (
    AT_ONE_SAMPLE,
    Findings,
    NoRoom,
    NotSplit,
    Unchecked,
    Undeclared,
)
from keepstep._remedies.splitting.joining import Joining
from keepstep._remedies.splitting.planning import Planner, padded
from keepstep._remedies.splitting.sizes import Size
from keepstep._remedies.splitting.tokens import has_ignored_labels
from keepstep._remedies.splitting.watch import Watch
from keepstep._report import say, warn
from keepstep._step.interface import NO_BATCH, Host, Microbatch, Step
from keepstep._step.passes import PassRunner
from keepstep._step.probes import Probes
from keepstep._step.rules import Rule
from keepstep._step.window import Window

_OWN_BACKWARD = "the module has a backward method of its own, which would run for each part"
_UNDECLARED = "its loss is neither declared nor a stock loss of transformers or TRL"
_HOW_TO_DECLARE = (
    "A split may be enough. Each of these lines allows one. It asserts that no sample's loss or gradient "
    "depends on another sample, and what its comment says. A wrong one trains wrongly:"
)
_ASSERTED = {
    "samples": "a mean in which every sample counts alike, whatever its length",
    "tokens": "a mean over the labels that are not ignored, as cross-entropy's is",
    "sum": "a sum over the samples",
}
_PACKED = 2**31  # a proposal is a size times this, plus the samples of its batch


class Splitting(Remedy):
    def __init__(self, host: Host, options: Any = None) -> None:
        """Without AutoMicrobatch's `options`, it does what the trainer would: cut and halve, unchecked."""
        self.options = options
        self.sizes: dict[str, Size] = defaultdict(lambda: Size(is_inexact=not options))
        self._host = host
        self._acts_after_backward = bool(options) and host.acts_after_backward()
        self._findings: dict[tuple[str, Hashable], Findings] = defaultdict(Findings)
        self._planner = Planner(options and options.split, options and options.weight)
        # For a batch that has been checked, why it is not split. None if it is.
        self._verdicts: WeakKeyDictionary[Step, NotSplit | None] = WeakKeyDictionary()
        self._objection: NotSplit | None = None  # that this rank has found in the real passes
        self._wants_check = False
        self._has_parts = False
        self._headline = ""  # of a failure that has made the size smaller, until that is told
        self._tries = 0  # of smaller sizes, for the batch that is running

    def _findings_of(self, step: Step) -> Findings:
        return self._findings[step.label, step.variant]

    def begin(self, step: Step) -> bool:
        size = self.sizes[step.label]
        size.is_automatic = bool(self.options and step.is_size_automatic)
        if self.options and not self.may_be_inexact(step):  # as a checkpoint from another set-up may say
            size.is_inexact = False
        if step.microbatch_size and step.microbatch_size != size.shown:
            size.reference = size.shown = step.microbatch_size
            size.value = size.value if size.value and size.value < size.reference else None
        if step.has_own_backward:
            self._findings_of(step).obstacle = NotSplit(_OWN_BACKWARD)
        self._tries = 0
        return bool(self.options or size.reference)

    def goes_first(self, step: Step) -> bool:
        return step.is_size_automatic

    def may_be_inexact(self, step: Step) -> bool:
        """A trainer that finds its own microbatch size splits any loss, also without keepstep."""
        return bool(self.options.allow_inexact_split or step.is_size_automatic)

    def first_pass(self, step: Step, batch: Any) -> Any:
        return self._planner.first_pass(step, batch, self.sizes[step.label].fixed)

    def ends(self, step: Step, batch: Any) -> tuple[Any, Any] | None:
        """Its first two samples and its last two, or one each of two. None if it cannot be cut."""
        cutter = self._planner.cutter_or_none(step, batch)
        if cutter is None or cutter.whole.samples <= cutter.smallest:
            return None
        units = 2 if cutter.whole.samples > 2 * cutter.smallest else 1
        first, last = cutter.ends(units * cutter.smallest)
        return first.batch, last.batch

    def propose(self, shortage: Shortage) -> int:
        step = shortage.step
        if not (self.options or step.is_size_automatic):
            raise Refusal
        proposal = self.smaller(shortage)
        reason = self._findings_of(step).obstacle or self._verdicts.get(step)
        if not reason or self.sizes[step.label].is_inexact:
            return proposal
        told = f"The batch is not split, because {reason}."
        if isinstance(reason, Undeclared) and not self._is_declared(step):
            told += f"\n  {self._how_to_declare(shortage.batch)}"
        raise Refusal(told)

    def _how_to_declare(self, batch: Any) -> str:
        weights = list(_ASSERTED)
        if has_ignored_labels(batch):
            weights.sort(key=lambda each: each != "tokens")
        lines = [_HOW_TO_DECLARE]
        for weight in weights:
            line = self._host.with_option(f'auto_microbatch={{"weight": "{weight}"}}')
            lines.append(f"    {line}  # The loss is {_ASSERTED[weight]}.")
        return "\n".join(lines)

    def smaller(self, shortage: Shortage) -> int:
        """A proposal, whether or not the split would be exact."""
        step = shortage.step
        if shortage.batch is NO_BATCH:
            raise Refusal("This rank has no batch to split, and only stands in.")
        try:
            cutter = self._planner.cutter(step, self.first_pass(step, shortage.batch))
        except BatchError as unsplittable:
            raise Refusal(str(unsplittable)) from unsplittable
        whole = cutter.whole.samples
        samples = (shortage.microbatch and shortage.microbatch.samples) or whole
        samples = min(samples, self.sizes[step.label].for_batch(whole) or whole)
        if samples <= cutter.smallest:
            if step.is_training or whole <= cutter.smallest:
                raise Refusal(f"The batch cannot be split any further: {AT_ONE_SAMPLE}.")
            raise Refusal(
                "The batch cannot be split any further: one sample does not fit beside the outputs of the "
                f"others. Set {step.batch_size_option} to 1."
            )
        return max(cutter.smallest, self._next_size(shortage, samples)) * _PACKED + whole

    def _next_size(self, shortage: Shortage, samples: int) -> int:
        """The third try is the smallest. A size that is too small grows back."""
        half = -(-samples // 2)
        # An evaluation's check finds the size with no failed attempt, and a trainer's own search halves.
        if not shortage.step.is_training or shortage.step.is_size_automatic:
            return half
        size = (half, math.isqrt(samples), 1)[min(self._tries, 2)]
        if shortage.room:
            need = (shortage.used + shortage.requested) / shortage.progress.share
            size = min(size, int(samples * shortage.room / need))
        return size

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        size = self.sizes[shortage.step.label]
        size.value, size.batch = divmod(min(proposals), _PACKED)
        size.has_changed = True
        self._tries += 1
        self._headline = shortage.headline
        self._wants_check = not size.is_inexact and not self._is_checked(shortage.step)

    def _checks_each_batch(self, step: Step) -> bool:
        """A trainer with microbatches of its own has said that an evaluation's metrics add up."""
        return not (step.is_training or step.microbatch_size)

    def _is_checked(self, step: Step) -> bool:
        if self._checks_each_batch(step):
            return step in self._verdicts
        return self._findings_of(step).weighting is not None

    def _is_declared(self, step: Step) -> bool:
        return bool(self.options.weight or self.options.split or step.microbatch_size)

    def _sources(self, step: Step) -> list[Source]:
        """What says how the parts' losses are weighted, the most definite first."""
        weight = self.options.weight
        found = []
        if weight == "tokens":
            found.append(Source("weight= declares"))
        elif weight:
            found.append(
                Source("weight= declares", Rule("mean", WEIGHT) if callable(weight) else rule_of(weight))
            )
        if stock_models.found_in(self._host.model.modules()):
            follows_logs = self._host.follows_a_metric()
            found.append(Source("its stock loss should", is_known=True, follows_logs=follows_logs))
        if not weight and step.microbatch_size:
            found.append(
                Source("the trainer weights it", Rule("mean", TRAINERS) if step.weight else Rule("mean"))
            )
        elif not weight and self.options.split:
            found.append(Source("split= declares unless there is a weight=", Rule("mean")))
        return found

    def will_probe(self, step: Step) -> bool:
        return self._wants_check and bool(self._sources(step))

    def probe(self, probes: Probes) -> bool:
        if not self.options:
            return True
        step = probes.step
        size = self.sizes[step.label]
        wants_check = self._wants_check
        headline = self._headline
        self._wants_check = False
        self._headline = ""
        try:
            self._hear_objections(probes)
            if wants_check:
                self._check(probes)
        except NotSplit as refusal:
            self._refuse(step, refusal)
            return not headline
        if headline:
            say(f"{headline} Redoing the batch in parts of {size.value}.")
        return True

    def _hear_objections(self, probes: Probes) -> None:
        objection = self._objection
        self._objection = None
        if not probes.any(objection):
            return
        first = next(filter(None, probes.ranks.gather(objection)))
        if not isinstance(first, Unchecked) or probes.step in self._verdicts:
            raise first
        self._check(probes)

    def _check(self, probes: Probes) -> None:
        step = probes.step
        findings = self._findings_of(step)
        if findings.obstacle:
            raise findings.obstacle.copy()
        cutter = self._planner.cutter_or_none(step, probes.batch)
        check = Check(probes, findings, cutter, self._planner.weights(step), self.sizes[step.label])
        if not step.is_training:
            promise = step.promise() if cutter else None
            check.of_evaluation(promise and rule_of(promise))
        elif sources := self._sources(step):
            check.of_training(sources)
        else:
            raise Undeclared(_UNDECLARED)
        self._verdicts[step] = None

    def _refuse(self, step: Step, refusal: NotSplit) -> None:
        self.sizes[step.label].value = None
        self._tries = 0
        self._verdicts[step] = refusal.copy()
        if refusal.is_lasting:
            self._findings_of(step).obstacle = refusal.copy()
        say(f"AutoMicrobatch: the batch is not split, because {refusal}.")

    def microbatches(self, step: Step, given: list[Microbatch], ranks: Coordinator) -> list[Microbatch]:
        size = self.sizes[step.label]
        self._has_parts = False
        if isinstance(self._verdicts.get(step), NoRoom):  # Another remedy may since have made room.
            del self._verdicts[step]
        if not (size.value or size.reference):
            return given
        findings = self._findings_of(step)
        if not size.is_inexact and (findings.obstacle or self._verdicts.get(step)):
            size = Size(reference=size.reference, is_automatic=size.is_automatic, batch=size.batch)
        planned = self._planner.plan(step, given[0].batch, size, findings if self._is_checked(step) else None)
        found = planned or []
        own = [len(found), step.rank_weight, planned is None, sum(each.samples for each in found)]
        needs, rank_weights, are_unchecked, samples = zip(*ranks.exchange(own), strict=True)
        if any(are_unchecked):
            self._wants_check = True
            raise NeedsProbes
        size.batch = size.batch or min(max(samples), size.reference or _PACKED)  # a checkpoint may not tell
        self._has_parts = any(each.part for each in found)
        rank_share = step.rank_weight * ranks.size / (sum(rank_weights) or 1)
        return padded(found, max(needs), rank_share) if found else given * max(1, *needs)

    def around_passes(self, step: Step, window: Window, passes: PassRunner) -> AbstractContextManager[object]:
        return self._watched(step, window, passes) if self._has_parts else nullcontext()

    @contextmanager
    def _watched(self, step: Step, window: Window, passes: PassRunner) -> Iterator[None]:
        findings = self._findings_of(step)
        watch = Watch(window, findings, self._acts_after_backward)
        joining = Joining(findings, self._is_declared(step))
        try:
            with wrapped(passes, "run", joining.run), watch.installed(passes):
                yield
        except NotSplit as objection:
            self._objection = objection.copy()
            raise Redo from None

    def ease(self, step: Step, passes: int) -> bool:
        size = self.sizes[step.label]
        if is_in_use := bool(self.options and size.value and passes > 1):
            size.grow()
        return is_in_use

    def end(self, step: Step) -> None:
        size = self.sizes[step.label]
        if step.microbatch_size:
            step.microbatch_size = size.shown = size.in_use()

    def agree(self, coordinator: Coordinator) -> None:
        size = self.sizes["eval"]
        has_obstacle = any(each.obstacle for key, each in self._findings.items() if key[0] == "eval")
        rows = coordinator.exchange([size.value or _PACKED, size.batch, size.is_inexact, has_obstacle])
        value, size.batch, *_ = min(rows)
        size.value = None if value == _PACKED else value
        size.is_inexact = any(row[2] for row in rows)
        if any(row[3] for row in rows):
            self._findings = defaultdict(
                Findings, {k: v for k, v in self._findings.items() if k[0] != "eval"}
            )

    def metrics(self, retries: int) -> dict[str, int]:
        has_news = retries or any(size.has_changed for size in self.sizes.values())
        sizes = {f"{label}_microbatch_size": size.in_use() for label, size in self.sizes.items()}
        return {name: value for name, value in sizes.items() if value and has_news}

    def summary(self) -> str:
        found = ", ".join(f"{size.value} for {label}" for label, size in self.sizes.items() if size.value)
        return found and f"Microbatch size: {found}."


class InexactSplitting(Remedy):
    """The last resort, for a user who has opted in. It replaces the remedies that were not enough."""

    def __init__(self, splitting: Splitting, replaced: Sequence[Remedy]) -> None:
        self._splitting = splitting
        self._replaced = replaced

    def begin(self, step: Step) -> bool:
        return self._splitting.may_be_inexact(step)

    def propose(self, shortage: Shortage) -> int:
        return self._splitting.smaller(shortage)

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        step = shortage.step
        if step.is_size_automatic:
            warn("No exact remedy is left, so the batch is split as 'auto' splits it without keepstep.")
        else:
            warn("No exact remedy is left, so allow_inexact_split applies. Results will differ.")
        self._splitting.sizes[step.label].is_inexact = True
        self._splitting.apply(shortage, proposals)
        for remedy in self._replaced if step.is_training else ():
            while remedy.ease(step, 1):
                pass
