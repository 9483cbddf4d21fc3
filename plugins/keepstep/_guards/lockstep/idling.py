"""What a trainer's hooks are shown on a rank that has no batch."""

from typing import Any

import torch

from keepstep._distributed.coordinator import Coordinator
from keepstep._step.fields import mapped


class Example:
    """The run's first batch. A rank that never had one borrows a peer's. It is never trained on again."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._batch: Any = None

    def instead_of(self, batch: Any) -> Any:
        """`batch`, or the example if that is None. Collective until some rank has had a batch."""
        if self._batch is None:
            holders = [
                rank for rank, (has,) in enumerate(self._coordinator.exchange([batch is not None])) if has
            ]
            self._batch = mapped(batch, lambda tensor: tensor.cpu())
            if 0 < len(holders) < self._coordinator.size:
                self._batch = self._coordinator.share(mapped(self._batch, torch.clone), holders[0])
        return mapped(self._batch, torch.clone) if batch is None else batch
