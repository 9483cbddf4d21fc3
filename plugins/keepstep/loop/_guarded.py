"""`Guarded`, the one public name for a loop of the user's own."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from keepstep import ConfigurationError
from keepstep._config import KeepStepOptions
from keepstep._session import Closure, Event, LoopSpec, PlainLoop, Session, StepSpec, deepspeed_in
from keepstep.loop._accelerate import Accelerated, Prepared
from keepstep.loop._fabric import SetUp, WithFabric, fabric_module_in
from keepstep.loop._framework import Framework, Turn
from keepstep.loop._host import LoopHost
from keepstep.loop._state import LoopState
from keepstep.loop._steps import EvaluationStep, TrainingStep
from keepstep.loop._updates import Updates


class _Block(NamedTuple):
    """What exists only inside the `with` block."""

    framework: Framework
    host: LoopHost
    session: Session
    updates: Updates
    state: LoopState
    # It is None without ExactResume.
    resume: PlainLoop | None


class Guarded:
    """A context manager that guards an already wrapped model. Takes the options of `KeepStep`.

    `optimizer` may be a list of several. With an `accelerator` or a `fabric`, `backward` takes the place of
    theirs, and their checkpoints keep keepstep's state.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        *,
        accelerator: Any = None,
        fabric: Any = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"Guarded takes the wrapped model, not a {type(model).__name__}.")
        if accelerator is not None and fabric is not None:
            raise ConfigurationError("Guarded takes accelerator= or fabric=, and not both.")
        self._model = model
        self._optimizers = _listed(optimizer, model)
        self._accelerator = accelerator
        self._fabric = fabric
        self._options = KeepStepOptions(**options)
        self._block: _Block | None = None
        self._cleanup = ExitStack()
        # The latest closure of each of the user's functions, for as long as a replay may run it again.
        self._kept_closures: WeakSet[Closure] = WeakSet()
        self._variants_with_outputs: set[Hashable] = set()
        self._is_in_batch = False

    def __enter__(self) -> "Guarded":
        framework = self._find_framework()
        host = LoopHost(framework)
        with ExitStack() as cleanup:
            session = Session(host, [self._options])
            cleanup.callback(session.close)
            session.emit(Event.MODEL_READY, Event.ENGINE_READY)
            has_several = len(framework.optimizers) > 1
            spec = LoopSpec(is_training=True, acts_after_backward=False, keeps_opening_gradients=has_several)
            cleanup.enter_context(session.loop(spec))
            resume = None
            if session.needs.position:
                counts_steps = framework.deepspeed is not None and not framework.steps_in_backward
                resume = PlainLoop(session.epoch, counts_steps, cleanup)
            updates = Updates(framework, session, partial(_note_step, resume), cleanup)
            state = LoopState(session, host.position, resume, host.spec.world_size)
            framework.install(cleanup, state)
            self._block = _Block(framework, host, session, updates, state, resume)
            self._cleanup = cleanup.pop_all()
        return self

    def _find_framework(self) -> Framework:
        model = self._model
        optimizers = self._optimizers
        if self._accelerator is not None:
            return Accelerated(model, optimizers, self._accelerator)
        if self._fabric is not None:
            return WithFabric(model, optimizers, self._fabric)
        if fabric_module_in(model) is not None:
            return SetUp(model, optimizers)
        if Prepared.applies_to(model, optimizers):
            return Prepared(model, optimizers)
        return Framework(model, optimizers)

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None:
            self._cleanup.callback(self._end_batch)
        try:
            self._cleanup.__exit__(*exception)
        finally:
            self._block = None

    def backward(
        self,
        compute_loss: Callable[[Any], Any],
        batch: Any,
        *,
        accumulate: bool | None = None,
        optimizer: Any = None,
        divide_by: float = 1,
    ) -> Any:
        """Runs `compute_loss` and its backward pass, on the batch or on microbatches of it. Collective.

        It returns what `compute_loss` does, detached: the loss, or `(loss, outputs)`, or a mapping with a
        "loss". Under Lockstep the loss may be None. `compute_loss` may run again during a later batch of the
        step, with the outer variables that it first saw.

        Pass `accumulate=True` if another batch follows before the optimizer steps, unless DeepSpeed,
        accelerate or Fabric knows that. `optimizer` is the one that the batch is for, if several step at
        different times. The gradient is that of the loss over `divide_by`.
        """
        block = self._entered()
        _require_positive("divide_by", divide_by)
        if accumulate is not None:
            accumulate = bool(accumulate)
        window = block.updates.before_batch(optimizer)
        with block.framework.batch(accumulate) as turn:
            turn = turn._replace(optimizer=window, divisor=divide_by)
            step = TrainingStep(
                compute_loss, batch, turn, block.framework, block.session, self._variants_with_outputs
            )
            self._begin_batch(step, turn)
            result = block.session.train(step)
        block.updates.after_batch(turn, optimizer)
        return step.returned(result)

    def step(self, optimizer: Any = None, *, max_grad_norm: float | None = None) -> Tensor | None:
        """Steps the optimizer and clears the gradients, unless no rank has had a loss since the last step.

        Of several optimizers it steps the given one, or else all. With `max_grad_norm` it clips the gradients
        first, and returns their norm if it has one.
        """
        if max_grad_norm is not None:
            _require_positive("max_grad_norm", max_grad_norm)
        norm = self._entered().updates.step(optimizer, max_grad_norm)
        self._end_batch()
        return norm

    def evaluate(self, compute: Callable[[Any], Any], batch: Any) -> Any:
        """Runs `compute` with no gradients, on the batch or on microbatches of it. Collective."""
        block = self._entered()
        session = block.session
        with torch.no_grad():
            outputs = session.evaluate(EvaluationStep(compute, batch, StepSpec(), block.framework)).outputs
        # Otherwise the ranks need not evaluate together.
        if session.needs.steps:
            session.emit(Event.BETWEEN_STEPS)
        return outputs

    def batches(
        self, loader: Iterable[Any], *, epoch: int | None = None, done_when_saved: bool = False
    ) -> Iterator[Any]:
        """One epoch of the loader. After `load_state_dict`, the rest of the epoch in which it was saved.

        That takes the `epoch`'s number, which shows whether the script goes on in the saved epoch. Calling
        `set_epoch` on a DistributedSampler that shuffles, inside the `with` block, gives it too.
        `done_when_saved` declares that at each `state_dict` the loop is done with all that it has fetched,
        and that it does not rely on indices that count from the resume.
        """
        block = self._entered()
        block.host.loaders = [loader]
        if block.resume is None:
            return iter(loader)
        if epoch is not None:
            epoch = operator.index(epoch)  # A bookmark cannot hold one of NumPy's integers.
        return block.resume.batches(loader, epoch, done_when_saved)

    def state_dict(self) -> dict[str, Any]:
        """Returns the remedies in use, regrown tables, and each rank's random state and place. Collective."""
        return self._entered().state.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before the first batch. It restores the random state at once. Collective."""
        self._entered().state.load(state, is_asked_for=True)

    def _begin_batch(self, step: TrainingStep, turn: Turn) -> None:
        block = self._entered()
        deepspeed = block.framework.deepspeed
        if block.resume and deepspeed is not None:
            block.resume.before_backward(deepspeed.is_gradient_accumulation_boundary())
        elif block.resume:
            block.resume.before_backward(turn.closes_window)
        # Only now is the last batch's optimizer step sure to be over.
        self._end_batch()
        for closure in list(self._kept_closures):
            closure.give_way_to(step.closure)
            if closure.has_code_of(step.closure):
                self._kept_closures.remove(closure)
        self._kept_closures.add(step.closure)
        block.host.position.batches += 1
        block.host.position.has_trained = True
        self._is_in_batch = True

    def _end_batch(self) -> None:
        if self._is_in_batch:
            self._is_in_batch = False
            self._session.emit(Event.BATCH_ENDED, Event.BETWEEN_STEPS)

    @property
    def _session(self) -> Session:
        return self._entered().session

    def _entered(self) -> _Block:
        if self._block is None:
            raise ConfigurationError("Call it inside `with Guarded(model) as guarded:`.")
        return self._block


def _listed(optimizer: Any, model: nn.Module) -> Sequence[Any]:
    if optimizer is None:
        return []
    if not isinstance(optimizer, list | tuple):
        return [optimizer]
    for each in optimizer:
        if not hasattr(each, "step"):
            raise ConfigurationError(f"Guarded takes a list of optimizers, and not of {type(each).__name__}.")
    if len(set(map(id, optimizer))) < len(optimizer):
        raise ConfigurationError("An optimizer is in the list twice, and would step twice.")
    if len(optimizer) > 1 and deepspeed_in(model) is not None:
        raise ConfigurationError("A DeepSpeed engine has one optimizer. Nest a Guarded for each engine.")
    return list(optimizer)


def _require_positive(name: str, value: object) -> None:
    if not (isinstance(value, Real) and float(value) > 0):
        raise ConfigurationError(f"{name} takes a number above 0, not {value!r}.")


def _note_step(resume: PlainLoop | None) -> None:
    if resume:
        resume.after_step()
