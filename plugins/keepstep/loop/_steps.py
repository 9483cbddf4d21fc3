"""A batch with the user's function, which may read any variable of the loop around it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor

from keepstep import UnsupportedError
from keepstep._patching import overridden
from keepstep._session import (
    Backward,
    Closure,
    Event,
    LossObserver,
    Microbatch,
    OuterState,
    Result,
    Session,
    SplitSpec,
    Step,
    StepSpec,
    mapped,
    tensors,
)
from keepstep.loop._framework import Framework, Turn
from keepstep.loop._returned import Form, Returned


class _FunctionStep(Step):
    def __init__(
        self, compute: Callable[[Any], object], batch: object, spec: StepSpec, framework: Framework
    ) -> None:
        self.closure = Closure(compute)
        variant = getattr(compute, "__code__", None)
        super().__init__(batch, spec._replace(variant=variant, other_modules=self.closure.modules))
        self._framework = framework

    def outer_state(self) -> OuterState:
        return self.closure.save(self.batch)

    def reaches(self) -> list[object]:
        return self.closure.reaches()

    def _call(self, microbatch: Microbatch) -> object:
        with self._gathering_only_whole_batches(microbatch):
            return self.closure.call(microbatch.batch)

    def _is_part(self, microbatch: Microbatch) -> bool:
        """Only its shapes show that a probe has been given a part."""
        if microbatch.part is not None:
            return True
        return microbatch.batch is not self.batch and _shapes(microbatch.batch) != _shapes(self.batch)

    @contextmanager
    def _gathering_only_whole_batches(self, microbatch: Microbatch) -> Iterator[None]:
        """A gather of a part has other rows, in another order. Its failure in a probe rules out the split."""
        with ExitStack() as patches:
            if self._is_part(microbatch):
                for owner, name in self._framework.gathers():
                    patches.enter_context(overridden(owner, name, partial(_refuse_gather, name)))
            yield


def _shapes(batch: object) -> list[object]:
    return [tensor.shape for _, tensor in tensors(batch) if not tensor.is_nested]


def _refuse_gather(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(f"{name} would see only that part. Return the values, and call it on the result.")


class EvaluationStep(_FunctionStep):
    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        return Result(outputs=self._call(microbatch))


class TrainingStep(_FunctionStep):
    def __init__(
        self,
        compute: Callable[[Any], object],
        batch: object,
        turn: Turn,
        framework: Framework,
        session: Session,
        with_outputs: set[Hashable],
    ) -> None:
        """`with_outputs` has the variants that have returned outputs. A split must know before they run."""
        spec = StepSpec(turn.closes_window, turn.skips_sync, turn.optimizer)
        super().__init__(compute, batch, spec, framework)
        self._turn = turn
        self._session = session
        self._with_outputs = with_outputs
        # It stays None if the function returns its loss alone.
        self._form: Form | None = None
        self._observer: LossObserver | None = None
        if self.spec.variant in with_outputs:
            self._ask_for_exact_outputs()

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        self._session.emit(Event.BEFORE_FORWARD)
        with self._framework.running(self._turn):
            loss, outputs = self._forward(microbatch)
            if backward:
                backward(loss, self._backward)
        self._session.emit(Event.AFTER_BACKWARD)
        return Result(loss, outputs)

    @contextmanager
    def observed_by(self, observer: LossObserver) -> Iterator[None]:
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def returned(self, result: Result) -> Any:
        """Gives the whole batch's result the form in which the user's function has returned its own."""
        if self._form is None:
            return result.loss
        return self._form.filled(result.loss, result.outputs)

    def _forward(self, microbatch: Microbatch) -> Returned:
        value = self._call(microbatch)
        returned = Returned.of(value)
        if self._observer is not None:
            self._observer.returned(returned.loss)
        if returned.outputs is None:
            return returned
        self._form = Form(value)
        self._ask_for_exact_outputs()
        if self._is_part(microbatch):
            returned = returned.without_objects()
        if microbatch.share == 0 and returned.loss is not None:
            returned = returned._replace(loss=_without_nan(returned.loss))
        return returned

    def _ask_for_exact_outputs(self) -> None:
        self._with_outputs.add(self.spec.variant)
        self.spec = self.spec._replace(splitting=SplitSpec(needs_exact_outputs=True))

    def _backward(self, loss: Tensor) -> None:
        # The core has seen the loss by now, so a stock one is still known as such.
        if self._turn.divisor != 1:
            loss = loss / self._turn.divisor
        self._framework.backward(loss)


def _without_nan(loss: Tensor) -> Tensor:
    """A part with no labels runs only for its outputs. Its loss is 0/0, and its gradient must be zero.

    The part's factor is zero, so each gradient in its graph is zero or NaN.
    """
    loss = loss.nan_to_num(0, 0, 0)
    pending = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        # A leaf's node has no inputs, and outlives the pass.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(_finite)
            pending += [following for following, _ in node.next_functions]
    return loss


def _finite(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    result: tuple[Tensor | None, ...] = mapped(gradients, lambda each: each.nan_to_num(0, 0, 0))
    return result
