"""The gate before the weights change."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer

from keepstep._distributed import is_out_of_memory
from keepstep._errors import OutOfMemoryError
from keepstep._session.guards import Guards
from keepstep._step import Window


class Update:
    """One step of an optimizer.

    The verdict is asked for, and not given at the start, because some trainers run the batch itself inside
    the optimizer's step, as its closure.
    """

    def __init__(self, guards: Guards, window: Window | None) -> None:
        self._guards = guards
        self._window = window
        self.was_vetoed = False

    def is_allowed(self) -> bool:
        """Tells, after the window's last batch and alike on all ranks, whether the optimizer may step.

        If it may not, the gate has the engine skip the step when the block ends.
        """
        if self._window is not None:
            self.was_vetoed = not all(guard.allows_update(self._window) for guard in self._guards)
        return not self.was_vetoed


@contextmanager
def gate(guards: Guards, window: Window | None, cleared: Sequence[Optimizer] | None) -> Iterator[Update]:
    """`cleared` are the optimizers, if the block both steps them and clears their gradients."""
    update = Update(guards, window)
    try:
        with ExitStack() as around:
            if window is not None and cleared is not None:
                around.enter_context(window.stepping(cleared))
            yield update
    except Exception as error:
        if not is_out_of_memory(error, certainly=True):
            raise
        raise OutOfMemoryError(
            "Out of memory in optimizer.step, or elsewhere past the point of no return. A smaller "
            "microbatch cannot help, and the weights may be partly updated: resume from a checkpoint. "
            f"{error}"
        ) from error
    if window is not None and update.was_vetoed:
        window.skip_step()
