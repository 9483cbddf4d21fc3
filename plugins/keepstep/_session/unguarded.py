"""Runs a step as its trainer would, when no guard needs more of a batch than that."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from keepstep._frames import runs_a_step
from keepstep._step import Microbatch, Result, Step, ZeroGrad
from keepstep._step.passes import detached


@runs_a_step
def train_once(step: Step) -> Result:
    return detached(step.run(Microbatch(step.batch), _PlainBackward(step)))


@runs_a_step
def evaluate_once(step: Step) -> Result:
    return detached(step.run(Microbatch(step.batch), None))


class _PlainBackward:
    def __init__(self, step: Step) -> None:
        self._step = step

    def __call__(self, loss: Tensor | None, run: Callable[[Tensor], object]) -> None:
        self.begin(loss, loss)
        if loss is not None:
            run(loss)

    def begin(self, loss: Tensor | None, terms: object, is_weighted: bool = False) -> Any:
        if self._step.spec.zero_grad is not ZeroGrad.ELSEWHERE:
            self._step.zero_grad()
        return terms

    def end(self) -> None:
        """The engine completes the gradients by itself."""
