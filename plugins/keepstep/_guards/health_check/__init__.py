"""HealthCheck: catches the faults with which a run would finish, and be wrong."""

from contextlib import ExitStack

from keepstep._config import Origin
from keepstep._engines import Zero3, find_engine
from keepstep._guards.base import Guard
from keepstep._guards.health_check.clipping import guarding_clips
from keepstep._guards.health_check.empty_weights import marking_empty_weights
from keepstep._guards.health_check.non_finite import NonFinite
from keepstep._guards.health_check.samples import Samples
from keepstep._guards.health_check.settings import Settings
from keepstep._patching import replaced
from keepstep._step import Result, Runner, Step
from keepstep._tree import ModuleTree


class HealthCheck(Guard):
    _non_finite: NonFinite | None = None
    _samples: Samples | None = None
    _settings: Settings | None = None
    _sees_batches = False

    def set_up(self) -> None:
        # As a part of KeepStep it rides on the other guards' votes, so that turning those off ends all votes.
        self.communicates = self.runs_steps = self.origin is not Origin.BUNDLE
        self._patches = self.cleanup.enter_context(ExitStack())

    def engine_ready(self) -> None:
        self.release_model()
        engine = find_engine(self.host.wrapped())
        if self.options.clipping:
            self._patches.enter_context(guarding_clips(engine))
        if self.options.empty_weights and isinstance(engine, Zero3):
            self._patches.enter_context(marking_empty_weights(ModuleTree(self.host.model).names))

    def release_model(self) -> None:
        self._patches.close()

    def loop_started(self, runner: Runner) -> None:
        if runner.spec.is_trial or not runner.spec.is_training:
            return
        host, options, has_peers = self.host, self.options, runner.coordinator.size > 1
        checks = {
            "_non_finite": NonFinite(host, runner) if options.non_finite else None,
            "_samples": Samples(host, runner) if options.shared_samples and has_peers else None,
            "_settings": Settings(host, runner) if options.optimizer_settings and has_peers else None,
        }
        for name, check in checks.items():
            runner.cleanup.enter_context(replaced(self, name, check))
        self._sees_batches = False

    def before_batch(self, step: Step) -> None:
        self._sees_batches = True
        if self._non_finite:
            self._non_finite.before_batch(step)
        if self._samples:
            self._samples.before_batch(step.batch)
        if self._settings:
            self._settings.send()

    def after_batch(self, result: Result) -> None:
        if self._non_finite:
            self._non_finite.after_batch(result.loss)
        self._judge()

    def batch_ended(self) -> None:
        self._judge()
        if self._non_finite:
            self._non_finite.batch_ended()
        if self._samples:
            self._samples.batch_ended()
        if self._settings and not self._sees_batches:
            self._settings.send()

    def before_saving(self) -> None:
        if self._non_finite:
            self._non_finite.settle()

    def training_ended(self) -> None:
        self.before_saving()

    def loop_ended(self) -> None:
        self.before_saving()
        if self._samples:
            self._samples.loop_ended()

    def _judge(self) -> None:
        if self._non_finite:
            self._non_finite.judge()
        if self._settings:
            self._settings.judge()
