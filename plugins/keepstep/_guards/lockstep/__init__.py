"""Lockstep: lets ranks take different paths through a model, have no loss, or run out of data."""

from contextlib import ExitStack, suppress

from keepstep._distributed import GroupCoordinator
from keepstep._engines import ENGINES, StandIn
from keepstep._engines.topology import Topology
from keepstep._errors import UnsupportedError
from keepstep._guards.base import Checkpoint, Guard
from keepstep._guards.lockstep.passes import LockstepPasses
from keepstep._integrations import transformers
from keepstep._step import LoopSetup, Window
from keepstep._tree import ModuleTree


class Lockstep(Guard):
    communicates = True
    runs_steps = True
    part = "loaders"

    def set_up(self) -> None:
        self._coordinator: GroupCoordinator | None = None
        # It is set while a loop runs.
        self._passes: LockstepPasses | None = None

    def connected(self, coordinator: GroupCoordinator) -> None:
        self._coordinator = coordinator

    def check(self, topology: Topology, is_training: bool) -> None:
        if self.options.skip_non_finite and is_training and self.host.spec.has_manual_steps:
            raise UnsupportedError(
                "skip_non_finite cannot leave out a batch under manual optimization, where an optimizer may "
                "have stepped on it already."
            )
        if self.host.spec.world_size > 1:
            topology.require_data_parallel()
        # Building a stand-in requires the engine's private names.
        with ExitStack() as trial:
            self._stand_in(topology, trial)

    def _stand_in(self, topology: Topology, cleanup: ExitStack) -> StandIn:
        kind = StandIn
        if self.host.spec.world_size > 1:
            kind = ENGINES.get(type(topology.engine), StandIn)
        return kind(topology.engine, ModuleTree(self.host.model).names, cleanup)

    def pass_runner(self, setup: LoopSetup) -> LockstepPasses:
        stand_in = self._stand_in(setup.topology, setup.cleanup)
        self._passes = LockstepPasses(self.host, setup, stand_in, self.options.skip_non_finite)
        setup.cleanup.callback(self._forget_loop)
        setup.cleanup.enter_context(transformers.generating_alone(lambda: stand_in.is_watching))
        return self._passes

    def _forget_loop(self) -> None:
        self._passes = None

    def allows_update(self, window: Window) -> bool:
        """With no loss on any rank, a step would still move the weights by momentum and weight decay."""
        return window.has_loss or not window.is_closed

    def batch_ended(self) -> None:
        if self._passes:
            self._passes.gradients.batch_ended()

    def loop_ended(self) -> None:
        if self._passes:
            self._passes.skipping.loop_ended()
            self._passes.gradients.loop_ended()

    def save(self, checkpoint: Checkpoint | None) -> list[list[object]] | None:
        """A trainer saves rank 0's loaders alone, yet ranks are at different places. Collective."""
        if self._coordinator and checkpoint and checkpoint.loader_states:
            # The groups may have been closed, and the weights matter more.
            with suppress(RuntimeError):
                return self._coordinator.gather(checkpoint.loader_states)
        return None

    def is_whole(self, state: object, checkpoint: Checkpoint) -> bool:
        own = _outline(checkpoint.loader_states)
        return isinstance(state, list) and all(_outline(states) == own for states in state)

    def load(self, state: list[list[object]] | None, checkpoint: Checkpoint | None) -> None:
        """Puts this rank's own states where the trainer is about to read rank 0's."""
        if not (state and self._coordinator and checkpoint and checkpoint.loader_states):
            return
        if len(state) == self._coordinator.size:
            checkpoint.loader_states[:] = state[self._coordinator.rank]


def _outline(states: object) -> list[object] | None:
    """Returns what all ranks' lists of loader states have in common: the keys or the type of each."""
    if not isinstance(states, list):
        return None
    outline: list[object] = []
    for state in states:
        if isinstance(state, dict):
            outline.append(set(state))
        else:
            outline.append(type(state))
    return outline
