"""The guards of one call of fit, validate, test or predict."""

from contextlib import ExitStack
from typing import Any

from keepstep._loss_cycle_guard import LossCycleGuard
from keepstep._patching import replaced
from keepstep._settings import winning_requests
from keepstep._suite import Run, Suite
from keepstep._train_mode import TrainMode
from keepstep_lightning._discovery import without_stale_discoveries


class Session:
    def __init__(self, trainer: Any, module: Any) -> None:
        strategy = trainer.strategy
        requests = winning_requests(without_stale_discoveries(trainer))
        run = Run(module, lambda: strategy.model, lambda: strategy.optimizers)
        self.suite = Suite(run, requests, {"LossCycleGuard": LossCycleGuard, "TrainMode": TrainMode})
        self._cleanup = ExitStack()
        self._cleanup.callback(self.suite.close)
        training_step = strategy.training_step

        def guarded_step(*args: Any, **kwargs: Any) -> Any:
            self.suite.before_forward()
            return training_step(*args, **kwargs)

        # No callback hook runs after the module's own on_train_batch_start.
        self._cleanup.enter_context(replaced(strategy, "training_step", guarded_step))

    def close(self) -> None:
        self._cleanup.close()
