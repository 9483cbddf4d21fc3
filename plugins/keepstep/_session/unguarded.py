"""Runs a step as its trainer would, when no guard needs more of a batch than that."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from keepstep._frames import runs_a_step
from keepstep._step import ManualStep, Microbatch, Result, Step, ZeroGrad
from keepstep._step.passes import detached


@runs_a_step
def train_once(step: Step) -> Result:
    if isinstance(step, ManualStep):
        return detached(step.run_manually(step.batch, _PlainManualPass()))
    return detached(step.run(Microbatch(step.batch), _PlainBackward(step)))


@runs_a_step
def evaluate_once(step: Step) -> Result:
    return detached(step.run(Microbatch(step.batch), None))


class _PlainManualPass:
    def backward(self, loss: Tensor) -> AbstractContextManager[object]:
        return nullcontext()

    def commit(self) -> None:
        """No batch is redone, so the ranks have nothing to agree on."""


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
