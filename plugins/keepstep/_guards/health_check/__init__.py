"""HealthCheck: catches the faults with which a run would finish, and be wrong.

Each of its options is a check with a file of its own. `clipping` and `empty_weights` are patches, which last
while the engine has the model. The other three follow the batches of a training loop.
"""

from contextlib import ExitStack
from typing import NamedTuple

from keepstep._config import Origin
from keepstep._engines import Zero3, find_engine
from keepstep._guards.base import Guard
from keepstep._guards.health_check.clipping import guarding_clips
from keepstep._guards.health_check.empty_weights import marking_empty_weights
from keepstep._guards.health_check.non_finite import NonFinite
from keepstep._guards.health_check.samples import Samples
from keepstep._guards.health_check.settings import Settings
from keepstep._step import Result, Runner, Step
from keepstep._tree import ModuleTree


class _LoopChecks(NamedTuple):
    """The checks of the running training loop. Each is None if it is off, or if no such loop is running."""

    non_finite: NonFinite | None = None
    samples: Samples | None = None
    settings: Settings | None = None


class HealthCheck(Guard):
    """Hands each event to its checks, in one order on all ranks, because their votes must line up."""

    def set_up(self) -> None:
        # As a part of KeepStep it uses the other guards' votes, so that turning those off ends all votes.
        stands_alone = self.origin is not Origin.BUNDLE
        self.communicates = stands_alone
        self.runs_steps = stands_alone
        self._patches = self.cleanup.enter_context(ExitStack())
        self._checks = _LoopChecks()
        # It stays false if the trainer runs its batches itself, and so `before_batch` is never called.
        self._sees_batches = False

    def engine_ready(self) -> None:
        self.release_model()
        engine = find_engine(self.host.wrapped())
        if self.options.clipping:
            self._patches.enter_context(guarding_clips(engine))
        if self.options.empty_weights and isinstance(engine, Zero3):
            self._patches.enter_context(marking_empty_weights(ModuleTree(self.host.model).modules))

    def release_model(self) -> None:
        self._patches.close()

    def loop_started(self, runner: Runner) -> None:
        if runner.spec.is_trial or not runner.spec.is_training:
            return
        has_peers = runner.coordinator.size > 1
        non_finite = None
        if self.options.non_finite:
            non_finite = NonFinite(self.host, runner)
        samples = None
        if self.options.shared_samples and has_peers:
            samples = Samples(self.host, runner)
        settings = None
        if self.options.optimizer_settings and has_peers:
            settings = Settings(self.host, runner)

        runner.cleanup.callback(self._go_back_to, self._checks)
        self._checks = _LoopChecks(non_finite, samples, settings)
        self._sees_batches = False

    def _go_back_to(self, outer_checks: _LoopChecks) -> None:
        self._checks = outer_checks

    def before_batch(self, step: Step) -> None:
        self._sees_batches = True
        non_finite, samples, settings = self._checks
        if non_finite is not None:
            non_finite.before_batch(step)
        if samples is not None:
            samples.before_batch(step.batch)
        if settings is not None:
            settings.send()

    def after_batch(self, result: Result) -> None:
        if self._checks.non_finite is not None:
            self._checks.non_finite.after_batch(result.loss)
        self._judge()

    def batch_ended(self) -> None:
        self._judge()
        non_finite, samples, settings = self._checks
        if non_finite is not None:
            non_finite.batch_ended()
        if samples is not None:
            samples.batch_ended()
        if settings is not None and not self._sees_batches:
            settings.send()

    def before_saving(self) -> None:
        self._settle()

    def training_ended(self) -> None:
        self._settle()

    def loop_ended(self) -> None:
        self._settle()
        if self._checks.samples is not None:
            self._checks.samples.loop_ended()

    def _judge(self) -> None:
        """Acts on what the last vote has brought. If it raises, it does so on all ranks."""
        if self._checks.non_finite is not None:
            self._checks.non_finite.judge()
        if self._checks.settings is not None:
            self._checks.settings.judge()

    def _settle(self) -> None:
        """Catches up with the steps that have not been judged yet, before the weights are saved or used."""
        if self._checks.non_finite is not None:
            self._checks.non_finite.settle()
