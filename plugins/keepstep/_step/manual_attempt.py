"""One attempt at a manual step, which has its point of no return in the middle.

Up to the batch's first optimizer step it is an attempt like any other. There the ranks hold the vote that
would otherwise close it, so no weight changes unless all have come that far. The rest of the step cannot be
undone, and an error in it ends the job as one between two steps does.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from keepstep._distributed import InvalidAttempt, as_final, is_out_of_memory
from keepstep._errors import OutOfMemoryError
from keepstep._step.attempt import Attempt
from keepstep._step.batch_run import BatchRun, Stage
from keepstep._step.manual_step import ManualStep
from keepstep._step.merging import PassValue
from keepstep._step.optimizer_steps import watching_optimizers
from keepstep._step.passes import detached
from keepstep._step.step import Microbatch, Result
from keepstep._step.window import Record

_NO_RETURN = (
    "An optimizer has already stepped in this batch, or has begun to, so the batch cannot be redone: that "
    "optimizer would step twice. Resume from a checkpoint, with a smaller batch or with activation "
    "checkpointing."
)


class ManualAttempt(Attempt):
    # Whether this rank has issued a collective in the step.
    _has_communicated = False

    def run(self) -> None:
        """Collective."""
        try:
            super().run()
        except Exception as error:
            if self._batch_run.is_committed:
                _raise_if_for_memory(error)
            raise

    def _run_passes(self, record: Record) -> list[PassValue]:
        batch_run = self._batch_run
        window = self._window
        step = record.step
        assert isinstance(step, ManualStep) and record.kept is not None and record.manual is not None
        batch = record.kept.take()
        step.batch = record.kept.batch
        microbatch = Microbatch(batch)
        batch_run.microbatch = microbatch
        with ExitStack() as around:
            if batch_run.stage is Stage.UNDONE:
                window.saver.schedules.restore(record.schedule)
                around.enter_context(window.saver.outside.running_again())
            around.enter_context(self._remedies.applied(self._plan, step))
            if batch_run.retries:
                around.enter_context(self._remedies.watching_pass())
            any_has_batch = around.enter_context(batch_run.passes.around_manual(window, batch))
            around.enter_context(self._noticing_collectives())
            around.enter_context(record.manual.gradients.watching())
            manual = _ManualPass(batch_run, self._check_redo, self._compare_first_loss)
            around.enter_context(watching_optimizers(window, manual.commit, record.manual.other_optimizers))
            result = Result()
            if any_has_batch:
                result = step.run_manually(batch, manual)
            manual.end()
        return [PassValue.of(detached(result), microbatch)]

    @contextmanager
    def _noticing_collectives(self) -> Iterator[None]:
        ranks = self._batch_run.ranks
        inner = ranks.on_collective

        def notice(operator: str, number: int) -> int | None:
            self._has_communicated = True
            if inner is None:
                return None
            return inner(operator, number)

        ranks.on_collective = notice
        try:
            yield
        finally:
            ranks.on_collective = inner

    def _compare_first_loss(self, loss: Tensor) -> None:
        """After a collective, the loss may have been computed from the zeros that a failed peer has sent."""
        if self._remedies.compares_losses and not self._has_communicated:
            self._compare_loss(self._batch_run.record, loss)

    def _check_redo(self) -> None:
        """Makes the checks that follow the passes of any other attempt, while this one can still fail."""
        record = self._batch_run.record
        assert record.manual is not None
        record.manual.gradients.verify_cleared()
        self._fail_if_changed_twice(record)
        self._verify_redone(record)


class _ManualPass:
    """The `ManualPass` that a step gets for one attempt."""

    def __init__(
        self, batch_run: BatchRun, check_redo: Callable[[], None], on_first_loss: Callable[[Tensor], None]
    ) -> None:
        self._batch_run = batch_run
        self._check_redo = check_redo
        self._on_first_loss = on_first_loss
        self._has_had_loss = False
        # A step may catch the exception that should unwind it. It must not reach an optimizer all the same.
        self._raise_again: Callable[[], Exception] | None = None

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        batch_run = self._batch_run
        engine = batch_run.window.engine
        if not batch_run.is_committed:
            if not self._has_had_loss and loss.numel() == 1:
                self._has_had_loss = True
                self._on_first_loss(loss)
            if engine.is_set_up_due():
                # A rank that has failed would answer the collectives of that set-up with zeros.
                batch_run.ranks.vote(None, kind="set-up")
                engine.prepare(training=True)
        with engine.manual_backward():
            yield

    def commit(self) -> None:
        self._vote(is_accumulating=False)
        self._batch_run.window.manual_history.has_stepped = True

    def end(self) -> None:
        """Closes an attempt in which no optimizer has stepped."""
        if not self._batch_run.is_committed:
            window = self._batch_run.window
            self._vote(window.manual_history.has_gradients(window.parameters()))

    def _vote(self, is_accumulating: bool) -> None:
        batch_run = self._batch_run
        if batch_run.is_committed:
            return
        if self._raise_again is not None:
            raise self._raise_again()
        try:
            self._check_redo()
            window = batch_run.window
            window.manual_history.look_at(window.saver.weights, window.count)
            answers = batch_run.ranks.vote(is_accumulating, kind="update").firsts()
        except Exception as error:
            self._raise_again = partial(type(error), *error.args)
            raise
        batch_run.commit(is_accumulating=True in answers)


def _raise_if_for_memory(error: Exception) -> None:
    """Words a failure that a remedy would have answered, had it come before the point of no return."""
    if is_out_of_memory(error, certainly=True):
        raise OutOfMemoryError(f"Out of memory in a training step. {_NO_RETURN}\n{error}") from error
    if is_out_of_memory(error):
        raise as_final(error)
    if isinstance(error, InvalidAttempt):
        cause = error.__context__ or error
        problem = "The remedy for an earlier lack of memory does not suit the rest of the step."
        raise OutOfMemoryError(f"{problem} {_NO_RETURN}\n{cause}") from cause
