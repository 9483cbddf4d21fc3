"""The interface of a remedy: something to try after a rank has run out of memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keepstep._distributed import Coordinator
from keepstep._step.interface import Microbatch, Step


class Shortage(NamedTuple):
    """Where this rank was when an attempt failed for lack of memory."""

    error: BaseException | None  # None if it was another rank's memory
    step: Step
    batch: Any  # as it arrived
    microbatch: Microbatch | None  # None outside a pass


class Remedy:
    def begin(self, step: Step) -> bool:
        """Whether it applies to a batch that is about to run. The same on all ranks."""
        return True

    def propose(self, shortage: Shortage) -> int:
        """On a rank that ran out. A positive number, or a KeepStepError that says why it cannot help."""
        raise NotImplementedError

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        """On all ranks, if none has refused. Changes how the next attempt runs."""
        raise NotImplementedError

    def microbatches(self, step: Step, given: list[Microbatch], ranks: Coordinator) -> list[Microbatch]:
        """The passes of a batch, equally many on all ranks. Collective."""
        return given

    def succeeded(self, step: Step, passes: int) -> None:
        """The batch has run, in so many passes."""

    def agree(self, coordinator: Coordinator) -> None:
        """Before an evaluation, evens out what the ranks have learnt in one that they ran alone."""

    def metrics(self, retries: int) -> dict[str, int]:
        return {}

    def summary(self) -> str:
        return ""
