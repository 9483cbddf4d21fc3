"""The interface of a remedy: something to try after a rank has run out of memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from keepstep._distributed import Coordinator
from keepstep._step.interface import Microbatch, Step

if TYPE_CHECKING:
    from keepstep._step.passes import PassRunner
    from keepstep._step.probes import Probes
    from keepstep._step.window import Window


class Shortage(NamedTuple):
    """Where this rank was when an attempt failed for lack of memory."""

    error: BaseException | None  # None if it was another rank's memory
    step: Step
    batch: Any  # as it arrived
    microbatch: Microbatch | None  # None outside a pass


class Refusal(Exception):
    """A remedy cannot help. The message says why, as a line of the error that may end the job."""


class NeedsProbes(Exception):
    """Raised on all ranks before a batch's first pass, to have `Remedy.probe` called."""


class Remedy:
    def begin(self, step: Step) -> bool:
        """Whether it applies to a batch that is about to run. The same on all ranks."""
        return True

    def propose(self, shortage: Shortage) -> int:
        """On a rank that ran out. Returns a positive number, or raises Refusal."""
        raise NotImplementedError

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        """On all ranks, if none has refused. Changes how the next attempt runs."""
        raise NotImplementedError

    def probe(self, step: Step, probes: "Probes") -> None:
        """Between two attempts, learns what it must know for the next. Collective."""

    def microbatches(self, step: Step, given: list[Microbatch], ranks: Coordinator) -> list[Microbatch]:
        """The passes of a batch, equally many on all ranks. Collective."""
        return given

    def around_passes(
        self, step: Step, window: "Window", passes: "PassRunner"
    ) -> AbstractContextManager[object]:
        """Around all passes of a batch."""
        return nullcontext()

    def ease(self, step: Step, passes: int) -> bool:
        """Tries with less from the next batch on. False if it is not in use. The same on all ranks."""
        return False

    def end(self, step: Step) -> None:
        """The batch has run."""

    def agree(self, coordinator: Coordinator) -> None:
        """Before an evaluation, evens out what the ranks have learnt in one that they ran alone."""

    def metrics(self, retries: int) -> dict[str, int]:
        return {}

    def summary(self) -> str:
        return ""
