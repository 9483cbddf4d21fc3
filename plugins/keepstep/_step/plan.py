"""What an attempt runs with, and what the retry loop asks of the remedies that decide it."""

import math
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from keepstep._distributed import FailedAttempt
from keepstep._step.step import Microbatch, Result, Step


class Plan(NamedTuple):
    """The remedies that are in use. It is the same on all ranks, and a healthy run has the default."""

    # So many of the model's first blocks keep only their inputs, and run forward again in backward.
    recomputed_blocks: int = 0
    # The logits are computed in so many chunks of tokens. With 0 they are whole.
    head_chunks: int = 0
    # The most samples in one pass, and the samples of the batch for which that limit was found.
    microbatch_size: int | None = None
    batch_size: int = 0
    # Whether the batch is split although the result may differ. The user or the trainer must have asked.
    is_inexact: bool = False
    offloads_activations: bool = False
    offloads_optimizer: bool = False

    def strength(self) -> tuple[float, ...]:
        """Orders the plans that several ranks propose for one remedy. The strongest suits them all."""
        limit = self.microbatch_size or math.inf
        return self.recomputed_blocks, self.head_chunks, -limit, -self.batch_size


class Remedies(Protocol):
    """The remedies that apply to one batch. `BatchRemedies` in `_remedies/` implements it."""

    first_plan: Plan
    # Whether any remedy applies. If none does, the batch need not be kept for another attempt.
    can_help: bool
    # Whether a batch that runs whole for a second time must give the loss that it gave the first time.
    compares_losses: bool

    def microbatches(self, plan: Plan, step: Step, batch: object) -> list[Microbatch] | None:
        """Returns equally many passes on all ranks, or None on all if a split needs `check`. Collective."""

    def applied(self, plan: Plan, step: Step) -> AbstractContextManager[object]:
        """Puts the plan into effect around all passes of a batch."""

    def watching_pass(self) -> AbstractContextManager[object]:
        """Notes how far a pass comes, by which the next remedy is chosen."""

    def note_failure(self, error: BaseException) -> None:
        """Measures the memory while the failed attempt still holds it."""

    def escalate(self, plan: Plan, failure: FailedAttempt) -> Plan:
        """Returns the plan for the next attempt, or raises on all ranks if none is left. Collective."""

    def check(self, plan: Plan) -> Plan:
        """Probes the step, and returns the plan without what the probes refuse. Collective."""

    def succeeded(self, plan: Plan, result: Result) -> Result:
        """Keeps the plan for the next batch, or relaxes it if that is due."""

    def release(self) -> None:
        """Gives back all that the remedies hold, also if the batch has ended the job."""
