"""The remedy of splitting: runs a batch in parts, where that is proven to give the same result."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from keepstep._distributed import Coordinator, Redo
from keepstep._errors import BatchError, OutOfMemoryError
from keepstep._patching import wrapped
from keepstep._report import fingerprint, listing, say, warn, with_argument
from keepstep._step.interface import NO_BATCH, Microbatch, Step
from keepstep._step.passes import PassRunner
from keepstep._step.probes import Probes
from keepstep._step.readings import LOSS
from keepstep._step.remedies import NeedsProbes, Refusal, Remedy, Shortage
from keepstep._step.splitting.counts import WEIGHT
from keepstep._step.splitting.joining import Joining
from keepstep._step.splitting.planning import Doubt, Planner, padded
from keepstep._step.splitting.proof import AT_ONE_SAMPLE, Findings, Proof, Unproven
from keepstep._step.splitting.sizes import Size
from keepstep._step.splitting.watch import Outdated, Watch
from keepstep._step.window import Window

_OPT_IN = with_argument("auto_microbatch", "allow_inexact_split", "True")
_OWN_BACKWARD = "the module has a backward method of its own, which would run for each part"
_HIDDEN_STATE = (
    "Out of memory, and the step cannot be redone: it gives another loss each time, from state that keepstep "
    "cannot put back, such as a global counter, a random generator of its own or what it has kept of the "
    f"last batch. Keep that state in a buffer, or accept another result with {_OPT_IN}."
)
_PACKED = 2**31  # a proposal is a size times this, plus the samples of its batch
_FIRST_GAP, _LONGEST_GAP = 16, 1024  # batches between two proofs


class Splitting(Remedy):
    def __init__(self, options: Any = None, acts_after_backward: bool = False) -> None:
        """Without AutoMicrobatch's `options`, it does what the trainer would: cut and halve, unproven."""
        self.options, self._acts_after_backward = options, acts_after_backward
        self.sizes: dict[str, Size] = defaultdict(lambda: Size(is_inexact=not options))
        self._findings: dict[tuple[str, Hashable], Findings] = defaultdict(Findings)
        self._planner = Planner(options and options.split, options and options.weight)
        # For a batch that has been probed, why it is not split. Empty if it is proven.
        self._verdicts: WeakKeyDictionary[Step, str] = WeakKeyDictionary()
        self._doubt: Doubt | None = None  # this rank's reason to ask for a proof
        self._objection: Unproven | None = None  # that this rank has found in the real passes
        self._has_failed = self._has_shrunk = self._has_parts = False

    def _known(self, step: Step) -> Findings:
        return self._findings[step.label, step.variant]

    def begin(self, step: Step) -> bool:
        size = self.sizes[step.label]
        size.is_automatic = bool(self.options and step.is_size_automatic)
        if step.microbatch_size and step.microbatch_size != size.shown:
            size.reference = size.shown = step.microbatch_size
            size.value = size.value if size.value and size.value < size.reference else None
        if step.has_own_backward:
            self._known(step).obstacle = _OWN_BACKWARD
        return bool(self.options or size.reference)

    def propose(self, shortage: Shortage) -> int:
        step, self._has_failed = shortage.step, True
        if not (self.options or step.is_size_automatic):
            raise Refusal
        reason = self._known(step).obstacle or self._verdicts.get(step)
        if reason and not self.sizes[step.label].is_inexact:
            is_useless = reason == AT_ONE_SAMPLE or self.options.allow_inexact_split
            advice = "" if is_useless else f" {_OPT_IN} would split it all the same, to another result."
            raise Refusal(f"The batch is not split, because {reason}.{advice}")
        return self.halved(shortage)

    def halved(self, shortage: Shortage) -> int:
        """A proposal, whether or not the split would be exact."""
        _, step, batch, microbatch = shortage
        if batch is NO_BATCH:  # this rank runs nothing of its own, so there is nothing to make smaller
            raise Refusal("This rank has no batch to split, and only stands in.")
        size = self.sizes[step.label]
        try:
            whole = self._planner.largest_pass(step, batch, size.fixed, self._known(step).is_stacked)
        except BatchError as unsplittable:
            raise Refusal(str(unsplittable)) from unsplittable
        samples = min((microbatch and microbatch.samples) or whole, size.for_batch(whole) or whole)
        if samples <= 1:
            raise Refusal(f"The batch cannot be split any further: {AT_ONE_SAMPLE}.")
        return -(-samples // 2) * _PACKED + whole

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        size = self.sizes[shortage.step.label]
        size.value, size.batch = divmod(min(proposals), _PACKED)
        size.has_changed = self._has_shrunk = True

    def probe(self, step: Step, probes: Probes) -> None:
        if not self.options:
            return
        size, known, objection = self.sizes[step.label], self._known(step), self._objection
        is_unproven = step not in self._verdicts and not known.obstacle and known.due <= 0
        own = [self._doubt or (size.value and is_unproven), self._has_failed and not known.is_examined]
        own += [step.is_training and bool(probes.strays())]
        rows = probes.ranks.exchange([*map(bool, own), bool(objection and objection.is_lasting)])
        proves, examines, has_strays, is_lasting = map(any, zip(*rows, strict=True))
        batch = self._doubt.batch if self._doubt else self._planner.first_pass(step, probes.batch, size.fixed)
        probes.batch = probes.filler = batch
        cutter = partial(self._planner.cutter_or_none, step)
        proof = Proof(probes, known, cutter, self.options.weight or step.weight, step.is_training)
        place = self._doubt.place if self._doubt else 0
        self._doubt, self._objection, self._has_failed = None, None, False
        if reason := probes.first_of_all(str(objection or "")):
            self._refuse(step, Unproven(reason, is_lasting))
        elif proves and size.value and not size.is_inexact:
            self._prove(step, place, proof, probes)
        # A step that carries a state for each row fails on the proof's few rows, before it is examined.
        if (examines or has_strays) and not (probes.has_run and known.is_examined):
            proof.examine()
        if known.has_hidden_state and not self.options.allow_inexact_split:
            raise OutOfMemoryError(_HIDDEN_STATE)
        self._tell(step)

    def _prove(self, step: Step, place: int, proof: Proof, probes: Probes) -> None:
        size, known = self.sizes[step.label], self._known(step)
        is_first = known.rules is None
        try:
            proof.prove(size, trusts_user=bool(self.options.weight or self.options.split))
        except Unproven as unproven:
            self._refuse(step, unproven)
            return
        self._verdicts[step] = ""
        self._planner.own_rules.setdefault(step, {})[place] = known.rules
        # Layers that start at zero hide on the first step what depends on them.
        known.gap = 1 if probes.windows == 1 else min(max(_FIRST_GAP, 8 * known.gap), _LONGEST_GAP)
        known.due = known.gap
        rules = (known.rules or {}).get(LOSS, [])
        if is_first and self.options.weight and rules and all(rule.over != WEIGHT for rule in rules):
            warn(f"weight= does not fit the loss, which is {rules[0]}. Splitting by that instead.")
        if is_first and known.unproven:
            names = listing(list(dict.fromkeys(known.unproven)), 4)
            warn(f"The weights stay exact, but a split batch gives only its parts' values of: {names}.")

    def _refuse(self, step: Step, unproven: Unproven) -> None:
        self._verdicts[step], self.sizes[step.label].value = str(unproven), None
        self._known(step).due = 0
        if unproven.is_lasting:
            self._known(step).obstacle = str(unproven)
        say(f"AutoMicrobatch: the batch is not split, because {unproven}.")

    def _tell(self, step: Step) -> None:
        size, rules = self.sizes[step.label], (self._known(step).rules or {}).get(LOSS)
        if self._has_shrunk and size.value:
            loop = "training" if step.is_training else "evaluation"
            proven = (
                f" Probes show the loss to be {rules[0]}."
                if rules and step.is_training and not size.is_inexact
                else ""
            )
            parts = f"parts of {size.value}.{proven}"
            say(f"AutoMicrobatch: out of memory in {loop}. Redoing the batch in {parts}")
        self._has_shrunk = False

    def microbatches(self, step: Step, given: list[Microbatch], ranks: Coordinator) -> list[Microbatch]:
        size, self._has_parts = self.sizes[step.label], False
        if not (size.value or size.reference):
            return given
        found, self._doubt = list[Microbatch](), None
        try:
            found = self._planner.plan(
                step, given[0].batch, size, self._known(step), self._verdicts.get(step)
            )
        except Doubt as doubt:
            self._doubt = doubt.with_traceback(None)
        own = [len(found), step.rank_weight, bool(self._doubt), sum(each.samples for each in found)]
        needs, rank_weights, doubts, samples = zip(*ranks.exchange(own), strict=True)
        if any(doubts):
            raise NeedsProbes
        size.batch = size.batch or min(max(samples), size.reference or _PACKED)  # a checkpoint may not tell
        self._has_parts = any(each.part for each in found)
        rank_share = step.rank_weight * ranks.size / (sum(rank_weights) or 1)
        return padded(found, max(needs), rank_share) if found else given * max(1, *needs)

    def around_passes(self, step: Step, window: Window, passes: PassRunner) -> AbstractContextManager[object]:
        return self._watched(step, window, passes) if self._has_parts else nullcontext()

    @contextmanager
    def _watched(self, step: Step, window: Window, passes: PassRunner) -> Iterator[None]:
        known = self._known(step)
        watch = Watch(window, known, step in self._verdicts, self._acts_after_backward)
        try:
            with wrapped(passes, "run", Joining(known.generators).run), watch.installed(passes):
                yield
        except Unproven as objection:
            self._objection = Unproven(str(objection), objection.is_lasting)
            raise Redo from None
        except Outdated:
            known.due = 0
            raise Redo from None

    def ease(self, step: Step, passes: int) -> bool:
        size = self.sizes[step.label]
        if is_in_use := bool(self.options and size.value and passes > 1):
            size.grow()
        return is_in_use

    def end(self, step: Step) -> None:
        size = self.sizes[step.label]
        self._known(step).due -= 1
        if step.microbatch_size:
            step.microbatch_size = size.shown = size.in_use()

    def agree(self, coordinator: Coordinator) -> None:
        size, keys = self.sizes["eval"], [key for key in self._findings if key[0] == "eval"]
        known = [
            (repr(key), each.obstacle, each.rules is None, each.is_stacked)
            for key in keys
            if (each := self._findings[key]).is_examined
        ]
        rows = coordinator.exchange(
            [size.value or _PACKED, size.batch, size.is_inexact, fingerprint(sorted(known))]
        )
        value, size.batch, *_ = min(rows)
        size.value, size.is_inexact = None if value == _PACKED else value, any(row[2] for row in rows)
        for key in keys if len({row[3] for row in rows}) > 1 else ():
            del self._findings[key]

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
        self._splitting, self._replaced = splitting, replaced

    def propose(self, shortage: Shortage) -> int:
        return self._splitting.halved(shortage)

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        warn("No exact remedy is left, so allow_inexact_split applies. Results will differ.")
        self._splitting.sizes[shortage.step.label].is_inexact = True
        self._splitting.apply(shortage, proposals)
        for remedy in self._replaced if shortage.step.is_training else ():
            while remedy.ease(shortage.step, 1):
                pass
