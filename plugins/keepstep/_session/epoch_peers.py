"""The other ranks, as an Epoch sees them."""

from collections.abc import Hashable

from keepstep._data.padding import Padding
from keepstep._guards import Lockstep
from keepstep._session.guards import Guards
from keepstep._session.ranks import Ranks
from keepstep._session.running_loop import RunningLoop


class EpochPeers:
    """An Epoch asks it for each batch, because a trainer may open its loaders before the ranks connect."""

    def __init__(self, guards: Guards, ranks: Ranks) -> None:
        self._guards = guards
        self._ranks = ranks
        self._loop: RunningLoop | None = None
        self._padding: Padding | None = None

    def set_loop(self, loop: RunningLoop | None) -> None:
        """Each loop finds its own examples, since a tuner's loop may have had another batch size."""
        self._loop = loop
        self._padding = None

    def padding(self) -> Padding | None:
        coordinator = self._ranks.coordinator
        if coordinator is None or coordinator.size == 1 or self._guards.find(Lockstep) is None:
            return None
        if self._padding is None:
            self._padding = Padding(coordinator)
        return self._padding

    def begin_evaluation(self, lengths: Hashable | None, is_padded: bool) -> bool:
        if self._loop is None:
            return False
        runner = self._loop.runner
        # No hash is -1, so that stands for lengths which are not known.
        own = -1
        if lengths is not None:
            own = hash(lengths)
        everyones = runner.coordinator.distinct([own])
        may_differ = own == -1 or len(everyones) > 1
        self._loop.ladder.agree_on_evaluation(runner.coordinator)
        stay_together = (is_padded and self.padding() is not None) or runner.topology.needs_peers
        # With replicated weights, uneven ranks work without keepstep. They must not wait for votes.
        runner.evaluates_alone = may_differ and not stay_together
        return may_differ
