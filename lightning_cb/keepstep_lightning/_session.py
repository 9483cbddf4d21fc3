"""The guards of one call of fit, validate, test or predict."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._guards.elastic_resume import ElasticResume
from keepstep._guards.lockstep import Lockstep
from keepstep._guards.parameter_guard import ParameterGuard
from keepstep._guards.registry import GUARDS
from keepstep._patching import wrapped
from keepstep._settings import winning_requests
from keepstep._suite import Run, Suite
from keepstep_lightning import _entry
from keepstep_lightning._discovery import without_stale_discoveries
from keepstep_lightning._loops import data, shards
from keepstep_lightning._loops.deepspeed import Resuming
from keepstep_lightning._loops.stage import Loops

# The entry outlasts a session, for a later `fit` or `save_checkpoint` with the same module.
_found: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Session:
    def __init__(self, trainer: Any, module: Any) -> None:
        strategy, self._module = trainer.strategy, module
        requests = winning_requests(without_stale_discoveries(trainer))
        run = Run(module, lambda: strategy.model, lambda: strategy.optimizers, trainer.world_size)
        run.step, run.directory = lambda: trainer.global_step, trainer.default_root_dir
        self.suite = Suite(run, requests, GUARDS | {"ElasticResume": ElasticResume})
        with ExitStack() as cleanup:
            cleanup.callback(self.suite.close)
            # No callback hook runs after the module's own on_train_batch_start.
            cleanup.enter_context(wrapped(strategy, "training_step", self._training_step))
            cleanup.enter_context(wrapped(strategy, "setup", self._setup_strategy))
            elastic = self.suite.find(ElasticResume)
            self.resuming = (
                Resuming(trainer, elastic, cleanup) if elastic and hasattr(strategy, "zero_stage_3") else None
            )
            if elastic:
                shards.check_before_loading(strategy, cleanup)
            self._loops = Loops(trainer, self.suite, cleanup, self.close)
            self._restore(_found.get(module, {}))
            self._cleanup = cleanup.pop_all()

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.suite.before_forward()
        return step(*args, **kwargs)

    def _setup_strategy(self, setup: Callable[[Any], None], trainer: Any) -> None:
        setup(trainer)
        self.suite.engine_ready()

    def evaluation_started(self) -> None:
        self._loops.evaluation_started()

    def load(self, checkpoint: dict[str, Any]) -> None:
        entry = _entry.read(checkpoint)
        self._restore(entry)
        data.load_loader_state(
            checkpoint, entry.get("loaders", []), self._module.global_rank, self.suite.run.world
        )

    def _restore(self, entry: dict[str, Any]) -> None:
        if sizes := self.suite.find(AutoMicrobatch):
            sizes.load(entry.get("microbatch"))
        if parameters := self.suite.find(ParameterGuard):
            parameters.load(entry.get("tables"))
        if self.resuming:
            self.resuming.saved_batch_size = entry.get("global_batch_size")

    def remember(self) -> None:
        sizes, parameters = self.suite.find(AutoMicrobatch), self.suite.find(ParameterGuard)
        found = {
            "microbatch": sizes and sizes.state(),
            "tables": parameters and parameters.state(),
            "global_batch_size": self.resuming and self.resuming.batch_size,
        }
        if found := {key: value for key, value in found.items() if value}:
            _found[self._module] = _found.get(self._module, {}) | found

    def training_ended(self) -> None:
        if parameters := self.suite.find(ParameterGuard):
            parameters.allow_changes()

    def batch_ended(self) -> None:
        self._loops.batch_ended()

    def fail(self, error: BaseException) -> None:
        """From `on_exception`. Raising there ends Lightning's handling, so it is only for a peer's error."""
        try:
            self.close(error)
        except BaseException as shared:
            if shared.__cause__ is not error:
                self._loops.after_failure.close()
                raise

    def close(self, error: BaseException | None = None) -> None:
        """With an error, every rank gets to know it. Raises it in the form that all ranks share."""
        try:
            self._loops.disband(error)
        finally:
            with self._cleanup:
                self.remember()


def save(session: Session | None, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
    if session:
        session.remember()
    if module in _found:
        _entry.add(checkpoint, **_found[module])
    coordinator = session.suite.coordinator if session and session.suite.find(Lockstep) else None
    if coordinator and coordinator.size > 1 and (states := data.save_loader_states(checkpoint, coordinator)):
        _entry.add(checkpoint, loaders=states)
    if "ElasticResume" in winning_requests(trainer.callbacks):
        shards.stamp_next_save(trainer)
