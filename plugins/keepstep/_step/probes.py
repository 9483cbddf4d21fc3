"""Probes: forward passes that are run only to see what the step does. They leave no trace."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._distributed import Coordinator
from keepstep._distributed.coordinator import FailedAttempt
from keepstep._patching import replaced
from keepstep._step.attributes import Attributes, Key
from keepstep._step.batches import mapped
from keepstep._step.interface import Microbatch, Step
from keepstep._step.noiseless import Noiseless
from keepstep._step.nudging import nudged, with_halved_floats
from keepstep._step.passes import PassRunner
from keepstep._step.random_state import RandomState
from keepstep._step.readings import LOSS, Digest, Path, digests, of_result
from keepstep._step.schedules import Values, changes
from keepstep._step.side_effects import KEPT_ITEMS, Collections
from keepstep._step.window import Window

_FAR_AHEAD = 1_000_001  # odd, for a step that alternates

# A batch is made only for its own pass, because memory may hold no second one.
MakeBatch = Callable[[], Any]


class Reading(NamedTuple):
    values: dict[Path, Digest]
    moved: str  # a buffer or a weight that the pass has changed
    attributes: dict[Key, Any]  # those that it has set, with their new values
    random: RandomState  # after it
    noise: Noiseless
    schedule: Values  # after it

    @property
    def loss(self) -> float | None:
        return self.values[LOSS].value if LOSS in self.values else None


class Habits(NamedTuple):
    """What a pass leaves behind for the next."""

    moved: str = ""  # names the state, if keepstep can put it back
    has_hidden_state: bool = False
    unrepeatable: frozenset[Path] = frozenset()  # values such as a time, or a running mean


class Probes:
    """To the engines and to Lockstep each probe is a pass of an evaluation, so waiting gradients are kept."""

    def __init__(self, window: Window, evaluation: Window, ranks: Coordinator, passes: PassRunner) -> None:
        assert window.running is not None
        self.ranks, self.saver, self.windows = ranks, window.saver, window.count
        self._step: Step = window.running.step
        self._kept = window.running.kept
        self._schedule = window.running.schedule
        self._first_schedule: Values | None = None  # as the first probe has left it
        self.batch = self._kept.batch if self._kept else self._step.batch
        self.filler = self.batch  # what this rank runs while its peers have more to probe
        self.with_grad = False  # for a step that differentiates in forward
        self.nudges = False  # whether the layers that train act as if they had another bias
        self.has_run = False
        self._is_noisy = True  # until a probe shows that the step can do without Noiseless, which is slow
        self._window, self._evaluation, self._passes = window, evaluation, passes

    def first_of_all(self, text: str) -> str:
        """The first rank's text that is not empty. Collective, and one exchange if none has any."""
        ranks = [rank for rank, (has,) in enumerate(self.ranks.exchange([bool(text)])) if has]
        return self.ranks.share(text, ranks[0]) if ranks else ""

    def rounding(self, reading: Reading) -> float:
        """By how much the same value may differ when other kernels compute it. A GPU may use TF32."""
        return max(1e-5 if self.saver.device.type == "cpu" else 1e-3, reading.noise.rounding)

    def run(self, stage: Callable[[], None]) -> FailedAttempt | None:
        """Runs a function that calls `read` as often as it likes. None if it ends well on all. Collective."""
        self._window.engine.prepare(False)
        self._is_saved, self.has_run = False, True
        failure = self.ranks.attempt(lambda: self._run(stage), self._step.release)
        if failure or self._window.is_training:
            self._passes.abandon()
            self._evaluation.reset_after_probes(self.ranks.size, has_failed=failure is not None)
        if self._is_saved:
            self.saver.weights.look(by_value=failure is not None)
            self._put_back()
        return failure

    def _run(self, stage: Callable[[], None]) -> None:
        self.saver.weights.look()
        self._state, self._effects = self.saver.save(), self.saver.side_effects(self._step.metrics)
        self._attributes = Attributes(self.saver.with_attributes)
        self._collections = Collections(self.saver.keepers)
        self._is_saved = True
        stage()
        while any(map(any, self.ranks.distinct([False]))):
            self._read(self.filler)
            self._put_back()

    def read(self, batch: Any, counts_operators: bool = False) -> Reading:
        self._effects.clear_sums()  # a large sum would round away what this pass adds
        with replaced(self, "_is_noisy", self._is_noisy or counts_operators):
            reading = self._announce(batch)
        self._put_back()
        return reading

    def _announce(self, batch: Any, by_value: bool = False) -> Reading:
        self.ranks.exchange([True])
        self.filler = batch
        return self._read(batch, by_value)

    def _read(self, batch: Any, by_value: bool = False) -> Reading:
        batch = mapped(batch, Tensor.clone, lambda array: array.copy())  # the step may write to it
        self.saver.schedules.restore(self._schedule)
        before = self._effects.mark()
        with self._as_a_probe() as noise:
            result = self._passes.run(self._evaluation, self._step, Microbatch(batch, is_last=False))
        values = dict(digests(of_result(result) | self._effects.added_since(before)))
        moved, random = self._state.moved(by_value), RandomState(self.saver.device)
        schedule = self.saver.schedules.read()
        if self._first_schedule is None:
            self._first_schedule = schedule
        elif changes(self._first_schedule, schedule):
            moved = moved or "the learning rate according to its rows"
        return Reading(values, moved, self._attributes.changed(), random, noise, schedule)

    @contextmanager
    def _as_a_probe(self) -> Iterator[Noiseless]:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(torch.clear_autocast_cache)  # its casts of the weights would pass no gradient
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # each new shape would recompile
            stack.enter_context(torch.set_grad_enabled(self.with_grad))
            if self.nudges:
                stack.enter_context(nudged(self.saver.modules[0]))
            if self.with_grad:
                stack.enter_context(self._window.engine.accumulating())
            yield stack.enter_context(Noiseless()) if self._is_noisy else Noiseless()

    def _put_back(self) -> None:
        self._step.release()
        self._state.restore()
        self._effects.restore()
        self._attributes.restore(self._attributes.changed())
        self._collections.restore()
        self.saver.schedules.restore(self._schedule)
        if self._kept:
            self._kept.restore()  # a probe gets copies of the batch's tensors, but not of its objects

    def strays(self) -> list[Key]:
        """The attributes that a failed attempt has set, unless they have been examined before."""
        start = self._window.running and self._window.running.start
        found = [*start.attributes.changed(), *self.saver.flags] if start else []
        return [key for key in found if key not in self.saver.examined]

    def examine_strays(self, batch: Any, strays: list[Key]) -> str:
        """Names one if their old values steer the step. The failed attempt may just have ended a warm-up."""
        now, start = self.read(batch), self._window.records[0].start
        assert start is not None
        self.saver.examined.update(strays)
        try:
            start.attributes.restore(strays)
            before = self._announce(batch)
        finally:
            self._attributes.restore(strays)
        if _have_like_effects(now, before, self.rounding(now)):
            return ""
        self.saver.carried |= {key: self._attributes.modules[key[0]] for key in strays}
        for key in strays:
            self.saver.totals.pop(key, None)
        return next((f"the attribute {self._attributes.label(key)}" for key in strays), "")

    def examine_after_another(self, batch: MakeBatch, others: Sequence[MakeBatch]) -> Habits:
        """Shows state that is left from the last batch alone, and so is the same after each pass of one.

        With no `others` of the same shapes, it makes one up, and nudges the model for that.
        """
        expected = self.read(batch())
        nudges = self.nudges or not others
        others = others or [lambda: with_halved_floats(batch())]

        def is_as_expected() -> bool:
            losses = (self._loss_after(other, nudges, batch) for other in others)
            return all(_are_alike(expected.loss, loss, self.rounding(expected)) for loss in losses)

        if is_as_expected():
            return Habits()
        self.saver.carried |= {key: self._attributes.modules[key[0]] for key in expected.attributes}
        for key in expected.attributes:
            self.saver.totals.pop(key, None)
        self.saver.carries_collections = True
        if is_as_expected():
            return Habits(moved="an attribute, a list or a dict that it reads")
        return Habits(has_hidden_state=True)

    def _loss_after(self, other: MakeBatch, nudges: bool, batch: MakeBatch) -> float | None:
        """Of the batch, after a pass of the other one. In between, it puts back only what a retry would."""
        collections = Collections(self.saver.keepers, KEPT_ITEMS)
        with replaced(self, "nudges", nudges):
            self._announce(other())
        self._state.restore()
        self._effects.restore()
        self._attributes.restore(self.saver.carried)
        if self.saver.carries_collections:
            collections.restore()
        if self._kept:
            self._kept.restore()
        return self.read(batch()).loss

    def examine(self, batch: Any) -> tuple[Habits, Reading]:
        """Runs a batch twice in a row, to see if the first pass steers the second. Tells the saver too."""
        self.saver.weights.compare_values()
        self._is_noisy = True
        first = self._announce(batch, by_value=True)
        self._is_noisy = bool(first.noise.draws or first.noise.rounding)
        # A warm-up may depend on a counter only from some step on.
        ahead = {k: v + _FAR_AHEAD if type(v) is int else v for k, v in first.attributes.items()}
        added = {
            key: _difference(value, self._attributes.saved(key)) for key, value in first.attributes.items()
        }
        self._attributes.set(ahead)
        # These are copies, as the step may add in place.
        ahead = {key: value if isinstance(value, tuple) else value + 0 for key, value in ahead.items()}
        self._state.restore()
        self._effects.disturb_metrics()
        second, rounding = self._announce(batch), self.rounding(first)
        totals = [
            key
            for key in ahead
            if _is_same_amount(added[key], _difference(second.attributes.get(key), ahead[key]))
        ]
        self._put_back()
        owners = {key: self._attributes.modules[key[0]] for key in ahead}
        self.saver.stateful |= {id(module): module for module in owners.values()}
        moved, has_hidden_state = first.moved, False
        if not _have_like_effects(first, second, rounding):
            clean, again = self.read(batch), self.read(batch)
            has_hidden_state = not _are_alike(clean.loss, again.loss, rounding)
            if changes(first.schedule, clean.schedule):
                # Something that is not put back steers the rate, so the real pass is held to the first probe.
                self._window.records[-1].schedule.expected.append(first.schedule)
            if not (has_hidden_state or _have_like_effects(clean, second, rounding)):
                self.saver.carried |= owners
                self.saver.carries_collections |= not owners
                names = [f"the attribute {self._attributes.label(key)}" for key in owners]
                moved = moved or next(iter(names), "a list or a dict that it reads")
        self.saver.totals |= {key: owners[key] for key in totals if key not in self.saver.carried}
        pairs = [(path, each, second.values.get(path)) for path, each in first.values.items()]
        changing = [path for path, a, b in pairs if not (b and _are_alike(a.value, b.value, rounding))]
        return Habits(moved, has_hidden_state, frozenset(changing) - {LOSS}), first


def _are_alike(a: float | None, b: float | None, rounding: float) -> bool:
    if a is None or b is None or not (math.isfinite(a) and math.isfinite(b)):
        return repr(a) == repr(b)
    return math.isclose(a, b, rel_tol=rounding)


def _have_like_effects(a: Reading, b: Reading, rounding: float) -> bool:
    return _are_alike(a.loss, b.loss, rounding) and not changes(a.schedule, b.schedule)


def _difference(after: Any, before: Any) -> Tensor | None:
    if isinstance(after, tuple | None) or isinstance(before, tuple | None):
        return None
    after, before = (torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in (after, before))
    return after - before if before.shape in (after.shape, ()) else None


def _is_same_amount(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return False
    return bool(a.any()) and torch.allclose(a, b, rtol=0.01, atol=0)
