"""Compares what should be equal across ranks: in the first batches, then ever more rarely, and at the end."""

import torch

from keepstep._distributed import Coordinator, LateValues, LateVotes, unless_out_of_memory
from keepstep._engines import find_engine
from keepstep._engines.base import Replica
from keepstep._errors import DriftError
from keepstep._guards.hang_report.sketches import Sketch
from keepstep._report import fingerprint, with_argument
from keepstep._step import Host
from keepstep._tensors import checksum
from keepstep._tree import ModuleTree


class Drift:
    def __init__(self, host: Host, coordinator: Coordinator, longest_gap: int) -> None:
        self._host, self._coordinator, self._longest_gap = host, coordinator, longest_gap
        self._votes: LateVotes[int] = LateVotes(coordinator)  # each is asked at a step
        self._batches, self._due_at, self._has_ended = 0, 1, False

    def batch_ended(self) -> None:
        self._judge(waits=False)
        self._votes.send()
        self._batches += 1
        if self._batches == self._due_at:
            self._due_at += min(self._batches, self._longest_gap)
            self._ask()

    def training_ended(self) -> None:
        if self._batches and not self._has_ended:
            self._has_ended = True
            self._ask()
            self._judge(waits=True)

    def _replicas(self) -> list[Replica]:
        model = self._host.wrapped()
        return list(find_engine(model).replicas(ModuleTree(model).names))

    def _ask(self) -> None:
        device = self._coordinator.device
        replicas = self._replicas()
        values: LateValues | None = None
        shards = 0
        with unless_out_of_memory():  # then this rank is left out
            if sums := [checksum(replica.values).to(device, non_blocking=True) for replica in replicas]:
                values = LateValues(torch.stack(sums))
            # Ranks are compared if they hold the same shard of everything.
            shards = fingerprint([(replica.name, replica.shard) for replica in replicas])
        self._votes.ask(self._host.step_count(), lambda: (shards, fingerprint(values and values.read())))

    def _judge(self, waits: bool) -> None:
        for step, tally in self._votes.heard(waits):
            answers = tally.firsts()
            if len(answers) > len({shards for shards, _ in answers}):
                self._measure(step, [shards for shards, _ in tally.of_each_rank()])

    def _measure(self, step: int, shards: list[int]) -> None:
        """Some bits differ, as they may between two kinds of GPU. Raises if it is more. Collective."""
        coordinator = self._coordinator
        own: dict[str, Sketch] = {}
        with unless_out_of_memory():
            own = {replica.name: Sketch.of(replica.values) for replica in self._replicas()}
        firsts = {kind: shards.index(kind) for kind in set(shards)}
        references = {rank: coordinator.share(own, rank) for rank in sorted(firsts.values())}
        reference = references[firsts[shards[coordinator.rank]]]
        drifted = (
            name
            for name in own
            if name in reference and not reference[name].is_within_rounding_of(own[name], self._batches)
        )
        for rank, name in enumerate(coordinator.gather(next(drifted, ""))):
            if name:
                raise DriftError(
                    f"Ranks {firsts[shards[rank]]} and {rank} have different values of {name} at step "
                    f"{step}. Either they began with different weights, or a weight, a gradient or an update "
                    "has differed since. If that is meant, use "
                    f"{with_argument('hang_report', 'check_drift_every', 'None')}."
                )
