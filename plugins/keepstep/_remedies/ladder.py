"""The remedies in their order: which one answers a failure, and which is relaxed first."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from keepstep._distributed import Coordinator
from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._remedies.head import HeadCutting
from keepstep._remedies.offloading import Offloading
from keepstep._remedies.optimizer_offloading import OptimizerOffloading
from keepstep._remedies.options import RemedyOptions
from keepstep._remedies.pace import FIRST_WAIT, Pace
from keepstep._remedies.recomputing import Recomputing
from keepstep._remedies.retrying import Retrying
from keepstep._remedies.splitting import InexactSplitting, Splitting
from keepstep._step import Host, ManualStep, Plan, Step


class Choice(NamedTuple):
    """The remedy on which the ranks have agreed, and its plan."""

    remedy: Remedy
    plan: Plan


class Exhausted(NamedTuple):
    """Some rank has run out of memory, and each remedy has been refused."""

    reasons: list[str]


class Ladder:
    """It lasts for a whole job, and keeps the plan for each label from one batch to the next."""

    def __init__(self, host: Host, options: RemedyOptions | None) -> None:
        """With no `options`, AutoMicrobatch is off, and batches are cut only as the trainer itself would."""
        self.options = options
        self.splitting = Splitting(host, options)
        self.remedies: list[Remedy] = [self.splitting]
        self._grow_after: int | None = None
        if options:
            self._grow_after = options.grow_after
            self.remedies = [
                Retrying(),
                Recomputing(host.model),
                HeadCutting(host.model),
                self.splitting,
                Offloading(),
                OptimizerOffloading(host),
                InexactSplitting(self.splitting),
            ]
        self.plans: dict[str, Plan] = defaultdict(Plan)
        self.paces: dict[str, Pace] = defaultdict(lambda: Pace(self._grow_after or FIRST_WAIT))
        # Whether the latest failure has come from an allocator, and not from a test. None before the first.
        self.is_shortage_real: bool | None = None
        # For each label, the remedy that was relaxed last, unless a failure has followed.
        self._relaxed: dict[str, Remedy] = {}

    def choose(
        self, remedies: Sequence[Remedy], plan: Plan, shortage: Shortage, ranks: Coordinator
    ) -> Choice | Exhausted | None:
        """Finds the first remedy that no rank refuses. It returns None if no rank has run out. Collective."""
        reasons: list[str] = []
        for remedy in sorted(remedies, key=lambda each: self._rung(each, shortage.step)):
            own = None
            if shortage.error:
                own = remedy.escalate(plan, shortage)
            answers = ranks.gather(own)
            proposals = [each for each in answers if isinstance(each, Plan)]
            refusals = [each.reason for each in answers if isinstance(each, Refusal)]
            if not refusals:
                if not proposals:
                    return None
                return Choice(remedy, max(proposals, key=Plan.strength))
            if isinstance(remedy, Retrying):
                # The error lists it first, also where it was put off.
                reasons = refusals + reasons
            else:
                reasons += refusals
        return Exhausted([reason for reason in dict.fromkeys(reasons) if reason])

    def _rung(self, remedy: Remedy, step: Step) -> int:
        """Remedies on a lower rung are tried first. Those on one rung keep their order."""
        if remedy.goes_first(step):
            return 0
        if self.paces[step.label].is_unsettled:
            if remedy is self._relaxed.get(step.label):
                return 0
            # A plain retry would fail again, and a retry of every batch would halve the speed.
            if isinstance(remedy, Retrying):
                return 2
        return 1

    def note_failed_batch(self, step: Step) -> None:
        self.paces[step.label] = self.paces[step.label].after_failure(bool(self._grow_after))
        self._relaxed.pop(step.label, None)

    def after_success(self, remedies: Sequence[Remedy], plan: Plan, step: Step, passes: int) -> Plan:
        """Returns the next batch's plan. If that is due, the last remedy that is in use is relaxed in it."""
        pace = self.paces[step.label]
        pace.count_healthy_batch()
        if not pace.is_due:
            return plan
        # A weaker plan may fail after an optimizer has stepped. Only the user can choose to risk that.
        if isinstance(step, ManualStep) and not self._grow_after:
            return plan
        in_order = sorted(remedies, key=lambda each: not each.goes_first(step))
        for remedy in reversed(in_order):
            weaker = remedy.relax(plan, passes)
            if weaker is not None:
                pace.note_relaxing(bool(self._grow_after))
                self._relaxed[step.label] = remedy
                return weaker
        return plan

    def agree_on_evaluation(self, ranks: Coordinator) -> None:
        """Evens out what the ranks have learnt in an earlier evaluation that each ran alone. Collective."""
        everyones = ranks.gather((self.paces["eval"], self.plans["eval"]))
        paces: list[Pace] = [pace for pace, _ in everyones]
        plans: list[Plan] = [plan for _, plan in everyones]
        slowest = max(paces, key=lambda each: (each.wait, -each.healthy, each.due, each.has_relaxed))
        self.paces["eval"] = Pace(slowest.wait, slowest.healthy, slowest.due, slowest.has_relaxed)
        self._relaxed.pop("eval", None)

        smallest = max(plans, key=lambda each: each._replace(head_chunks=0).strength())
        self.plans["eval"] = smallest._replace(
            head_chunks=max(each.head_chunks for each in plans),
            is_inexact=any(each.is_inexact for each in plans),
        )
        # Each evaluation begins with the optimizer's state in its place.
        for label, plan in self.plans.items():
            self.plans[label] = plan._replace(offloads_optimizer=False)
        self.splitting.agree_on_evaluation(ranks)

    def metrics(self, retries: int) -> dict[str, int]:
        found: dict[str, int] = {}
        for remedy in self.remedies:
            found |= remedy.metrics(self.plans, retries)
        return found

    def summary(self) -> list[str]:
        sentences = [remedy.summary(self.plans) for remedy in self.remedies]
        return [sentence for sentence in sentences if sentence]
