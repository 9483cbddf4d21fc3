"""Whether a plain loop is within an optimizer step.

A loop may accumulate gradients by passing `accumulate=True`, or just by calling `step` after several batches.
"""

from dataclasses import dataclass


@dataclass
class LoopSteps:
    """Follows the loop's calls of `backward` and `step` for a whole run."""

    is_carried: bool  # Whether a step that is open at an epoch's end goes on in the next one.
    calls_step: bool = False  # It stays False in a loop that steps its optimizer itself.
    _is_accumulating: bool = False
    _awaits_step: bool = False

    def begin_epoch(self) -> None:
        if self.is_open():
            self.is_carried = True

    def before_backward(self, closes_window: bool) -> None:
        self._is_accumulating = not closes_window
        self._awaits_step = True

    def after_step(self) -> None:
        self.calls_step = True
        self._awaits_step = False

    def is_open(self) -> bool:
        """Whether some batch's gradient has not reached the weights. A checkpoint does not keep it."""
        return self._is_accumulating or (self.calls_step and self._awaits_step)
