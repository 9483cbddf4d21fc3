"""Runs the batches of Composer's `predict` as Steps.

That loop has no method for one batch. It calls the model itself, right after PREDICT_BEFORE_FORWARD, so the
model's call is the only place at which to step in.
"""

from collections.abc import Callable
from contextlib import ExitStack

from composer import State

from keepstep._patching import wrapped
from keepstep._session import Backward, Microbatch, Result, Session, SplitSpec, Step, StepSpec

_SPEC = StepSpec(label="predict", splitting=SplitSpec(batch_size_option="the batch size of predict's loader"))


class _PredictionStep(Step):
    def __init__(self, batch: object, call_model: Callable[[object], object]) -> None:
        super().__init__(batch, _SPEC)
        self._call_model = call_model

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        return Result(outputs=self._call_model(microbatch.batch))


class Prediction:
    """One call of `predict`."""

    def __init__(self, state: State, session: Session, patches: ExitStack) -> None:
        self._state = state
        self._session = session
        self._until_the_call = patches.enter_context(ExitStack())

    def before_forward(self) -> None:
        """Wraps just the model's next call, which is the loop's. A callback may make one on a single rank."""
        model = self._state.model
        # `nn.Module.__call__` goes through one of these two. They include the hooks, as `forward` does not.
        name = "_call_impl"
        if model._compiled_call_impl is not None:
            name = "_compiled_call_impl"
        self._until_the_call.enter_context(wrapped(model, name, self._predict))

    def _predict(self, call_model: Callable[[object], object], batch: object) -> object:
        self._until_the_call.close()
        return self._session.evaluate(_PredictionStep(batch, call_model)).outputs
