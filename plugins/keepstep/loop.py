"""keepstep in a plain PyTorch loop."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from keepstep import ConfigurationError
from keepstep._config import KeepStepOptions
from keepstep._session import (
    Advice,
    Backward,
    Closure,
    Event,
    Host,
    HostSpec,
    LoopSpec,
    Microbatch,
    OuterState,
    PlainLoop,
    Result,
    Session,
    Step,
    StepSpec,
    Whereabouts,
    entry_as_text,
    entry_from_text,
    is_deepspeed,
    is_distributed,
    unwrapped,
    warn,
)

__all__ = ["Guarded"]

# It marks the item of a stored state's "bookmarks" that holds all else. No bookmark begins like this.
_REST = "entry:"
_ADVICE = Advice(
    option="Guarded(model, optimizer, {option})",
    accumulation="Pass accumulate=True for each batch of a step but the last, also in a short step.",
)


class _LoopHost(Host):
    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        world_size = 1
        if is_distributed(model):
            world_size = dist.get_world_size()
        super().__init__(unwrapped(model), HostSpec(world_size, advice=_ADVICE))
        self.batches = 0
        self.loaders: list[object] = []
        # The count of batches in the latest state that was taken or loaded.
        self.saved_at: int | None = None
        self._wrapped = model
        self._optimizer = optimizer

    def wrapped(self) -> nn.Module:
        return self._wrapped

    def optimizers(self) -> list[Optimizer]:
        if self._optimizer is None:
            return []
        return [self._optimizer]

    def device(self) -> torch.device:
        for parameter in self._wrapped.parameters():
            if parameter.device.type != "cpu":
                return parameter.device
        # Offloaded parameters lie on the CPU, although the model computes on the device.
        if is_distributed(self._wrapped) and "nccl" in dist.get_backend():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def step_count(self) -> int:
        return self.batches

    def train_loaders(self) -> list[object]:
        return self.loaders

    def whereabouts(self) -> Whereabouts:
        if self.saved_at is None:
            return Whereabouts()
        return Whereabouts(checkpoint=f"the state_dict() of step {self.saved_at}")


class _FunctionStep(Step):
    """A batch with the user's function, which may read any variable of the loop around it."""

    def __init__(self, compute: Callable[[Any], object], batch: object, spec: StepSpec) -> None:
        self.closure = Closure(compute)
        variant = getattr(compute, "__code__", None)
        super().__init__(batch, spec._replace(variant=variant, other_modules=self.closure.modules))

    def outer_state(self) -> OuterState:
        return self.closure.save(self.batch)

    def reaches(self) -> list[object]:
        return self.closure.reaches()


class _EvaluationStep(_FunctionStep):
    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        return Result(outputs=self.closure.call(microbatch.batch))


class _TrainingStep(_FunctionStep):
    def __init__(
        self,
        compute: Callable[[Any], object],
        batch: object,
        spec: StepSpec,
        session: Session,
        model: nn.Module,
    ) -> None:
        super().__init__(compute, batch, spec)
        self._session = session
        self._model = model

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        self._session.emit(Event.BEFORE_FORWARD)
        loss = self.closure.call(microbatch.batch)
        if backward:
            backward(loss, self._backward)
        self._session.emit(Event.AFTER_BACKWARD)
        return Result(loss)

    def _backward(self, loss: Tensor) -> None:
        if is_deepspeed(self._model):
            engine: Any = self._model
            engine.backward(loss)
        else:
            loss.backward()


def _stored(entry: dict[str, Any]) -> dict[str, list[str]]:
    """Puts all of the session's state under the one key that the states of all releases have.

    torch.distributed.checkpoint would skip any other key on loading, or fail on files that lack it.
    """
    items = list(entry.pop("bookmarks", ()))
    if entry.keys() - {"version"}:
        items.append(_REST + entry_as_text(entry))
    if not items:
        return {}
    return {"bookmarks": items}


def _entry_in(state: dict[str, Any]) -> dict[str, object]:
    """Undoes `_stored`."""
    entry: dict[str, object] = {"version": 1}
    items = state.get("bookmarks")
    if isinstance(items, list) and items and str(items[-1]).startswith(_REST):
        rest = entry_from_text(items[-1].removeprefix(_REST))
        items = items[:-1]
        if isinstance(rest, dict):
            entry = rest
        else:
            warn("The state's remedies and tables are damaged. Resuming without them.")
    if items:
        entry["bookmarks"] = items
    return entry


class Guarded:
    """A context manager that guards an already wrapped model. Takes the options of `KeepStep`."""

    def __init__(self, model: nn.Module, optimizer: Any = None, **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"Guarded takes the wrapped model, not a {type(model).__name__}.")
        self._model = model
        self._optimizer = optimizer
        self._options = KeepStepOptions(**options)
        # It is set inside the `with` block.
        self._session: Session | None = None
        self._cleanup = ExitStack()
        # The latest closure of each of the user's functions, for as long as a replay may run it again.
        self._kept_closures: WeakSet[Closure] = WeakSet()
        self._is_in_batch = False

    def __enter__(self) -> "Guarded":
        self._host = _LoopHost(self._model, self._optimizer)
        self._resume: PlainLoop | None = None
        with ExitStack() as cleanup:
            session = Session(self._host, [self._options])
            cleanup.callback(session.close)
            session.emit(Event.MODEL_READY, Event.ENGINE_READY)
            cleanup.enter_context(session.loop(LoopSpec(is_training=True, acts_after_backward=False)))
            if session.needs.position:
                self._resume = PlainLoop(session.epoch, is_deepspeed(self._model), cleanup)
            self._session = session
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None:
            self._cleanup.callback(self._end_batch)
        try:
            self._cleanup.__exit__(*exception)
        finally:
            self._session = None

    def backward(
        self, compute_loss: Callable[[Any], Tensor | None], batch: Any, *, accumulate: bool = False
    ) -> Tensor | None:
        """Runs `compute_loss` and its backward pass, on the batch or on microbatches of it. Collective.

        Pass `accumulate=True` if another batch follows before the optimizer steps. DeepSpeed needs no
        telling. Under Lockstep `compute_loss` may return None. Returns the loss, detached.
        It may run again during a later batch of the step, with the outer variables that it first saw.
        """
        session = self._entered()
        spec = StepSpec(closes_window=not accumulate, skips_sync=accumulate)
        step = _TrainingStep(compute_loss, batch, spec, session, self._model)
        self._note_batch(accumulate)
        # Only now is the last batch's optimizer step sure to be over.
        self._end_batch()
        for closure in list(self._kept_closures):
            closure.give_way_to(step.closure)
            if closure.has_code_of(step.closure):
                self._kept_closures.remove(closure)
        self._kept_closures.add(step.closure)
        self._host.batches += 1
        self._is_in_batch = True
        return session.train(step).loss

    def step(self) -> None:
        """Steps the optimizer and clears the gradients, unless no rank has had a loss since the last step."""
        # DeepSpeed's engine steps its own optimizer, and clears the gradients by itself.
        has_own_step = is_deepspeed(self._model)
        if self._optimizer is None and not has_own_step:
            raise ConfigurationError("step() needs Guarded(model, optimizer).")
        with self._entered().update(clears_gradients=not has_own_step) as update:
            if update.is_allowed():
                self._step_optimizer(has_own_step)
        if self._resume:
            self._resume.after_step()
        self._end_batch()

    def _step_optimizer(self, has_own_step: bool) -> None:
        if has_own_step:
            engine: Any = self._model
            engine.step()
        else:
            self._optimizer.step()
            self._optimizer.zero_grad()

    def evaluate(self, compute: Callable[[Any], Any], batch: Any) -> Any:
        """Runs `compute` with no gradients, on the batch or on microbatches of it. Collective."""
        session = self._entered()
        with torch.no_grad():
            outputs = session.evaluate(_EvaluationStep(compute, batch, StepSpec())).outputs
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
        self._entered()
        self._host.loaders = [loader]
        if self._resume is None:
            return iter(loader)
        if epoch is not None:
            epoch = operator.index(epoch)  # A bookmark cannot hold one of NumPy's integers.
        return self._resume.batches(loader, epoch, done_when_saved)

    def state_dict(self) -> dict[str, Any]:
        """Returns the remedies in use, regrown tables, and each rank's random state and place. Collective."""
        session = self._entered()
        session.emit(Event.BEFORE_SAVING)
        self._host.saved_at = self._host.batches
        if self._resume:
            self._resume.before_save()
        return {"batches": self._host.batches, **_stored(session.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before the first batch. It restores the random state at once. Collective."""
        session = self._entered()
        if not (isinstance(state, dict) and isinstance(state.get("batches"), int)):
            raise ConfigurationError(f"load_state_dict takes what state_dict() returned, not {state!r:.80}.")
        self._host.batches = state["batches"]
        self._host.saved_at = state["batches"]
        session.load_state_dict(_entry_in(state))
        if self._resume:
            self._resume.after_load()

    def _note_batch(self, accumulate: bool) -> None:
        if self._resume is None:
            return
        model: Any = self._model
        if is_deepspeed(model):
            self._resume.before_backward(model.is_gradient_accumulation_boundary())
        else:
            self._resume.before_backward(not accumulate)

    def _end_batch(self) -> None:
        if self._is_in_batch:
            self._is_in_batch = False
            self._entered().emit(Event.BATCH_ENDED, Event.BETWEEN_STEPS)

    def _entered(self) -> Session:
        if self._session is None:
            raise ConfigurationError("Call it inside `with Guarded(model) as guarded:`.")
        return self._session
