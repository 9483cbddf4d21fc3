"""Lockstep: lets ranks take different paths through a model."""

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from keepstep._patching import replaced
from keepstep._settings import Origin
from keepstep._suite import Guard, Run, Stage
from keepstep._tree import ModuleTree
from keepstep.engines.base import Engine
from keepstep.engines.stand_ins.base import StandIn
from keepstep.engines.stand_ins.choice import find_stand_in
from keepstep.lockstep.passes import Passes
from keepstep.protocol.team import Ranks


class Lockstep(Guard):
    needs_team = True

    def __init__(self, run: Run, origin: Origin, skip_non_finite: bool = False) -> None:
        super().__init__(run, origin)
        self.passes: Passes | None = None
        self._skip_non_finite = skip_non_finite

    def stage_started(self, stage: Stage) -> None:
        team, names = stage.team, ModuleTree(self.run.model).names
        stand_in = find_stand_in(stage.engine, names) if team.size > 1 else StandIn(names)
        with ExitStack() as patches:
            stand_in.install(patches)
            stage.cleanup.push(patches.pop_all())
        self.passes = stage.stepper.rules = Passes(
            team, stand_in, self._skip_non_finite, type(stage.engine) is not Engine
        )
        stage.runs_steps = True
        stage.cleanup.enter_context(_generating_alone(stand_in))
        if isinstance(team, Ranks):
            stage.cleanup.enter_context(replaced(team, "on_collective", self.passes.on_collective))


def _generating_alone(stand_in: StandIn) -> AbstractContextManager[None]:
    """Within a pass, turns off transformers' `synced_gpus`, which needs every rank to call `generate`."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    original = getattr(mixin, "_has_unfinished_sequences", None)
    if original is None:
        return nullcontext()

    def has_unfinished(model: Any, is_finished: bool, synced_gpus: bool, *args: Any, **kwargs: Any) -> Any:
        return original(model, is_finished, synced_gpus and not stand_in.is_watching, *args, **kwargs)

    return replaced(mixin, "_has_unfinished_sequences", has_unfinished)
