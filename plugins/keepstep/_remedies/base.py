"""The interface of a remedy: something to try after a rank has run out of memory."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from keepstep._step import Microbatch, PassRunner, Plan, Step, Window
from keepstep._step.probes import Probes

if TYPE_CHECKING:
    from keepstep._remedies.progress import Progress


class Shortage(NamedTuple):
    """Where this rank was when an attempt failed for lack of memory."""

    # It is None if it was another rank's memory.
    error: BaseException | None
    step: Step
    # The batch as it arrived, and the microbatch that was running, if the failure was in a pass.
    batch: object
    microbatch: Microbatch | None
    window: Window
    progress: "Progress"
    # Whether it is the batch's first failure.
    is_first: bool
    # These are bytes: of the allocation that failed, of all that the attempt held then, and of all that an
    # attempt may hold. Each is 0 where the error or the allocator does not tell.
    requested: int = 0
    used: int = 0
    room: int = 0

    @property
    def headline(self) -> str:
        if self.step.is_training:
            return "AutoMicrobatch: out of memory in training."
        return "AutoMicrobatch: out of memory in evaluation."


class Refusal(NamedTuple):
    """A remedy cannot help. The reason, if it is worth telling, is a line of the error that ends the job."""

    reason: str = ""


class Checked(NamedTuple):
    """What a remedy's probes have left of a plan."""

    plan: Plan
    # Whether they have refused the remedy, so that the ladder goes on to the next without another attempt.
    is_refused: bool = False


class Remedy:
    """It owns some fields of the `Plan`. All ranks make the same calls, except for those of `escalate`."""

    # Whether it is exact for a step that runs backward and its optimizers whenever it likes.
    suits_manual_steps = False

    def applies_to(self, step: Step) -> bool:
        return True

    def goes_first(self, step: Step) -> bool:
        """Tells whether the user has asked for it, so that it is tried before all others."""
        return False

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        """Proposes a stronger plan. It is called only on the ranks that have run out of memory."""
        raise NotImplementedError

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        """Tells the user that the ranks have agreed on this remedy's plan."""
        raise NotImplementedError

    def check(self, plan: Plan, probes: Probes) -> Checked:
        """Runs probes between two attempts, or spreads what one rank has found in the last. Collective."""
        return Checked(plan)

    def applied(
        self, plan: Plan, step: Step, window: Window, passes: PassRunner
    ) -> AbstractContextManager[object]:
        """Puts the plan into effect around all passes of a batch."""
        return nullcontext()

    def applied_to_probes(
        self, plan: Plan, step: Step, window: Window, passes: PassRunner
    ) -> AbstractContextManager[object]:
        """Does the same around probes, for a remedy that also makes room for a pass with no gradients."""
        return nullcontext()

    def relax(self, plan: Plan, passes: int) -> Plan | None:
        """Returns a weaker plan to try next, or None if the latest batch's passes did not use this remedy."""
        return None

    def release(self) -> None:
        """Ends a batch, also one that has ended the job."""

    def metrics(self, plans: Mapping[str, Plan], retries: int) -> dict[str, int]:
        """`plans` has the plan for each label."""
        return {}

    def summary(self, plans: Mapping[str, Plan]) -> str:
        return ""
