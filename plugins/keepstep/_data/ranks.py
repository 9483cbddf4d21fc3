"""How the ranks agree at a save and at a resume."""

from typing import TypeVar

import torch.distributed as dist

from keepstep._distributed import Coordinator

T = TypeVar("T")


class Ranks:
    """Each method is collective. With ExactResume alone there is no coordinator, and torch's group serves."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.coordinator: Coordinator | None = None

    @property
    def own(self) -> int:
        if self.size == 1:
            return 0
        return dist.get_rank()

    def gather(self, value: T) -> list[T]:
        if self.coordinator is not None:
            return self.coordinator.gather(value)
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def all(self, flag: bool) -> bool:
        return all(self.gather(flag))

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def first_problem(self, own: str) -> str:
        """The text of the lowest rank that has one. Empty if none has."""
        for problem in self.gather(own):
            if problem:
                return problem
        return ""
