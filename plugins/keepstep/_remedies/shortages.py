"""What is known of this rank's memory when an attempt fails, and how the last error tells it."""

from keepstep._distributed import unless_out_of_memory
from keepstep._remedies import memory
from keepstep._remedies.base import Shortage
from keepstep._remedies.progress import Progress
from keepstep._step.batch_run import BatchRun
from keepstep._step.host import Host
from keepstep._step.window import Record, Window

# A request that fails below this share of the capacity tells nothing of what the batch needs.
_FULL = 0.8


class Shortages:
    """It measures at a few moments of a job, and makes a `Shortage` for the remedies from that."""

    def __init__(self, host: Host, rank: int) -> None:
        self.progress = Progress(host.model)
        self._host = host
        self._rank = rank
        self._early: memory.Level | None = None
        self._at_failure: memory.Usage | None = None

    def note_early_step(self, window: Window, batch: object) -> None:
        """After the first optimizer step, all that a job holds for good has been allocated."""
        with unless_out_of_memory():
            self._early = memory.level(self._host, window, batch)

    def note_failure(self, window: Window) -> None:
        """Must be called while the attempt still holds its memory."""
        self._at_failure = None
        batch = None
        if window.running:
            batch = window.running.step.batch
        with unless_out_of_memory():
            self._at_failure = memory.measure(self._host, window, batch)

    def of(self, error: BaseException | None, record: Record, run: BatchRun) -> Shortage:
        """Describes the failure of one of the window's batches, when the attempt has been freed."""
        window = run.window
        step = record.step
        batch = step.batch
        if record.kept:
            batch = record.kept.take()
            step.batch = record.kept.batch
        requested = memory.requested_bytes(error)
        shortage = Shortage(
            error, step, batch, run.microbatch, window, self.progress, not run.retries, requested
        )
        if not (requested and self._at_failure):
            return shortage
        capacity = memory.capacity(window.saver.device)
        if not capacity or self._at_failure.total + requested < _FULL * capacity:
            return shortage
        held = memory.measure(self._host, window, batch).total
        return shortage._replace(used=max(1, self._at_failure.total - held), room=max(1, capacity - held))

    def describe(self, shortage: Shortage) -> str:
        """Returns the first lines of the error that ends the job."""
        host = self._host
        device = shortage.window.saver.device
        loop = "evaluation"
        if shortage.step.is_training:
            loop = "training"
        lines = [
            f"Out of memory in {loop} at step {host.step_count()} on rank {self._rank}, and no exact "
            "remedy is left.",
            f"The batch: {memory.shapes_of(shortage.batch)}.",
        ]
        now = memory.measure(host, shortage.window, shortage.step.batch)
        if self._at_failure:
            lines.append(
                f"In the last attempt, {device} held: {memory.account(self._at_failure, now, device)}."
            )
        level = memory.level(host, shortage.window, shortage.step.batch)
        if self._early:
            grown = memory.growth(self._early, level, now.total, host.model, device)
            if grown:
                lines.append(grown)
        if checkpoint := host.whereabouts().checkpoint:
            lines.append(f"The last checkpoint: {checkpoint}")
        else:
            lines.append("keepstep has seen no checkpoint of this run.")
        return "\n".join(lines)
