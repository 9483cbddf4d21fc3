"""The gradients that are waiting when a window opens, in a loop with several optimizers.

They are another optimizer's, which has yet to step or has not cleared them. No replay brings them back.
"""

from collections.abc import Sequence

from torch import Tensor

from keepstep._engines import Engine
from keepstep._step.state.optimizer import lost_gradients
from keepstep._step.state.optimizer.earlier_gradients import EarlierGradients, _Fate


class OpeningGradients(EarlierGradients):
    """They come back when the replay begins, since only by then has the failed attempt been freed."""

    def __init__(self, engine: Engine, parameters: Sequence[Tensor]) -> None:
        super().__init__(engine, parameters)
        self._is_set_aside = False

    def set_aside(self) -> None:
        if not self._is_set_aside:
            super().set_aside()
            self._is_set_aside = True

    def restore(self) -> None:
        if self._is_set_aside:
            super().restore()
            self._is_set_aside = False

    def problem(self) -> str:
        """Unlike a manual step, a pass is not going to clear a lost gradient."""
        if any(each.fate not in (_Fate.UNTOUCHED, _Fate.COPIED) for each in self._gradients):
            return lost_gradients.PROBLEM
        return super().problem()
