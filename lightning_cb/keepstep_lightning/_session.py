"""The guards of one call of fit, validate, test or predict."""

from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from keepstep._auto_microbatch import CHECKPOINT_KEY, AutoMicrobatch
from keepstep._guards import GUARDS
from keepstep._patching import replaced
from keepstep._settings import winning_requests
from keepstep._suite import Run, Suite
from keepstep_lightning._discovery import without_stale_discoveries
from keepstep_lightning._loops.stage import Loops

# Sizes outlast a session, for a later `fit` or `save_checkpoint` with the same module.
_found: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Session:
    def __init__(self, trainer: Any, module: Any) -> None:
        strategy, self._module = trainer.strategy, module
        requests = winning_requests(without_stale_discoveries(trainer))
        self.suite = Suite(Run(module, lambda: strategy.model, lambda: strategy.optimizers), requests, GUARDS)
        training_step = strategy.training_step

        def guarded_step(*args: Any, **kwargs: Any) -> Any:
            self.suite.before_forward()
            return training_step(*args, **kwargs)

        with ExitStack() as cleanup:
            cleanup.callback(self.suite.close)
            # No callback hook runs after the module's own on_train_batch_start.
            cleanup.enter_context(replaced(strategy, "training_step", guarded_step))
            self._loops = Loops(trainer, self.suite, cleanup, self.close)
            self.load({CHECKPOINT_KEY: _found.get(module)})
            self._cleanup = cleanup.pop_all()

    def evaluation_started(self) -> None:
        if self._loops.evaluation:
            self._loops.evaluation.started()

    def load(self, checkpoint: dict[str, Any]) -> None:
        if sizes := self.suite.find(AutoMicrobatch):
            sizes.load(checkpoint.get(CHECKPOINT_KEY))

    def remember(self) -> None:
        if (sizes := self.suite.find(AutoMicrobatch)) and (state := sizes.state()):
            _found[self._module] = state

    def close(self) -> None:
        self.remember()
        self._cleanup.close()


def save(session: Session | None, module: Any, checkpoint: dict[str, Any]) -> None:
    if session:
        session.remember()
    if module in _found:
        checkpoint[CHECKPOINT_KEY] = _found[module]
