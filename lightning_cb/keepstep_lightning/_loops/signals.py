"""Hands SIGTERM, and SLURM's signal to requeue, to Lightning between batches."""

import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from keepstep._patching import wrapped
from keepstep._suite import Stage
from keepstep_lightning._loops import data


class Signals:
    def __init__(self, trainer: Any, stage: Stage) -> None:
        self.evaluates_together = False  # whether all ranks make equally many steps in this evaluation
        self._trainer, self._stage = trainer, stage
        requeue = getattr(trainer.strategy.cluster_environment, "requeue_signal", None)
        # Never released: Lightning's teardown puts back the handlers that it found. Until then a late
        # signal stays held, so that it cannot break into the checkpoint that `on_exception` saves.
        stage.coordinator.signals.hold([signal.SIGTERM, *filter(None, [requeue])])
        for loop in data.evaluation_loops(trainer):
            stage.cleanup.enter_context(wrapped(loop, "_evaluation_step", partial(self._evaluate, loop)))

    def _evaluate(self, loop: Any, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.evaluates_together:
            self._stage.deliver_signals()
        step(*args, **kwargs)
        # Lightning has raised it already, except on a rank that had no batch.
        if self._trainer.received_sigterm and not loop.batch_progress.is_last_batch:
            raise sys.modules[type(loop).__module__].SIGTERMException
