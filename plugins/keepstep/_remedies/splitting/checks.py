"""Decides when a split is checked, and remembers the answers."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from keepstep._distributed import Coordinator, InvalidAttempt
from keepstep._remedies.options import RemedyOptions
from keepstep._remedies.splitting.comparing import CutComparer
from keepstep._remedies.splitting.declarations import claims_on, is_declared
from keepstep._remedies.splitting.evaluation_check import check_evaluation
from keepstep._remedies.splitting.history import CheckHistory, SplitRules
from keepstep._remedies.splitting.joining import Joining
from keepstep._remedies.splitting.obstacles import Lasts, Obstacle
from keepstep._remedies.splitting.planning import Planner
from keepstep._remedies.splitting.sizes import Size
from keepstep._remedies.splitting.training_check import check_training
from keepstep._remedies.splitting.watch import Watch
from keepstep._step.host import Host
from keepstep._step.passes import PassRunner
from keepstep._step.probes import Probes
from keepstep._step.step import Step
from keepstep._step.window import Window

_OWN_BACKWARD = Obstacle("the module has a backward method of its own, which would run for each part")
_UNDECLARED = Obstacle(
    "its loss is neither declared nor a stock loss of transformers or TRL", needs_declaration=True
)


class Verdict(NamedTuple):
    """What the checks have to say about a proposed size."""

    # It is smaller than the size that was proposed if the probes did not fit at that.
    size: Size
    obstacle: Obstacle | None = None


class Checks:
    """Training is checked once for each kind of step, and an evaluation for each batch."""

    def __init__(self, host: Host, options: RemedyOptions | None, planner: Planner) -> None:
        # Whether the next call of `run` has to probe. It is the same on all ranks.
        self.is_due = False
        self._host = host
        self._options = options
        self._planner = planner
        self._histories: dict[tuple[str, Hashable], CheckHistory] = defaultdict(CheckHistory)
        # Each batch that has been checked has an entry, which is None if it may be split.
        self._of_batches: WeakKeyDictionary[Step, Obstacle | None] = WeakKeyDictionary()
        # This rank has found it in a real pass, and its peers have yet to hear of it.
        self._found_in_pass: Obstacle | None = None

    def _history(self, step: Step) -> CheckHistory:
        return self._histories[step.label, step.spec.variant]

    def note_own_backward(self, step: Step) -> None:
        self._history(step).obstacle = _OWN_BACKWARD

    def obstacle(self, step: Step) -> Obstacle | None:
        """Returns what is known to rule out a split of this batch."""
        lasting = self._history(step).obstacle
        if lasting:
            return lasting
        return self._of_batches.get(step)

    def forget_lack_of_memory(self, step: Step) -> None:
        """Another remedy may have made room for the probes since they failed."""
        obstacle = self._of_batches.get(step)
        if obstacle and obstacle.is_lack_of_memory:
            del self._of_batches[step]

    def is_checked(self, step: Step) -> bool:
        # A trainer with microbatches of its own has said that an evaluation's metrics add up.
        if step.is_training or step.spec.splitting.microbatch_size:
            return self._history(step).passed is not None
        return step in self._of_batches

    def rules(self, step: Step) -> SplitRules | None:
        """Returns None if the step has to be checked first."""
        if not self.is_checked(step):
            return None
        return self._history(step).passed

    def will_probe(self, step: Step) -> bool:
        if not (self.is_due and self._options):
            return False
        return bool(claims_on(step, self._host, self._options))

    def run(self, probes: Probes, size: Size) -> Verdict:
        """Spreads what a rank has found in the last attempt, and runs the check if it is due. Collective."""
        is_due = self.is_due
        self.is_due = False
        verdict = self._hear_from_passes(probes, size)
        if is_due and not verdict.obstacle:
            verdict = self._check(probes, verdict.size)
        if verdict.obstacle:
            self._of_batches[probes.step] = verdict.obstacle
            if verdict.obstacle.lasts is Lasts.RUN:
                self._history(probes.step).obstacle = verdict.obstacle
        return verdict

    def _hear_from_passes(self, probes: Probes, size: Size) -> Verdict:
        """All ranks take the first rank's obstacle, since all must split or none. Collective."""
        own = self._found_in_pass
        self._found_in_pass = None
        if not probes.ranks.any(own is not None):
            return Verdict(size)
        first = next(each for each in probes.ranks.gather(own) if each)
        # A check of this very batch has missed it already, and another would too.
        if first.needs_check and probes.step not in self._of_batches:
            return self._check(probes, size)
        return Verdict(size, first)

    def _check(self, probes: Probes, size: Size) -> Verdict:
        """Runs the check for training or for an evaluation, and keeps its rules if it passes. Collective."""
        assert self._options is not None
        step = probes.step
        history = self._history(step)
        if history.obstacle:
            return Verdict(size, history.obstacle)
        cutter = self._planner.cutter_or_none(step, probes.batch)
        comparer = CutComparer(probes, history, cutter, self._planner.weights(step), size)
        found: SplitRules | Obstacle = _UNDECLARED
        if not step.is_training:
            stock_weight = None
            if cutter:
                stock_weight = step.stock_weight()
            found = check_evaluation(comparer, stock_weight)
        elif claims := claims_on(step, self._host, self._options):
            found = check_training(comparer, claims)
        if isinstance(found, Obstacle):
            return Verdict(comparer.size, found)
        history.passed = found
        self._of_batches[step] = None
        return Verdict(comparer.size)

    @contextmanager
    def around_parts(self, step: Step, window: Window, passes: PassRunner) -> Iterator[None]:
        """Joins what the real passes leave behind, and watches them for what no probe can see."""
        history = self._history(step)
        assert history.passed is not None
        watch = Watch(window, passes, history.passed, self._abandon)
        joining = Joining(history, is_declared(step, self._options), self._abandon)
        with passes.hooked(joining), watch.installed():
            yield

    def _abandon(self, obstacle: Obstacle) -> NoReturn:
        """A hook is in the middle of the user's step, which it can leave only by raising."""
        self._found_in_pass = obstacle
        raise InvalidAttempt

    def agree_on_evaluation(self, ranks: Coordinator) -> None:
        """If a rank has found an obstacle alone, all forget what they know and check again. Collective."""
        keys = [key for key in self._histories if key[0] == "eval"]
        if ranks.any(any(self._histories[key].obstacle for key in keys)):
            for key in keys:
                del self._histories[key]
