"""Probes: forward passes that are run only to check what the step does. They leave no trace."""

import gc
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from keepstep._containers.batches import mapped
from keepstep._distributed import FailedAttempt
from keepstep._distributed.failures import release_frames
from keepstep._step.batch_run import BatchRun
from keepstep._step.noiseless import Noiseless, Precision
from keepstep._step.pass_values import LOSS, Digest, Path, digests, of_attributes, of_result
from keepstep._step.state.model.attributes import Attributes
from keepstep._step.state.optimizer.schedules import Values
from keepstep._step.state.outside.comparing import Cut, is_note, numbers_in
from keepstep._step.state.rng.global_state import RandomState
from keepstep._step.state.saver import Snapshot
from keepstep._step.state.values import places
from keepstep._step.step import Microbatch, Step


class ProbeResult(NamedTuple):
    """What one probe has given, and how it has left the random generators and the schedulers."""

    values: dict[Path, Digest]
    random: RandomState
    schedule: Values

    @property
    def loss(self) -> float | None:
        if LOSS not in self.values:
            return None
        return self.values[LOSS].value


def rounding_on(device: torch.device, coarsest: float) -> float:
    """Returns by how much a value may differ when kernels for other shapes compute it."""
    if device.type == "cpu":
        return max(1e-5, coarsest)
    # A GPU may use TF32.
    return max(1e-3, coarsest)


class Probes:
    """To the engines and to Lockstep each probe is a pass of an evaluation, so waiting gradients are kept."""

    def __init__(self, run: BatchRun, remedies: Callable[[], AbstractContextManager[object]]) -> None:
        """It probes the window's running batch. `remedies` gives a context that makes room for that."""
        window = run.window
        assert window.running is not None
        self.ranks = run.ranks
        self.passes = run.passes
        self.saver = window.saver
        self.step: Step = window.running.step
        self._kept = window.running.kept
        self._schedule = window.running.schedule
        self.batch: object = self.step.batch
        if self._kept:
            self.batch = self._kept.batch
        # A step that differentiates in forward needs this.
        self.with_grad = False
        # The rounding of the coarsest type that a probe has computed in, if that is coarser than float32.
        self.coarsest = 0.0
        # Whether a probe has drawn noise for its rows on the host, and noise that Noiseless cannot take out.
        self.has_noise_on_host = False
        self.has_noise_left = False
        # The names of the attributes that a probe has set.
        self.labels: dict[Path, str] = {}
        # The places outside the model that a probe has changed, each with whether it holds only integers.
        self.changed_outside: dict[places.Path, bool] = {}
        # This rank runs it again for as long as its peers have more to probe.
        self._last_probed = Microbatch(self.batch)
        # Noiseless is slow, so it is left out once a probe has shown that the step draws nothing.
        self._needs_mode = True
        self._window = window
        self._evaluation = run.probe_window
        self._remedies = remedies
        self._snapshot: Snapshot | None = None

    @property
    def rounding(self) -> float:
        return rounding_on(self.saver.device, self.coarsest)

    def first_of_all(self, text: str) -> str:
        """Returns the first rank's text that is not empty. It is one exchange if none is. Collective."""
        for rank, (has_text,) in enumerate(self.ranks.exchange([bool(text)])):
            if has_text:
                first: str = self.ranks.share(text, rank)
                return first
        return ""

    def run(self, stage: Callable[[], None]) -> FailedAttempt | None:
        """Runs a function that calls `read` as often as it likes. None if it ends well on all. Collective."""
        self._window.engine.prepare(False)
        self._snapshot = None
        failure = self.ranks.attempt(lambda: self._run(stage), self.step.release)
        if failure:
            release_frames(failure.fatal)
            gc.collect()  # A cycle may hold the pass's activations.
        if failure or self._window.is_training:
            self.passes.abandon()
            self._evaluation.reset_after_probes(self.ranks.size, has_failed=failure is not None)
        if self._snapshot:
            self.saver.weights.look(by_value=True)
            self._put_back()
        return failure

    def _run(self, stage: Callable[[], None]) -> None:
        self.saver.weights.compare_values()
        self._snapshot = Snapshot(self.saver, self.step.spec.metrics)
        with self._remedies():
            stage()
            # Each probe begins with a vote, by which a rank that has finished hears that others have not.
            while self.ranks.any(False):
                self._read(self._last_probed, has_noise=True)
                self._put_back()

    def read(self, batch: object, has_noise: bool = False) -> ProbeResult:
        """Unless it `has_noise`, a row gives the same values in any company and at any position."""
        return self.read_in_turn([Microbatch(batch)], has_noise)[0]

    def read_in_turn(
        self,
        parts: Sequence[Microbatch],
        has_noise: bool = False,
        around: AbstractContextManager[object] | None = None,
    ) -> list[ProbeResult]:
        """Probes each from the same state, but for what metrics and lists collect, as real parts run."""
        assert self._snapshot is not None
        results = self._read_parts(parts, self._snapshot.attributes, has_noise, around)
        changes = self.saver.outside.changes(self._snapshot.outside)
        self.changed_outside |= {path: is_note(value) for path, value in changes.items()}
        self._put_back()
        return results

    def read_cut(self, parts: Sequence[Microbatch], joined: Container[places.Path]) -> Cut:
        """Returns what the parts change outside the model, if each finds there what the last has left.

        Only the `joined` places are the same for each part, and they are left out.
        """
        assert self._snapshot is not None
        outside = self.saver.outside
        self._read_parts(parts, self.saver.attributes_and_items(joined), False, None)
        changes = outside.changes(self._snapshot.outside) | outside.overwritten()
        after = {path: numbers_in(value) for path, value in changes.items() if not path.is_in(joined)}
        self._put_back()
        return Cut.of(after, outside.values(after))

    def _read_parts(
        self,
        parts: Sequence[Microbatch],
        attributes: Attributes,
        has_noise: bool,
        around: AbstractContextManager[object] | None,
    ) -> list[ProbeResult]:
        """Each part starts from these `attributes`."""
        assert self._snapshot is not None
        # A large sum would round away what these passes add.
        self._snapshot.effects.clear_sums()
        results: list[ProbeResult] = []
        for microbatch in parts:
            if results:
                self.step.release()
                self._snapshot.state.restore()
                attributes.restore()
            self.ranks.any(True)
            self._last_probed = microbatch
            results.append(self._read(microbatch, has_noise, around))
        return results

    def _read(
        self, microbatch: Microbatch, has_noise: bool, around: AbstractContextManager[object] | None = None
    ) -> ProbeResult:
        assert self._snapshot is not None
        effects = self._snapshot.effects
        attributes = self._snapshot.attributes
        # The step may write to its batch.
        batch = mapped(microbatch.batch, Tensor.clone, lambda array: array.copy())
        self.saver.schedules.restore(self._schedule)
        before = effects.mark()
        with self._as_a_probe(has_noise), around or nullcontext():
            result = self.passes.run(
                self._evaluation, self.step, microbatch._replace(batch=batch, is_last=False)
            )
        changes = of_attributes(attributes, [key for _, key in self.labels])
        self.labels |= {(kind, key): attributes.label(key) for kind in changes for key in changes[kind]}
        values = dict(digests(of_result(result) | effects.added_since(before) | changes))
        return ProbeResult(values, RandomState(self.saver.device), self.saver.schedules.read())

    @contextmanager
    def _as_a_probe(self, has_noise: bool) -> Iterator[None]:
        mode: Precision = Noiseless()
        if has_noise:
            mode = Precision()
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            # The casts of the weights that a probe leaves in this cache would pass no gradient.
            stack.callback(torch.clear_autocast_cache)
            # Each new shape would recompile.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.set_grad_enabled(self.with_grad))
            if self.with_grad:
                stack.enter_context(self._window.engine.accumulating())
            if self._needs_mode:
                stack.enter_context(mode)
            yield
        self.coarsest = max(self.coarsest, mode.rounding)
        if isinstance(mode, Noiseless) and self._needs_mode:
            self.has_noise_left |= mode.has_noise_left
            self.has_noise_on_host |= mode.has_drawn_on_host
            self._needs_mode = bool(mode.draws)

    def _put_back(self) -> None:
        assert self._snapshot is not None
        self.step.release()
        self._snapshot.restore()
        self.saver.schedules.restore(self._schedule)
        if self._kept:
            # A probe gets copies of the batch's tensors, but not of its objects.
            self._kept.restore()
