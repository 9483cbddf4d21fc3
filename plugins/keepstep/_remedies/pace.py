"""When to try with a weaker plan again, since one long batch must not slow down the rest of a run."""

from dataclasses import dataclass

# Both are counts of healthy batches.
FIRST_WAIT = 10
_LONGEST_WAIT = 2560


@dataclass
class Pace:
    """A wait that grows after each failed try keeps the share of lost attempts small."""

    # The healthy batches after a failure before the plan is relaxed.
    wait: int
    # The batches since the last failure, and the value of that count from which the next relaxing is due.
    healthy: int = 0
    due: int = 0
    has_relaxed: bool = False
    # The batches since the last failure or relaxing. It counts only up to FIRST_WAIT.
    calm: int = FIRST_WAIT

    @property
    def is_unsettled(self) -> bool:
        """Whether a failure now would follow so soon on the last change that it is no accident."""
        return self.calm < FIRST_WAIT

    @property
    def is_due(self) -> bool:
        return self.healthy >= (self.due or self.wait)

    def count_healthy_batch(self) -> None:
        self.healthy += 1
        self.calm = min(self.calm + 1, FIRST_WAIT)

    def note_relaxing(self, is_set_by_user: bool) -> None:
        """Unless the user has set the wait, each further batch relaxes the plan by another step."""
        self.due = self.healthy + 1
        if is_set_by_user:
            self.due = self.healthy + self.wait
        self.has_relaxed = True
        self.calm = 0

    def after_failure(self, is_set_by_user: bool) -> "Pace":
        if not self.has_relaxed:
            return Pace(self.wait, calm=0)
        if is_set_by_user:
            return Pace(2 * self.wait, calm=0)
        # After so long, the failure comes from a rare batch, and not from the relaxing.
        if self.healthy > 2 * self.wait + 4 * FIRST_WAIT:
            return Pace(FIRST_WAIT, calm=0)
        return Pace(min(4 * self.wait, _LONGEST_WAIT), calm=0)
