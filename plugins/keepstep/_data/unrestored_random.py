"""The random numbers of loaders whose place is left to the user.

A script may place a shuffled loader by seeding as it did before, and leaving out the samples that are done.
From a restored random state that loader would draw another order, and the wrong samples would be left out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from keepstep._step.state.rng.global_state import RandomState


class UnrestoredRandom:
    """The random state that the process would have without keepstep, kept apart from the restored one."""

    def __init__(self, state: RandomState, device: torch.device, is_needed: Callable[[], bool]) -> None:
        self.is_needed = is_needed
        self._state = state
        self._device = device

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside the block the global generators go on from this state. The restored one does not move."""
        restored = RandomState(self._device)
        self._state.restore()
        try:
            yield
        finally:
            self._state = RandomState(self._device)
            restored.restore()
