"""The reasons for which a batch is not split."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from keepstep._errors import BatchError
from keepstep._step.probes import Probes

AT_ONE_SAMPLE = "it runs out of memory even at one sample"


class Lasts(enum.Enum):
    """For how long an obstacle rules out a split."""

    RUN = enum.auto()
    BATCH = enum.auto()
    # A probe has run out of memory. Another remedy may make room for it in the next attempt.
    ATTEMPT = enum.auto()


@dataclass(frozen=True)
class Obstacle:
    """Why a batch is not split. Ranks exchange it, so it holds only plain values."""

    # It ends the sentence "The batch is not split, because".
    reason: str
    lasts: Lasts = Lasts.RUN
    # Whether a declaration of the loss would allow the split.
    needs_declaration: bool = False
    # Whether the parts have changed state that no check has seen them change, so that a new check may pass.
    needs_check: bool = False

    @property
    def is_lack_of_memory(self) -> bool:
        return self.lasts is Lasts.ATTEMPT


# A hook calls this in the middle of a pass. It keeps the obstacle, and fails the attempt.
Abandon = Callable[[Obstacle], NoReturn]


def moves_state(state: str) -> str:
    return f"the step changes {state}, and would do so once for each part"


def run_probes(probes: Probes, stage: Callable[[], None]) -> Obstacle | None:
    """Runs one stage of a check. Returns None on all ranks if it has ended well on all. Collective."""
    failure = probes.run(stage)
    if failure is None:
        return None
    # Such an error is the user's to see. It comes from their `weight=`, for example.
    if isinstance(failure.fatal, BatchError):
        raise failure.fatal
    if failure.fatal:
        text = probes.first_of_all(f"{type(failure.fatal).__name__}: {failure.fatal}")
        return Obstacle(f"the step fails on a part of the batch, with {text.splitlines()[0]:.200}")
    return Obstacle(AT_ONE_SAMPLE, Lasts.ATTEMPT)
