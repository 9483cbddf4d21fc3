"""What the stepper and the adapters tell Lockstep of each pass. This base class is for runs without it."""

from torch import Tensor


class Rules:
    may_discard = False  # whether a pass may turn out to have changed the buffers for nothing

    def __init__(self) -> None:
        self.has_loss = True  # this rank, in the latest pass
        self.is_discarded = False  # the latest pass gave a loss that was not finite
        self.has_gradient = True  # any rank, since the accumulation window opened
        self.is_uneven = False  # some rank had no batch or no loss, in the latest pass

    def open_window(self) -> None:
        """No gradient is waiting for the optimizer."""

    def begin(self, training: bool, is_last: bool, without_loss: bool) -> None:
        """If `is_last`, nothing that can fail comes between the end of backward and the attempt's end."""

    def loss_factor(self, loss: Tensor | None, weight: int = 1) -> float:
        """Ends forward. 0 if this rank has no loss, and must run backward on `placeholder`. Collective."""
        return 1.0

    def backward_target(self, loss: Tensor | None, share: float) -> Tensor | None:
        """Ends forward, and returns what to run backward on. Collective."""
        return loss if loss is None or share == 1 else loss * share

    def backward_ended(self) -> None:
        """Completes this rank's gradients. Collective. `end` does it if the adapter has not."""

    def sit_out(self) -> None:
        """In place of an evaluation pass, on a rank that has no batch."""

    def end(self) -> None:
        """The pass has run on this rank."""

    def abandon(self) -> None:
        """The attempt has failed."""
