"""A batch whose step runs backward and its optimizers itself, as under Lightning's manual optimization."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from keepstep._step.step import Result, Step


class ManualPass(Protocol):
    """What a manual step tells the core while it runs."""

    def backward(self, loss: Tensor) -> AbstractContextManager[object]:
        """Surrounds each of the trainer's backward calls, with what prepares the engine for it."""

    def commit(self) -> None:
        """Precedes the trainer's part in an optimizer's step, such as counting it or updating a scaler.

        The first call in a batch is its point of no return. It is collective, and returns only if no rank has
        failed. The core makes that call itself before a torch optimizer steps, and at the end of the step.
        """


class ManualStep(Step):
    """It runs whole, with no probes, and is redone only if it fails before any optimizer has stepped.

    `release` must then put back all that the step has changed in the trainer, such as what it has logged.
    """

    def run_manually(self, batch: object, manual: ManualPass) -> Result:
        """Serves in place of `run`. The result's loss is only looked at for a NaN.

        For NO_BATCH the step must run on some other batch, so that its optimizers step as those of the other
        ranks do. The core keeps that batch out of the gradients.
        """
        raise NotImplementedError
