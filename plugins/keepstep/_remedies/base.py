"""The interface of a remedy: something to try after a rank has run out of memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from keepstep._distributed import Coordinator
from keepstep._step.interface import Microbatch, Step

if TYPE_CHECKING:
    from keepstep._remedies.progress import Progress
    from keepstep._step.passes import PassRunner
    from keepstep._step.probes import Probes
    from keepstep._step.window import Window


class Shortage(NamedTuple):
    """Where this rank was when an attempt failed for lack of memory."""

    error: BaseException | None  # None if it was another rank's memory
    step: Step
    batch: Any  # as it arrived
    microbatch: Microbatch | None  # None outside a pass
    window: "Window"
    progress: "Progress"
    is_first: bool  # of the batch's failures
    # These are bytes. They are 0 where the error or the allocator does not tell.
    requested: int = 0
    used: int = 0  # by the attempt, when it failed
    room: int = 0  # for an attempt

    @property
    def headline(self) -> str:
        return f"AutoMicrobatch: out of memory in {'training' if self.step.is_training else 'evaluation'}."


class Refusal(Exception):
    """A remedy cannot help. The message says why, as a line of the error that may end the job."""


class NeedsProbes(Exception):
    """Raised on all ranks before a batch's first pass, to have `Remedy.probe` called."""


class Remedy:
    def begin(self, step: Step) -> bool:
        """Whether it applies to a batch that is about to run. The same on all ranks."""
        return True

    def goes_first(self, step: Step) -> bool:
        """Whether the user has asked for it, so that it is tried before all others. The same on all ranks."""
        return False

    def propose(self, shortage: Shortage) -> int:
        """On a rank that ran out. Returns a positive number, or raises Refusal."""
        raise NotImplementedError

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        """On all ranks, if none has refused. Changes how the next attempt runs."""
        raise NotImplementedError

    def probe(self, probes: "Probes") -> bool:
        """Between two attempts. False if it takes back what it has just applied. Collective."""
        return True

    def microbatches(self, step: Step, given: list[Microbatch], ranks: Coordinator) -> list[Microbatch]:
        """The passes of a batch, equally many on all ranks. Collective."""
        return given

    def around_passes(
        self, step: Step, window: "Window", passes: "PassRunner"
    ) -> AbstractContextManager[object]:
        """Around all passes of a batch."""
        return nullcontext()

    def around_probes(
        self, step: Step, window: "Window", passes: "PassRunner"
    ) -> AbstractContextManager[object]:
        """For a remedy that also makes room for a pass with no gradients."""
        return nullcontext()

    def ease(self, step: Step, passes: int) -> bool:
        """Tries with less from the next batch on. False if it is not in use. The same on all ranks."""
        return False

    def end(self, step: Step) -> None:
        """The batch has run."""

    def release(self) -> None:
        """The batch is over, also if it ends the job."""

    def agree(self, coordinator: Coordinator) -> None:
        """Before an evaluation, evens out what the ranks have learnt in one that they ran alone."""

    def metrics(self, retries: int) -> dict[str, int]:
        return {}

    def summary(self) -> str:
        return ""
