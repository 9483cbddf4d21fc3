"""How a plain loop groups its batches into optimizer steps.

A loop may accumulate gradients by passing `accumulate=True`, or just by calling `step` after several batches.
"""


class LoopSteps:
    """One for a whole run."""

    def __init__(self, is_carried: bool) -> None:
        # Whether a step that is open at an epoch's end goes on in the next one.
        self.is_carried = is_carried
        self._is_accumulating = False
        self._batches_in_window = 0
        self._batches_since_step = 0
        self._last_window_size = 1
        self._last_step_size: int | None = None  # None in a loop that steps its optimizer itself

    def begin_epoch(self) -> None:
        if self.is_open():
            self.is_carried = True

    def before_backward(self, is_new_batch: bool, closes_window: bool) -> None:
        if is_new_batch:
            self._batches_in_window += 1
            self._batches_since_step += 1
        self._is_accumulating = not closes_window
        if closes_window and self._batches_in_window:
            self._last_window_size = self._batches_in_window
            self._batches_in_window = 0

    def after_step(self) -> None:
        if self._batches_since_step:
            self._last_step_size = self._batches_since_step
            self._batches_since_step = 0

    def is_open(self) -> bool:
        """Whether some batch's gradient has not reached the weights. A checkpoint does not keep it."""
        if self._is_accumulating:
            return True
        return self._last_step_size is not None and self._batches_since_step > 0

    def size(self) -> int:
        """How many batches the last step had."""
        return max(self._last_window_size, self._last_step_size or 1)
