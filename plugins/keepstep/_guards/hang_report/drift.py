"""Compares checksums of the parameters that should be equal across ranks."""

from collections.abc import Iterable

import torch

from keepstep._distributed.coordinator import Coordinator
from keepstep._engines.replicas import Replica
from keepstep._errors import DriftError
from keepstep._report import fingerprint
from keepstep._tensors import checksum


def check_drift(coordinator: Coordinator, replicas: Iterable[Replica], step: int) -> None:
    """Collective, with one device sync."""
    found = list(replicas)
    sums = (
        torch.stack([checksum(replica.values).to(coordinator.device) for replica in found]).tolist()
        if found
        else []
    )
    # Ranks are compared if they hold the same shard of everything.
    shards = fingerprint([(replica.name, replica.shard) for replica in found])
    first: dict[int, tuple[int, int]] = {}
    for rank, (shard, digest) in enumerate(coordinator.exchange([shards, fingerprint(sums)])):
        other, expected = first.setdefault(shard, (rank, digest))
        if digest != expected:
            named = [(replica.name, value) for replica, value in zip(found, sums, strict=True)]
            pairs = zip(coordinator.share(named, other), coordinator.share(named, rank), strict=True)
            name = next(ours[0] for ours, theirs in pairs if ours != theirs)
            raise DriftError(
                f"Ranks {other} and {rank} have different values of {name} at step {step}. "
                "Look for code that changes a weight or a gradient on some ranks only, or for a "
                "learning rate that differs between them."
            )
