"""Finds out, on all ranks together, whether a step gives the same result in parts, and by which rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from keepstep._distributed.failures import release_frames
from keepstep._errors import BatchError
from keepstep._step.nudging import has_row_values, with_unlike_row_values
from keepstep._step.probes import Probes
from keepstep._step.readings import LOSS, Path, name_of
from keepstep._step.rules import Rule
from keepstep._step.splitting.counts import WEIGHT
from keepstep._step.splitting.cutting import Cutter, RowCutter
from keepstep._step.splitting.equations import disagreement, is_constant
from keepstep._step.splitting.sizes import Size
from keepstep._step.splitting.trial import Trial

NEAR_TIE = 1e-3  # the `disagreement` up to which a proof may fail to tell two rules apart
AT_ONE_SAMPLE = "it runs out of memory even at one sample"
_COUPLED = (
    "the loss is no sum over samples, and no mean over samples, labels or a mask. Its rows depend on each "
    "other or on noise from outside torch, or its terms are averaged over different counts"
)
_BLIND = "the samples of this batch have losses too much alike to prove a split exact"

_NO_PAIRS = "If its rows are stacked pairs, a proof needs two of those, which do not fit in memory"


@dataclass
class Findings:
    """What is known of one kind of step."""

    rules: dict[Path, list[Rule]] | None = None  # None until a split is proven
    is_stacked: bool = False
    obstacle: str = ""  # to any split, for the rest of the run
    refuted: dict[bool, set[Rule]] = field(default_factory=lambda: {False: set(), True: set()})  # by layout
    generators: set[str] = field(default_factory=set)
    forms: set[object] = field(default_factory=set)  # the traits of the graphs that were proven
    due: int = 0  # batches until the next proof
    gap: int = 0  # between the last two
    unproven: list[str] = field(default_factory=list)  # what a training step reports, but not exactly
    constant: set[Path] = field(default_factory=set)  # the values that all probes gave alike
    loops_over_samples: bool = False
    is_examined: bool = False
    has_hidden_state: bool = False


class Unproven(Exception):
    """Raised on all ranks."""

    def __init__(self, reason: str, is_lasting: bool = False) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


class _Raises(Unproven):
    """The step has raised an exception in a probe."""


class _TooLarge(Unproven):
    """A probe has run out of memory."""


class Proof:
    """All ranks run the same stages, so that a collective of the user's finds batches of one size."""

    def __init__(
        self,
        probes: Probes,
        findings: Findings,
        cutter: Callable[[Any, bool], Cutter | RowCutter | None],
        weight: Any,
        is_training: bool,
    ) -> None:
        self._probes, self._ranks, self._findings = probes, probes.ranks, findings
        self._cutter, self._weight, self._is_training = cutter, weight, is_training

    def examine(self) -> None:
        """Only learns what the step carries from pass to pass. Collective."""
        for cutter in (self._cutter(self._probes.batch, False), None):
            try:
                self._examine(Trial(self._probes, cutter, self._weight, self._is_training), 2)
            except _Raises:
                continue
            except Unproven:
                pass
            break
        self._findings.is_examined = True

    def prove(self, size: Size, trusts_user: bool) -> None:
        """Raises Unproven, or fills in the findings. It may make the size smaller. Collective."""
        findings, failures = self._findings, list[Unproven]()
        for is_stacked in (False, True) if findings.rules is None else (findings.is_stacked,):
            trial = self._trial(self._probes.batch, is_stacked, findings.refuted[is_stacked])
            if not any(map(any, self._ranks.distinct([trial.cutter is not None]))):
                continue
            try:
                self._try_until_sighted(trial, size, is_stacked)
                findings.is_stacked = is_stacked
                return
            except _TooLarge:
                if not is_stacked:
                    self._without_pairs(trial, trusts_user)
                    size.value = 1
                    return
                failures = [type(failure)(f"{failure}. {_NO_PAIRS}") for failure in failures]
            except Unproven as failure:
                if findings.obstacle:
                    raise
                failures.append(failure)
        reasons = sorted(failures, key=lambda failure: (isinstance(failure, _Raises), failure.is_lasting))
        reason = str(reasons[0]) if reasons else "the batch has only one sample"
        raise Unproven(reason, bool(failures) and all(failure.is_lasting for failure in failures))

    def _trial(self, batch: Any, is_stacked: bool, refuted: set[Rule]) -> Trial:
        cutter = self._cutter(batch, is_stacked)
        usable = None if is_stacked and isinstance(cutter, Cutter) else cutter
        trial = Trial(self._probes, usable, self._weight, self._is_training)
        trial.refuted = refuted
        return trial

    def _try_until_sighted(self, trial: Trial, size: Size, is_stacked: bool) -> None:
        """A made-up batch may prove a rule that the real one has not refuted. It refutes none for good."""
        try:
            self._try(trial, size)
        except Unproven as failure:
            batch = self._probes.batch
            if str(failure) != _BLIND or not any(map(any, self._ranks.distinct([has_row_values(batch)]))):
                raise
            try:
                self._try(self._trial(with_unlike_row_values(batch), is_stacked, set(trial.refuted)), size)
            except Unproven:
                raise failure from None

    def _run(self, stage: Callable[[], None]) -> None:
        if not (failure := self._probes.run(stage)):
            return
        if isinstance(failure.fatal, BatchError):  # as from the user's `weight=`
            raise failure.fatal
        if failure.fatal:
            release_frames(failure.fatal)
            text = self._probes.first_of_all(f"{type(failure.fatal).__name__}: {failure.fatal}")
            raise _Raises(f"the step fails on a part of the batch, with {text.splitlines()[0]:.200}", True)
        raise _TooLarge("two samples do not fit in memory, and a proof needs them")

    def _examine(self, trial: Trial, samples: int) -> None:
        probes, findings = self._probes, self._findings
        try:
            self._run(partial(trial.examine, samples))
        except _Raises:
            if probes.with_grad or not self._is_training:
                raise
            probes.with_grad = True
            try:
                self._run(partial(trial.examine, samples))
            except Unproven:
                probes.with_grad = False
                raise
        strays = probes.strays() if self._is_training else []
        if any(map(any, self._ranks.distinct([bool(strays)]))):
            # If the step fails on their old values, they stay as they are.
            probes.run(partial(trial.examine_strays, strays))
        # A step that fails on the other batch shows nothing by that.
        probes.run(trial.examine_after_another)
        findings.is_examined = True
        findings.has_hidden_state = any(map(any, self._ranks.distinct([trial.habits.has_hidden_state])))
        self._refuse_moving(trial)

    def _refuse_moving(self, trial: Trial) -> None:
        moved = self._probes.first_of_all(trial.habits.moved)
        if moved or self._findings.has_hidden_state:
            self._findings.obstacle = moves_state(moved or "state that keepstep cannot see")
            raise Unproven(self._findings.obstacle, True)

    def _try(self, trial: Trial, size: Size) -> None:
        self._examine(trial, 2)
        self._run(trial.exchange_a_pair)
        is_blind = not self._pool(trial) and self._is_training and not self._probes.nudges
        if is_blind and any(map(any, self._ranks.distinct([bool(trial.equations)]))):
            self._probes.nudges = True
            trial.forget()
            self._run(trial.exchange_a_pair)
            self._pool(trial)
        (largest,) = max(self._ranks.exchange([trial.cutter.whole.samples if trial.cutter else 0]))
        while True:
            try:
                self._try_parts(trial, size)
                break
            except _TooLarge:
                if size.value == 1 and size.batch >= largest:
                    raise
                size.value, size.batch = -(-(size.for_batch(largest) or 1) // 2), max(size.batch, largest)
        is_by_hand = any(map(any, self._ranks.distinct([isinstance(trial.cutter, Cutter)])))
        if is_by_hand or size.probe_fails or not self._is_training:
            self._run(trial.halve_a_pair)
        self._run(trial.exchange_more_pairs)
        self._conclude(trial, self._pool(trial))

    def _try_parts(self, trial: Trial, size: Size) -> None:
        self._run(partial(trial.read_parts, size))
        if self._is_training and not size.probe_fails:
            try:
                self._run(trial.read_whole)
            except _TooLarge:
                size.probe_fails = True
        is_coarse = any(map(any, self._ranks.distinct([trial.is_coarse])))
        if is_coarse or size.probe_fails or not self._is_training:
            self._run(trial.mix_parts)
        if not self._is_training:
            self._run(trial.halve_parts)

    def _pool(self, trial: Trial) -> list[Rule]:
        """The loss's rules that a rank has seen to hold, and none has seen to fail."""
        self._refuse_moving(trial)
        if not self._is_training:
            return []
        own = trial.survivors(LOSS) if trial.equations else []
        refuted = set(trial.possible(LOSS)) - set(own) if trial.equations else set()
        is_finite = all(math.isfinite(loss) for each in trial.equations for loss in each.losses())
        is_sighted = any(equation.is_sighted() for equation in trial.equations)
        reports = self._ranks.gather((own, refuted, bool(trial.equations), is_finite, is_sighted))
        refuted = set().union(*(report[1] for report in reports))
        if is_lasting := all(report[3] for report in reports):  # a NaN may come from this batch alone
            trial.refuted |= refuted
        standing = [[rule for rule in report[0] if rule not in refuted] for report in reports]
        if any(report[2] for report in reports) and not any(standing):
            raise Unproven(_COUPLED, is_lasting)
        sighted = [
            rule for rules, report in zip(standing, reports, strict=True) if report[4] for rule in rules
        ]
        return list(dict.fromkeys([*(rule for rule in own if rule in sighted), *sighted]))

    def _conclude(self, trial: Trial, loss_rules: list[Rule]) -> None:
        rules, complaint, is_lasting = trial.rules(), "", not self._is_training
        if self._is_training:
            known = [rule for rule in loss_rules if not trial.cutter or rule.over in trial.counts]
            gaps = (
                disagreement(known, trial.part_tallies)
                if known and trial.part_tallies
                else [0.0] * len(known)
            )
            complaint = _BLIND if max(gaps, default=math.inf) > NEAR_TIE else ""
            rules = {path: _preferring(own, known) for path, own in rules.items()}
            rules[LOSS] = [rule for rule, gap in zip(known, gaps, strict=True) if gap < 1e-6]
        unproven = [path for path, own in rules.items() if not own and path not in trial.habits.unrepeatable]
        if unproven and not self._is_training:
            complaint = f"{name_of(unproven[0])} does not follow from its values for the parts"
        if complaint := self._probes.first_of_all(complaint):
            raise Unproven(complaint, is_lasting)
        self._findings.rules, self._findings.generators = rules, trial.generators()
        terms = trial.terms()
        self._findings.constant = {
            path for path, own in rules.items() if own and is_constant(path, own[0], terms)
        }
        self._findings.loops_over_samples = any(map(any, self._ranks.distinct([trial.loops_over_samples()])))
        self._findings.unproven = [name_of(path) for path in unproven if path[0] != "outputs"]

    def _without_pairs(self, trial: Trial, trusts_user: bool) -> None:
        """Nothing can be proven. The user's own `weight=` or `split=` is then taken at its word."""
        try:
            self._examine(trial, 1)
        except _TooLarge:
            raise Unproven(AT_ONE_SAMPLE) from None
        if not trusts_user:
            raise Unproven("two samples do not fit in memory, and a proof needs them")
        if self._findings.rules is None:
            self._findings.loops_over_samples = True
            self._findings.rules = {LOSS: [Rule("mean", WEIGHT) if self._weight else Rule("mean")]}


def _preferring(rules: list[Rule], of_loss: list[Rule]) -> list[Rule]:
    """A value that could be a mean over several counts is most likely one over the loss's."""
    kinds, counts = list(dict.fromkeys(rule.kind for rule in rules)), [rule.over for rule in of_loss]
    return sorted(rules, key=lambda rule: (kinds.index(rule.kind), rule.over not in counts))


def moves_state(state: str) -> str:
    return f"the step changes {state}, and would do so once for each part"
