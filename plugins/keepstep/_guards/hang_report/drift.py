"""Compares what should be equal across ranks: in the first batches, then ever more rarely, and at the end."""

from typing import NamedTuple

import torch

from keepstep._distributed import Coordinator, LateValues, LateVotes, unless_out_of_memory
from keepstep._engines import find_engine
from keepstep._errors import DriftError
from keepstep._report import fingerprint, with_argument
from keepstep._step import Host
from keepstep._tensors import checksum
from keepstep._tree import ModuleTree


class _Checksums(NamedTuple):
    step: int
    names: list[str]
    values: LateValues


class Drift:
    def __init__(self, host: Host, coordinator: Coordinator, longest_gap: int) -> None:
        self._host, self._coordinator, self._longest_gap = host, coordinator, longest_gap
        self._votes: LateVotes[_Checksums] = LateVotes(coordinator)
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

    def _ask(self) -> None:
        device, model = self._coordinator.device, self._host.wrapped()
        replicas = list(find_engine(model).replicas(ModuleTree(model).names))
        names, values = list[str](), LateValues(torch.empty(0, device="cpu"))
        with unless_out_of_memory():  # then this rank is left out
            sums = [checksum(replica.values).to(device, non_blocking=True) for replica in replicas]
            names, values = (
                [each.name for each in replicas],
                LateValues(torch.stack(sums)) if sums else values,
            )
        # Ranks are compared if they hold the same shard of everything.
        shards = fingerprint([names, [replica.shard for replica in replicas]])
        found = _Checksums(self._host.step_count(), names, values)
        self._votes.ask(found, lambda: (shards, fingerprint(values.read())))

    def _judge(self, waits: bool) -> None:
        for found, tally in self._votes.heard(waits):
            firsts: dict[int, int] = {}
            for (shards, _), rank in tally.firsts().items():
                if (first := firsts.setdefault(shards, rank)) != rank:
                    raise self._error(found, first, rank)

    def _error(self, found: _Checksums, *ranks: int) -> DriftError:
        one, other = (self._coordinator.share(found.values.read(), rank) for rank in ranks)
        names = self._coordinator.share(found.names, ranks[0])
        name = next(name for name, a, b in zip(names, one, other, strict=True) if a != b)
        return DriftError(
            f"Ranks {ranks[0]} and {ranks[1]} have different values of {name} at step {found.step}. Either "
            "they began with different weights, or a weight, a gradient or an update has differed since. If "
            f"that is meant, use {with_argument('hang_report', 'check_drift_every', 'None')}."
        )
