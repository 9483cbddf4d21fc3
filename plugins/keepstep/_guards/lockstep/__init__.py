"""Lockstep: lets ranks take different paths through a model."""

from contextlib import ExitStack, suppress
from typing import Any

from keepstep._distributed import Coordinator
from keepstep._engines import ENGINES, StandIn
from keepstep._engines.topology import Topology
from keepstep._guards.base import Guard
from keepstep._guards.lockstep.passes import LockstepPasses
from keepstep._integrations import transformers
from keepstep._patching import replaced
from keepstep._step import Runner
from keepstep._tree import ModuleTree


class Lockstep(Guard):
    communicates = runs_steps = True
    part = "loaders"
    _passes: LockstepPasses | None = None
    _coordinator: Coordinator | None = None

    def _stand_in(self, topology: Topology, cleanup: ExitStack) -> StandIn:
        kind = ENGINES.get(type(topology.engine), StandIn) if self.host.world_size > 1 else StandIn
        return kind(topology.engine, ModuleTree(self.host.model).names, cleanup)

    def check(self, topology: Topology, is_training: bool) -> None:
        if self.host.world_size > 1:
            topology.require_data_parallel()
        with ExitStack() as trial:
            self._stand_in(topology, trial)

    def connected(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def loop_started(self, runner: Runner) -> None:
        stand_in = self._stand_in(runner.topology, runner.cleanup)
        passes = LockstepPasses(self.host, runner.coordinator, stand_in, self.options.skip_non_finite)
        runner.passes = passes
        runner.cleanup.enter_context(replaced(self, "_passes", passes))
        runner.cleanup.enter_context(transformers.generating_alone(lambda: stand_in.is_watching))

    def batch_ended(self) -> None:
        if self._passes:
            self._passes.gradients.batch_ended()

    def loop_ended(self) -> None:
        if self._passes:
            self._passes.skipping.loop_ended()
            self._passes.gradients.loop_ended()

    def save(self, checkpoint: dict[str, Any]) -> list[Any] | None:
        """A trainer saves rank 0's loaders alone, yet ranks are at different places. Collective."""
        own = self.host.loader_states(checkpoint)
        with suppress(RuntimeError):  # the groups are closed, and the weights matter more
            return self._coordinator.gather(own) if self._coordinator and own else None
        return None

    def is_whole(self, state: Any, checkpoint: dict[str, Any]) -> bool:
        own = _outline(self.host.loader_states(checkpoint))
        return isinstance(state, list) and all(_outline(states) == own for states in state)

    def load(self, state: Any, checkpoint: dict[str, Any]) -> None:
        own, coordinator = self.host.loader_states(checkpoint), self._coordinator
        if own and coordinator and len(state or ()) == coordinator.size:
            own[:] = state[coordinator.rank]


def _outline(states: object) -> object:
    return isinstance(states, list) and [set(s) if isinstance(s, dict) else type(s) for s in states]
