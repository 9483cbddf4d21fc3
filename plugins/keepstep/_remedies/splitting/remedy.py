"""Chooses the size of a part after a failure, and hands the retry loop its microbatches."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from keepstep._distributed import Coordinator
from keepstep._errors import BatchError
from keepstep._remedies.base import Checked, Refusal, Remedy, Shortage
from keepstep._remedies.options import RemedyOptions
from keepstep._remedies.splitting.checks import Checks
from keepstep._remedies.splitting.declarations import how_to_declare, is_declared
from keepstep._remedies.splitting.obstacles import AT_ONE_SAMPLE
from keepstep._remedies.splitting.planning import Planner, padded
from keepstep._remedies.splitting.sizes import Size, TrainersSize, next_size
from keepstep._report import say, warn
from keepstep._step.host import Host
from keepstep._step.passes import PassRunner
from keepstep._step.plan import Plan
from keepstep._step.probes import Probes
from keepstep._step.step import NO_BATCH, Microbatch, Step
from keepstep._step.window import Window


@dataclass
class _CurrentBatch:
    # How many smaller sizes have been tried for it.
    tries: int = 0
    # The samples of the largest rank's batch, if it was cut.
    samples: int = 0
    # Whether this rank's latest microbatches have to be joined.
    has_parts: bool = False
    # The headline of a failure that has made the size smaller, until the user has been told.
    headline: str = ""


class Splitting(Remedy):
    """It owns the plan's `microbatch_size` and `batch_size`."""

    def __init__(self, host: Host, options: RemedyOptions | None) -> None:
        """With no `options`, it does what the trainer would: it cuts and halves, with no check."""
        self.has_changed_size = False
        self._host = host
        self._options = options
        self._planner = Planner(options)
        self._checks = Checks(host, options, self._planner)
        self._trainers_sizes: dict[str, TrainersSize] = defaultdict(TrainersSize)
        self._current = _CurrentBatch()

    def _size(self, plan: Plan, step: Step) -> Size:
        reference = self._trainers_sizes[step.label].reference
        is_automatic = self._options is not None and step.spec.splitting.is_size_automatic
        return Size(plan.microbatch_size, plan.batch_size, reference, is_automatic, plan.is_inexact)

    def begin(self, plan: Plan, step: Step) -> Plan:
        """Returns the plan, fitted to a batch that is about to run."""
        self._current = _CurrentBatch()
        if step.spec.has_own_backward:
            self._checks.note_own_backward(step)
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
        """Without AutoMicrobatch, it only makes the microbatches that the trainer would make itself."""
        return bool(self._options or self._trainers_sizes[step.label].reference)

    def goes_first(self, step: Step) -> bool:
        """A user who has left the size to the trainer expects it to be halved before anything else."""
        return step.spec.splitting.is_size_automatic

    def may_be_inexact(self, step: Step) -> bool:
        """A trainer that finds its own microbatch size splits any loss, also without keepstep."""
        if step.spec.splitting.is_size_automatic:
            return True
        return self._options is not None and self._options.allow_inexact_split

    def first_pass(self, step: Step, batch: object) -> object:
        """Returns what the trainer's first pass would run on without keepstep."""
        return self._planner.first_pass(step, batch, self._size(Plan(), step).fixed)

    def ends(self, step: Step, batch: object) -> tuple[object, object] | None:
        """Returns its first two samples and its last two, one each of two, or None if it cannot be cut."""
        cutter = self._planner.cutter_or_none(step, batch)
        if cutter is None or cutter.whole.samples <= cutter.smallest:
            return None
        size = cutter.smallest
        if cutter.whole.samples > 2 * cutter.smallest:
            size *= 2
        first, last = cutter.ends(size)
        return first.batch, last.batch

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        """Refuses a smaller size if a check has found an obstacle, unless the split need not be exact."""
        step = shortage.step
        if not (self._options or step.spec.splitting.is_size_automatic):
            return Refusal()
        proposal = self.smaller(plan, shortage)
        obstacle = self._checks.obstacle(step)
        if isinstance(proposal, Refusal) or not obstacle or plan.is_inexact:
            return proposal
        told = f"The batch is not split, because {obstacle.reason}."
        if obstacle.needs_declaration and not is_declared(step, self._options):
            told += f"\n  {how_to_declare(shortage.batch, self._host)}"
        return Refusal(told)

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
            size = max(cutter.smallest, next_size(shortage, samples, self._current.tries))
            return plan._replace(microbatch_size=size, batch_size=whole)
        if step.is_training or whole <= cutter.smallest:
            return Refusal(f"The batch cannot be split any further: {AT_ONE_SAMPLE}.")
        return Refusal(
            "The batch cannot be split any further: one sample does not fit beside the outputs of the "
            f"others. Set {step.spec.splitting.batch_size_option} to 1."
        )

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        """The user is told only after the check, which may refuse the split or change its size."""
        self.has_changed_size = True
        self._current.tries += 1
        self._current.headline = shortage.headline
        self._checks.is_due = not plan.is_inexact and not self._checks.is_checked(shortage.step)

    def will_probe(self, step: Step) -> bool:
        """Tells whether the next `check` will run the step."""
        return self._checks.will_probe(step)

    def check(self, plan: Plan, probes: Probes) -> Checked:
        """A new split that meets an obstacle is refused, so that the ladder goes on to the next remedy."""
        if not self._options:
            return Checked(plan)
        headline = self._current.headline
        self._current.headline = ""
        size, obstacle = self._checks.run(probes, self._size(plan, probes.step))
        if obstacle:
            self._current.tries = 0
            say(f"AutoMicrobatch: the batch is not split, because {obstacle.reason}.")
            unsplit = plan._replace(microbatch_size=None, batch_size=size.batch)
            return Checked(unsplit, is_refused=bool(headline))
        if headline:
            say(f"{headline} Redoing the batch in parts of {size.value}.")
        return Checked(plan._replace(microbatch_size=size.value, batch_size=size.batch))

    def microbatches(
        self, plan: Plan, step: Step, batch: object, ranks: Coordinator
    ) -> list[Microbatch] | None:
        """Returns equally many passes on all ranks, or None on all if the split needs a check. Collective."""
        current = self._current
        current.has_parts = False
        self._checks.forget_lack_of_memory(step)
        if not (plan.microbatch_size or self._trainers_sizes[step.label].reference):
            return [Microbatch(batch)]
        size = self._size(plan, step)
        if not size.is_inexact and self._checks.obstacle(step):
            size = replace(size, value=None)
        found = self._planner.microbatches(step, batch, size, self._checks.rules(step))
        is_unchecked = found is None
        if found is None:
            found = []
        own = [len(found), step.spec.rank_weight, is_unchecked, sum(each.samples for each in found)]
        passes, rank_weights, are_unchecked, samples = zip(*ranks.exchange(own), strict=True)
        if any(are_unchecked):
            self._checks.is_due = True
            return None
        current.samples = max(samples)
        if size.reference:
            current.samples = min(current.samples, size.reference)
        current.has_parts = any(each.part for each in found)
        if not found:
            return [Microbatch(batch)] * max(1, *passes)
        rank_share = step.spec.rank_weight * ranks.size / max(1, sum(rank_weights))
        return padded(found, max(passes), rank_share)

    def applied(
        self, plan: Plan, step: Step, window: Window, passes: PassRunner
    ) -> AbstractContextManager[object]:
        if not self._current.has_parts:
            return nullcontext()
        return self._checks.around_parts(step, window, passes)

    def with_batch_size(self, plan: Plan) -> Plan:
        """A checkpoint may give a size without its batch's, which the first batch after it then tells."""
        if plan.batch_size or not self._current.samples:
            return plan
        return plan._replace(batch_size=self._current.samples)

    def relax(self, plan: Plan, passes: int) -> Plan | None:
        """Doubles the size, until the batch is whole again."""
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
        self._checks.agree_on_evaluation(ranks)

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
