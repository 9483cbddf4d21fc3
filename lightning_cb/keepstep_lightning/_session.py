"""The guards of one call of fit, validate, test or predict."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from keepstep._patching import replaced, wrapped
from keepstep._settings import winning_requests
from keepstep._suite import Run, Suite
from keepstep.guards.auto_microbatch import AutoMicrobatch
from keepstep.guards.elastic_resume import ElasticResume
from keepstep.guards.lockstep import Lockstep
from keepstep.guards.parameter_guard import ParameterGuard
from keepstep.guards.registry import GUARDS
from keepstep_lightning._discovery import without_stale_discoveries
from keepstep_lightning._loops import data
from keepstep_lightning._loops.deepspeed import Resuming
from keepstep_lightning._loops.stage import Loops

CHECKPOINT_KEY, _FORMAT = "keepstep", 1
# The entry outlasts a session, for a later `fit` or `save_checkpoint` with the same module.
_found: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Session:
    def __init__(self, trainer: Any, module: Any) -> None:
        strategy, self._module = trainer.strategy, module
        requests = winning_requests(without_stale_discoveries(trainer))
        run = Run(module, lambda: strategy.model, lambda: strategy.optimizers, trainer.world_size)
        run.step, run.directory = lambda: trainer.global_step, trainer.default_root_dir
        self.suite = Suite(run, requests, GUARDS | {"ElasticResume": ElasticResume})
        training_step = strategy.training_step

        def guarded_step(*args: Any, **kwargs: Any) -> Any:
            self.suite.before_forward()
            return training_step(*args, **kwargs)

        with ExitStack() as cleanup:
            cleanup.callback(self.suite.close)
            # No callback hook runs after the module's own on_train_batch_start.
            cleanup.enter_context(replaced(strategy, "training_step", guarded_step))
            cleanup.enter_context(wrapped(strategy, "setup", self._setup_strategy))
            elastic = self.suite.find(ElasticResume)
            self.resuming = (
                Resuming(trainer, elastic, cleanup) if elastic and hasattr(strategy, "zero_stage_3") else None
            )
            self._loops = Loops(trainer, self.suite, cleanup, self.close)
            self.load({CHECKPOINT_KEY: _found.get(module)})
            self._cleanup = cleanup.pop_all()

    def _setup_strategy(self, setup: Callable[[Any], None], trainer: Any) -> None:
        setup(trainer)
        self.suite.engine_ready()

    def evaluation_started(self) -> None:
        if self._loops.evaluation:
            self._loops.evaluation.started()

    def load(self, checkpoint: dict[str, Any]) -> None:
        """An entry that is missing or of an unknown version costs a search, and never the resume."""
        entry = checkpoint.get(CHECKPOINT_KEY)
        entry = entry if isinstance(entry, dict) and entry.get("version") == _FORMAT else {}
        if sizes := self.suite.find(AutoMicrobatch):
            sizes.load(entry.get("microbatch"))
        if parameters := self.suite.find(ParameterGuard):
            parameters.load(entry.get("tables"))
        data.load_loader_state(
            checkpoint, entry.get("loaders"), self._module.global_rank, self.suite.run.world
        )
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
            _found[self._module] = _entry(self._module, **found)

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


def save(session: Session | None, module: Any, checkpoint: dict[str, Any]) -> None:
    if session:
        session.remember()
    if module in _found:
        checkpoint[CHECKPOINT_KEY] = _found[module]
    team = session.suite.team if session and session.suite.find(Lockstep) else None
    if team and team.size > 1 and (states := data.save_loader_states(checkpoint, team)):
        checkpoint[CHECKPOINT_KEY] = _entry(module, loaders=states)


def _entry(module: Any, **news: Any) -> dict[str, Any]:
    return {**_found.get(module, {}), "version": _FORMAT, **news}
