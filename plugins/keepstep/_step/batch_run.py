"""What the attempts at one batch share, and how a failed one is undone."""

import enum
import gc
from contextlib import suppress
from typing import NoReturn

import torch

from keepstep._distributed import Coordinator, FailedAttempt, drop_queued_backward
from keepstep._step.passes import PassRunner
from keepstep._step.state.model.side_effects import SideEffects
from keepstep._step.step import Microbatch
from keepstep._step.window import Window


class Stage(enum.Enum):
    """What has happened to a batch before its coming attempt."""

    # Nothing has. A healthy batch never leaves this stage.
    FRESH = enum.auto()
    # Probes have run its step. The window's gradients are still there.
    PROBED = enum.auto()
    # An attempt has failed. The window's gradients are gone, so each attempt replays the whole window.
    UNDONE = enum.auto()


class BatchRun:
    """The latest batch of a window, on its way through the retry loop."""

    def __init__(self, window: Window, probe_window: Window, ranks: Coordinator, passes: PassRunner) -> None:
        """Probes run in the `probe_window`, which is evaluation's, so that they leave gradients alone."""
        self.window = window
        self.probe_window = probe_window
        self.ranks = ranks
        self.passes = passes
        self.record = window.records[-1]
        self.stage = Stage.FRESH
        # Whether a manual step is past its point of no return.
        self.is_committed = False
        # The attempts that a remedy has followed. One that was only invalid is not counted.
        self.retries = 0
        # The microbatch that is running or has failed, and how many the latest batch was cut into.
        self.microbatch: Microbatch | None = None
        self.pass_count = 1
        # The metrics and lists as they were before the first attempt.
        self.side_effects: SideEffects | None = None
        # The rounding of the coarsest type that the step computes in. It is a bound until a probe has run.
        self.coarsest_rounding = torch.finfo(torch.bfloat16).eps

    def commit(self, is_accumulating: bool) -> None:
        """Follows the vote that closes the attempt of a manual step. Nothing is undone from here on."""
        self.is_committed = True
        self.ranks.is_committed = True
        self.window.commit(is_accumulating)

    def undo(self, failure: FailedAttempt) -> None:
        """Goes back to the start of the window. A fatal failure is then raised, on all ranks."""
        if failure.fatal:
            self.give_up(failure.fatal)
        self._rewind()
        self.stage = Stage.UNDONE

    def give_up(self, error: BaseException) -> NoReturn:
        """The user may catch the error and go on, so the step is undone if it can be."""
        # After a device's assert, every call that touches it fails, and says less than the first did.
        with suppress(RuntimeError):
            if not self.is_committed:
                self._rewind()
        raise error

    def _rewind(self) -> None:
        window = self.window
        self.passes.abandon()
        if window.is_training:
            self.passes.open_window(window)
        window.reset_engines(self.ranks.size)
        if window.running is self.record:
            window.saver.schedules.after_failure(self.record.schedule)
        # A manual step keeps only a loss that no collective has come before.
        is_loss_sound = self.passes.meets_after_forward or self.record.manual is not None
        if window.running and self.ranks.size > 1 and not is_loss_sound:
            # The loss may have been computed from the zeros that a failed peer has sent.
            window.running.loss = None
        window.rewind()
        self.free_memory()
        if self.record.manual:
            self.record.manual.restore()

    def free_memory(self) -> None:
        """Frees the activations of a failed attempt."""
        self.record.step.release()
        self.window.release_batches(self.window.records[:-1])
        if self.side_effects:
            self.side_effects.restore()
        if self.window.is_training:
            drop_queued_backward()
        # A cycle that holds activations may be of any generation.
        gc.collect()
        if self.ranks.device.type == "cuda":
            torch.cuda.empty_cache()
