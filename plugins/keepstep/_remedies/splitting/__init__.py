"""The remedy of splitting: runs a batch in parts, if its loss is declared or known."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from keepstep._distributed import Coordinator, Redo
from keepstep._errors import BatchError
from keepstep._integrations import stock_models
from keepstep._remedies.base import Checked, Refusal, Remedy, Shortage
from keepstep._remedies.options import RemedyOptions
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
from keepstep._remedies.splitting.sizes import Size, TrainersSize
from keepstep._remedies.splitting.tokens import has_ignored_labels
from keepstep._remedies.splitting.watch import Watch
from keepstep._report import say, warn
from keepstep._step.host import Host
from keepstep._step.passes import PassRunner
from keepstep._step.plan import Plan
from keepstep._step.probes import Probes
from keepstep._step.rules import Rule
from keepstep._step.step import NO_BATCH, Microbatch, Step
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


class Splitting(Remedy):
    def __init__(self, host: Host, options: RemedyOptions | None) -> None:
        """With no `options`, it does what the trainer would: it cuts and halves, with no check."""
        self._host = host
        self._options = options
        self._trainers_sizes: dict[str, TrainersSize] = defaultdict(TrainersSize)
        self._findings: dict[tuple[str, Hashable], Findings] = defaultdict(Findings)
        self._planner = Planner(None, None)
        if options:
            self._planner = Planner(options.split, options.weight)
        # For a batch that has been checked, why it is not split. None if it is.
        self._verdicts: WeakKeyDictionary[Step, NotSplit | None] = WeakKeyDictionary()
        self._objection: NotSplit | None = None  # that this rank has found in the real passes
        self._wants_check = False
        self._has_parts = False
        self._headline = ""  # of a failure that has made the size smaller, until that is told
        self._tries = 0  # of smaller sizes, for the batch that is running
        self._samples = 0  # of the largest rank's batch, if the latest was cut
        self.has_changed_size = False

    def _findings_of(self, step: Step) -> Findings:
        return self._findings[step.label, step.spec.variant]

    def _size(self, plan: Plan, step: Step) -> Size:
        reference = self._trainers_sizes[step.label].reference
        is_automatic = self._options is not None and step.spec.splitting.is_size_automatic
        return Size(plan.microbatch_size, plan.batch_size, reference, is_automatic, plan.is_inexact)

    def begin(self, plan: Plan, step: Step) -> Plan:
        """Returns the plan, fitted to a batch that is about to run."""
        self._tries = 0
        self._samples = 0
        if step.spec.has_own_backward:
            self._findings_of(step).obstacle = NotSplit(_OWN_BACKWARD)
        if not self._options and not plan.is_inexact:
            plan = plan._replace(is_inexact=True)
        # A checkpoint from another set-up may have allowed what this one does not.
        if self._options and plan.is_inexact and not self.may_be_inexact(step):
            plan = plan._replace(is_inexact=False)
        size = step.spec.splitting.microbatch_size
        if size and size != self._trainers_sizes[step.label].shown:
            self._trainers_sizes[step.label] = TrainersSize(reference=size, shown=size)
            if plan.microbatch_size and plan.microbatch_size >= size:
                plan = plan._replace(microbatch_size=None)
        return plan

    def resume_trainers_size(self, configured: int, saved: int) -> None:
        """The trainer goes on at the `saved` size, which must not pass for a new setting of the user's."""
        self._trainers_sizes["train"] = TrainersSize(reference=configured, shown=saved)
        self.has_changed_size = True

    def applies_to(self, step: Step) -> bool:
        return bool(self._options or self._trainers_sizes[step.label].reference)

    def goes_first(self, step: Step) -> bool:
        return step.spec.splitting.is_size_automatic

    def may_be_inexact(self, step: Step) -> bool:
        """A trainer that finds its own microbatch size splits any loss, also without keepstep."""
        if step.spec.splitting.is_size_automatic:
            return True
        return self._options is not None and self._options.allow_inexact_split

    def first_pass(self, step: Step, batch: Any) -> Any:
        return self._planner.first_pass(step, batch, self._size(Plan(), step).fixed)

    def ends(self, step: Step, batch: Any) -> tuple[Any, Any] | None:
        """Its first two samples and its last two, or one each of two. None if it cannot be cut."""
        cutter = self._planner.cutter_or_none(step, batch)
        if cutter is None or cutter.whole.samples <= cutter.smallest:
            return None
        units = 2 if cutter.whole.samples > 2 * cutter.smallest else 1
        first, last = cutter.ends(units * cutter.smallest)
        return first.batch, last.batch

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        step = shortage.step
        if not (self._options or step.spec.splitting.is_size_automatic):
            return Refusal()
        proposal = self.smaller(plan, shortage)
        reason = self._findings_of(step).obstacle or self._verdicts.get(step)
        if isinstance(proposal, Refusal) or not reason or plan.is_inexact:
            return proposal
        told = f"The batch is not split, because {reason}."
        if isinstance(reason, Undeclared) and not self._is_declared(step):
            told += f"\n  {self._how_to_declare(shortage.batch)}"
        return Refusal(told)

    def _how_to_declare(self, batch: Any) -> str:
        weights = list(_ASSERTED)
        if has_ignored_labels(batch):
            weights.sort(key=lambda each: each != "tokens")
        lines = [_HOW_TO_DECLARE]
        for weight in weights:
            line = self._host.spec.advice.option.format(option=f'auto_microbatch={{"weight": "{weight}"}}')
            lines.append(f"    {line}  # The loss is {_ASSERTED[weight]}.")
        return "\n".join(lines)

    def smaller(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        """Proposes a smaller size, whether or not the split would be exact."""
        step = shortage.step
        if shortage.batch is NO_BATCH:
            return Refusal("This rank has no batch to split, and only stands in.")
        try:
            cutter = self._planner.cutter(step, self.first_pass(step, shortage.batch))
        except BatchError as unsplittable:
            return Refusal(str(unsplittable))
        whole = cutter.whole.samples
        samples = self._size(plan, step).for_batch(whole) or whole
        if shortage.microbatch and shortage.microbatch.samples:
            samples = min(samples, shortage.microbatch.samples)
        else:
            samples = min(samples, whole)
        if samples > cutter.smallest:
            size = max(cutter.smallest, self._next_size(shortage, samples))
            return plan._replace(microbatch_size=size, batch_size=whole)
        if step.is_training or whole <= cutter.smallest:
            return Refusal(f"The batch cannot be split any further: {AT_ONE_SAMPLE}.")
        return Refusal(
            "The batch cannot be split any further: one sample does not fit beside the outputs of the "
            f"others. Set {step.spec.splitting.batch_size_option} to 1."
        )

    def _next_size(self, shortage: Shortage, samples: int) -> int:
        """The third try is the smallest. A size that is too small grows back."""
        half = -(-samples // 2)
        # An evaluation's check finds the size with no failed attempt, and a trainer's own search halves.
        if not shortage.step.is_training or shortage.step.spec.splitting.is_size_automatic:
            return half
        size = (half, math.isqrt(samples), 1)[min(self._tries, 2)]
        if shortage.room:
            need = (shortage.used + shortage.requested) / shortage.progress.share
            size = min(size, int(samples * shortage.room / need))
        return size

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        """The user is told only after the check, which may refuse the split or change its size."""
        self.has_changed_size = True
        self._tries += 1
        self._headline = shortage.headline
        self._wants_check = not plan.is_inexact and not self._is_checked(shortage.step)

    def _checks_each_batch(self, step: Step) -> bool:
        """A trainer with microbatches of its own has said that an evaluation's metrics add up."""
        return not (step.is_training or step.spec.splitting.microbatch_size)

    def _is_checked(self, step: Step) -> bool:
        if self._checks_each_batch(step):
            return step in self._verdicts
        return self._findings_of(step).weighting is not None

    def _is_declared(self, step: Step) -> bool:
        if step.spec.splitting.microbatch_size:
            return True
        return self._options is not None and bool(self._options.weight or self._options.split)

    def _sources(self, step: Step) -> list[Source]:
        """What says how the parts' losses are weighted, the most definite first."""
        assert self._options is not None
        weight = self._options.weight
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
        if not weight and step.spec.splitting.microbatch_size:
            found.append(
                Source(
                    "the trainer weights it",
                    Rule("mean", TRAINERS) if step.spec.splitting.weight else Rule("mean"),
                )
            )
        elif not weight and self._options.split:
            found.append(Source("split= declares unless there is a weight=", Rule("mean")))
        return found

    def will_probe(self, step: Step) -> bool:
        return self._wants_check and bool(self._sources(step))

    def check(self, plan: Plan, probes: Probes) -> Checked:
        if not self._options:
            return Checked(plan)
        step = probes.step
        size = self._size(plan, step)
        wants_check = self._wants_check
        headline = self._headline
        self._wants_check = False
        self._headline = ""
        try:
            self._hear_objections(probes, size)
            if wants_check:
                self._check(probes, size)
        except NotSplit as refusal:
            self._refuse(step, refusal)
            unsplit = plan._replace(microbatch_size=None, batch_size=size.batch)
            return Checked(unsplit, is_refused=bool(headline))
        if headline:
            say(f"{headline} Redoing the batch in parts of {size.value}.")
        return Checked(plan._replace(microbatch_size=size.value, batch_size=size.batch))

    def _hear_objections(self, probes: Probes, size: Size) -> None:
        objection = self._objection
        self._objection = None
        if not probes.any(objection):
            return
        first = next(filter(None, probes.ranks.gather(objection)))
        if not isinstance(first, Unchecked) or probes.step in self._verdicts:
            raise first
        self._check(probes, size)

    def _check(self, probes: Probes, size: Size) -> None:
        step = probes.step
        findings = self._findings_of(step)
        if findings.obstacle:
            raise findings.obstacle.copy()
        cutter = self._planner.cutter_or_none(step, probes.batch)
        check = Check(probes, findings, cutter, self._planner.weights(step), size)
        if not step.is_training:
            promise = step.stock_weight() if cutter else None
            check.of_evaluation(promise and rule_of(promise))
        elif sources := self._sources(step):
            check.of_training(sources)
        else:
            raise Undeclared(_UNDECLARED)
        self._verdicts[step] = None

    def _refuse(self, step: Step, refusal: NotSplit) -> None:
        self._tries = 0
        self._verdicts[step] = refusal.copy()
        if refusal.is_lasting:
            self._findings_of(step).obstacle = refusal.copy()
        say(f"AutoMicrobatch: the batch is not split, because {refusal}.")

    def microbatches(
        self, plan: Plan, step: Step, batch: object, ranks: Coordinator
    ) -> list[Microbatch] | None:
        """Returns equally many passes on all ranks, or None on all if the split needs a check. Collective."""
        self._has_parts = False
        if isinstance(self._verdicts.get(step), NoRoom):  # Another remedy may since have made room.
            del self._verdicts[step]
        if not (plan.microbatch_size or self._trainers_sizes[step.label].reference):
            return [Microbatch(batch)]
        size = self._size(plan, step)
        findings = self._findings_of(step)
        if not size.is_inexact and (findings.obstacle or self._verdicts.get(step)):
            size.value = None
        planned = self._planner.plan(step, batch, size, findings if self._is_checked(step) else None)
        found = planned or []
        own = [len(found), step.spec.rank_weight, planned is None, sum(each.samples for each in found)]
        needs, rank_weights, are_unchecked, samples = zip(*ranks.exchange(own), strict=True)
        if any(are_unchecked):
            self._wants_check = True
            return None
        self._samples = max(samples)
        if size.reference:
            self._samples = min(self._samples, size.reference)
        self._has_parts = any(each.part for each in found)
        if not found:
            return [Microbatch(batch)] * max(1, *needs)
        rank_share = step.spec.rank_weight * ranks.size / (sum(rank_weights) or 1)
        return padded(found, max(needs), rank_share)

    def applied(
        self, plan: Plan, step: Step, window: Window, passes: PassRunner
    ) -> AbstractContextManager[object]:
        if not self._has_parts:
            return nullcontext()
        return self._watched(step, window, passes)

    @contextmanager
    def _watched(self, step: Step, window: Window, passes: PassRunner) -> Iterator[None]:
        findings = self._findings_of(step)
        watch = Watch(window, passes, findings)
        joining = Joining(findings, self._is_declared(step))
        try:
            with passes.hooked(joining), watch.installed():
                yield
        except NotSplit as objection:
            self._objection = objection.copy()
            raise Redo from None

    def with_batch_size(self, plan: Plan) -> Plan:
        """A checkpoint may give a size without its batch's, which the first batch after it then tells."""
        if plan.batch_size or not self._samples:
            return plan
        return plan._replace(batch_size=self._samples)

    def relax(self, plan: Plan, passes: int) -> Plan | None:
        if not (self._options and plan.microbatch_size and passes > 1):
            return None
        if 2 * plan.microbatch_size < plan.batch_size:
            return plan._replace(microbatch_size=2 * plan.microbatch_size)
        return plan._replace(microbatch_size=None)

    def size_for_trainer(self, plan: Plan, step: Step) -> int:
        """Returns the size that a trainer with microbatches of its own shows and saves from now on."""
        size = self._size(plan, step).in_use()
        self._trainers_sizes[step.label].shown = size
        return size

    def agree_on_evaluation(self, ranks: Coordinator) -> None:
        """If a rank has found an obstacle alone, all forget their findings and check again. Collective."""
        keys = [key for key in self._findings if key[0] == "eval"]
        if ranks.any(any(self._findings[key].obstacle for key in keys)):
            for key in keys:
                del self._findings[key]

    def metrics(self, plans: Mapping[str, Plan], retries: int) -> dict[str, int]:
        if not (retries or self.has_changed_size):
            return {}
        found = {}
        for label, plan in plans.items():
            size = Size(plan.microbatch_size, plan.batch_size, self._trainers_sizes[label].reference)
            if size.in_use():
                found[f"{label}_microbatch_size"] = size.in_use()
        return found

    def summary(self, plans: Mapping[str, Plan]) -> str:
        sizes = [
            f"{plan.microbatch_size} for {label}" for label, plan in plans.items() if plan.microbatch_size
        ]
        if not sizes:
            return ""
        return f"Microbatch size: {', '.join(sizes)}."


class InexactSplitting(Remedy):
    """The last resort, for a user who has opted in. It replaces the remedies that were not enough."""

    def __init__(self, splitting: Splitting) -> None:
        self._splitting = splitting

    def applies_to(self, step: Step) -> bool:
        return self._splitting.may_be_inexact(step)

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        proposal = self._splitting.smaller(plan, shortage)
        if isinstance(proposal, Refusal):
            return proposal
        return proposal._replace(is_inexact=True, recomputed_blocks=0, offloads_activations=False)

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        if shortage.step.spec.splitting.is_size_automatic:
            warn("No exact remedy is left, so the batch is split as 'auto' splits it without keepstep.")
        else:
            warn("No exact remedy is left, so allow_inexact_split applies. Results will differ.")
        self._splitting.announce(plan, shortage)
