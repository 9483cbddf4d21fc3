"""Composer's `predict`. It calls the model in the middle of its loop, between two events."""

from contextlib import ExitStack
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import Backward, Microbatch, Result, Session, SplitSpec, Step, StepSpec

_SPEC = StepSpec(label="predict", splitting=SplitSpec(batch_size_option="the batch size of predict's loader"))


class _PredictionStep(Step):
    def __init__(self, batch: Any, call: Any) -> None:
        super().__init__(batch, _SPEC)
        self._call = call

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        return Result(outputs=self._call(microbatch.batch))


class Prediction:
    def __init__(self, trainer: Any, session: Session, patches: ExitStack) -> None:
        self._state = trainer.state
        self._session = session
        self._until_the_call = patches.enter_context(ExitStack())

    def before_forward(self) -> None:
        """Only the loop's own call is guarded. A callback may make one on a single rank."""
        model = self._state.model
        name = "_compiled_call_impl" if model._compiled_call_impl else "_call_impl"
        self._until_the_call.enter_context(wrapped(model, name, self._predict))

    def _predict(self, call: Any, batch: Any) -> Any:
        self._until_the_call.close()
        return self._session.evaluate(_PredictionStep(batch, call)).outputs
