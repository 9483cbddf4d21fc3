"""Lockstep: lets ranks take different paths through a model."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import nn

from keepstep._distributed.coordinator import GroupCoordinator
from keepstep._engines.arrivals import Arrivals
from keepstep._engines.base import Engine
from keepstep._engines.stand_ins.base import StandIn
from keepstep._engines.stand_ins.choice import find_stand_in
from keepstep._engines.zero import Zero
from keepstep._guards.lockstep.gradients import GradientWatch
from keepstep._guards.lockstep.passes import Passes
from keepstep._patching import replaced
from keepstep._settings import Origin
from keepstep._suite import Guard, Run, Stage
from keepstep._tree import ModuleTree


class Lockstep(Guard):
    communicates = True

    def __init__(self, run: Run, origin: Origin, skip_non_finite: bool = False) -> None:
        super().__init__(run, origin)
        self.passes: Passes | None = None
        self._skip_non_finite = skip_non_finite
        self._gradients: GradientWatch | None = None
        self._was_resumed = False

    def _stand_in(self, engine: Engine, names: Mapping[nn.Module, str], cleanup: ExitStack) -> StandIn:
        stand_in = find_stand_in(engine, names) if self.run.world > 1 else StandIn(names)
        stand_in.install(cleanup)
        return stand_in

    def check(self, engine: Engine, training: bool) -> None:
        Arrivals.check(engine)
        with ExitStack() as trial:
            self._stand_in(engine, ModuleTree(self.run.model).names, trial)

    def stage_started(self, stage: Stage) -> None:
        coordinator, engine, names = stage.coordinator, stage.engine, ModuleTree(self.run.model).names
        stand_in = self._stand_in(engine, names, stage.cleanup)
        gradients = GradientWatch(coordinator, engine, names, self.run.optimizers, stage.cleanup)
        stage.cleanup.enter_context(replaced(self, "_gradients", gradients))
        self._was_resumed = self.run.step() > 0
        # DeepSpeed needs a backward pass for every batch, also on one rank.
        is_alone = coordinator.size == 1 and not isinstance(engine, Zero)
        self.passes = stage.stepper.rules = Passes(
            coordinator, stand_in, gradients, self._skip_non_finite, is_alone
        )
        stage.runs_steps = True
        stage.cleanup.enter_context(_generating_alone(stand_in))
        if isinstance(coordinator, GroupCoordinator):
            stage.cleanup.enter_context(replaced(coordinator, "on_collective", self.passes.on_collective))

    def batch_ended(self) -> None:
        if self._gradients:
            self._gradients.batch_ended()

    def stage_ended(self) -> None:
        if self._gradients:
            self._gradients.run_ended(self._was_resumed)


def _generating_alone(stand_in: StandIn) -> AbstractContextManager[None]:
    """Within a pass, turns off transformers' `synced_gpus`, which needs every rank to call `generate`."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    original = getattr(mixin, "_has_unfinished_sequences", None)
    if original is None:
        return nullcontext()

    def has_unfinished(model: Any, is_finished: bool, synced_gpus: bool, *args: Any, **kwargs: Any) -> Any:
        return original(model, is_finished, synced_gpus and not stand_in.is_watching, *args, **kwargs)

    return replaced(mixin, "_has_unfinished_sequences", has_unfinished)
