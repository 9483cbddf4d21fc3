"""Catches ranks whose copies of the same weights have drifted apart.

Checksums are compared in the first batches, then ever more rarely, and at the end of training. That needs no
device sync. Only if they differ are the weights measured, since two kinds of GPU may differ in the last bits.
"""

from collections.abc import Hashable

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
    """Its public methods are collective: all ranks call them at the same points, and all raise DriftError."""

    def __init__(self, host: Host, coordinator: Coordinator, longest_gap: int) -> None:
        # The user has loaded other weights since the last batch, and may have meant them for this rank alone.
        self.is_left_out = False
        self._host = host
        self._coordinator = coordinator
        self._longest_gap = longest_gap
        self._votes: LateVotes[int] = LateVotes(coordinator)  # The context of each is its step.
        self._batches = 0
        self._next_check = 1
        self._has_ended = False

    def batch_ended(self) -> None:
        self._compare_checksums(waits=False)
        self._votes.send()
        self._batches += 1
        if self._batches == self._next_check:
            self._next_check += min(self._batches, self._longest_gap)
            self._queue_checksums()

    def training_ended(self) -> None:
        if self._batches and not self._has_ended:
            self._has_ended = True
            self._queue_checksums()
            self._compare_checksums(waits=True)

    def _replicas(self) -> list[Replica]:
        model = self._host.wrapped()
        return list(find_engine(model).replicas(ModuleTree(model).names))

    def _queue_checksums(self) -> None:
        device = self._coordinator.device
        replicas = self._replicas()
        checksums = None
        # Ranks are compared if they have the same layout, and so hold the same shard of everything. One that
        # runs out of memory here keeps the layout 0, and is left out.
        layout = 0
        with unless_out_of_memory():
            sums = [checksum(replica.values).to(device, non_blocking=True) for replica in replicas]
            if sums:
                checksums = LateValues(torch.stack(sums))
            layout = fingerprint([(replica.name, replica.shard) for replica in replicas])

        if self.is_left_out:
            checksums = None
            layout = 0

        def answer() -> Hashable:
            if checksums is None:
                return layout, 0
            return layout, fingerprint(checksums.read())

        self._votes.ask(self._host.step_count(), answer)

    def _compare_checksums(self, waits: bool) -> None:
        for step, result in self._votes.heard(waits):
            answers = result.firsts()
            layouts = {layout for layout, _ in answers}
            if len(answers) > len(layouts):
                self._measure(step, [layout for layout, _ in result.of_each_rank()])

    def _measure(self, step: int, layouts: list[int]) -> None:
        """Collective: compares each rank with the first of its layout, and raises beyond rounding errors."""
        coordinator = self._coordinator
        own: dict[str, Sketch] = {}
        with unless_out_of_memory():
            own = {replica.name: Sketch.of(replica.values) for replica in self._replicas()}
        first_ranks = {layout: layouts.index(layout) for layout in set(layouts)}
        references = {rank: coordinator.share(own, rank) for rank in sorted(first_ranks.values())}
        reference = references[first_ranks[layouts[coordinator.rank]]]

        for rank, name in enumerate(coordinator.gather(self._first_drifted(own, reference))):
            if name:
                raise DriftError(
                    f"Ranks {first_ranks[layouts[rank]]} and {rank} have different values of {name} at step "
                    f"{step}. Either they began with different weights, or a weight, a gradient or an update "
                    "has differed since. If that is meant, use "
                    f"{with_argument('hang_report', 'check_drift_every', 'None')}."
                )

    def _first_drifted(self, own: dict[str, Sketch], reference: dict[str, Sketch]) -> str:
        for name, sketch in own.items():
            if name in reference and not reference[name].is_within_rounding_of(sketch, self._batches):
                return name
        return ""
