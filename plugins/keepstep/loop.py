"""keepstep in a plain PyTorch loop."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keepstep import ConfigurationError
from keepstep._config import KeepStepOptions
from keepstep._session import (
    Closure,
    ExactResume,
    Guard,
    Host,
    Logged,
    LoopResume,
    OuterState,
    Session,
    Step,
    Zero,
    is_distributed,
    unwrapped,
)

__all__ = ["Guarded"]


class _Loop(Host):
    accumulation_advice = "Pass accumulate=True for each batch of a step but the last, also in a short step."

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        super().__init__(unwrapped(model), dist.get_world_size() if is_distributed(model) else 1)
        self.batches, self._wrapped, self._optimizers = 0, model, [] if optimizer is None else [optimizer]
        self.loaders: list[Any] = []
        self.saved_at: int | None = None  # the count of batches in the latest state that was taken or loaded

    def wrapped(self) -> nn.Module:
        return self._wrapped

    def optimizers(self) -> list[Any]:
        return self._optimizers

    def step_count(self) -> int:
        return self.batches

    def train_loaders(self) -> list[Any]:
        return self.loaders

    def last_checkpoint(self) -> str:
        if self.saved_at is None:
            return ""
        return f"the state_dict() of step {self.saved_at}"

    def with_option(self, option: str) -> str:
        return f"Guarded(model, optimizer, {option})"

    def acts_after_backward(self) -> bool:
        return False

    def device(self) -> torch.device:
        """Where the model computes. Offloaded parameters lie on the CPU all the same."""
        devices = [p.device for p in self._wrapped.parameters() if p.device.type != "cpu"]
        if not devices and is_distributed(self._wrapped) and "nccl" in dist.get_backend():
            return torch.device("cuda", torch.cuda.current_device())
        return devices[0] if devices else torch.device("cpu")


class _Evaluation(Step):
    def __init__(self, session: Session, compute: Callable[[Any], Any], batch: Any) -> None:
        super().__init__(batch)
        self.session = session
        self.closure = Closure(compute)
        self.variant = getattr(compute, "__code__", None)
        session.include(self.closure.modules)

    def forward(self, batch: Any) -> tuple[Tensor | None, Any]:
        return None, self.closure.call(batch)

    def outer_state(self) -> OuterState:
        return self.closure.save(self.batch)

    def reaches(self) -> list[object]:
        return self.closure.reaches()


class _Training(_Evaluation):
    @contextmanager
    def around_pass(self) -> Iterator[list[Logged]]:
        self.session.notify(Guard.before_forward)
        yield []
        self.session.notify(Guard.after_backward)

    def forward(self, batch: Any) -> tuple[Tensor | None, Any]:
        return self.closure.call(batch), None

    def backward(self, loss: Tensor) -> None:
        model: Any = self.session.host.wrapped()
        return model.backward(loss) if Zero.is_unit(model) else loss.backward()  # type: ignore[no-any-return]


class Guarded:
    """A context manager that guards an already wrapped model. Takes the options of `KeepStep`."""

    def __init__(self, model: nn.Module, optimizer: Any = None, **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"Guarded takes the wrapped model, not a {type(model).__name__}.")
        self._model, self._optimizer, self._options = model, optimizer, KeepStepOptions(**options)
        self._session: Session | None = None
        self._kept_closures: WeakSet[Closure] = WeakSet()  # the last of each code, if it may run again
        self._cleanup, self._is_in_batch = ExitStack(), False

    def __enter__(self) -> "Guarded":
        self._host = _Loop(self._model, self._optimizer)
        self._resume: LoopResume | None = None
        with ExitStack() as cleanup:
            session = Session(self._host, [self._options])
            cleanup.callback(session.close)
            session.notify(Guard.model_ready)
            session.notify(Guard.engine_ready)
            cleanup.enter_context(session.start(is_training=True))
            if guard := session.find(ExactResume):
                self._resume = LoopResume(guard, engine_counts_steps=Zero.is_unit(self._model))
            self._session, self._cleanup = session, cleanup.pop_all()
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
        step = _Training(self._entered(), compute_loss, batch)
        self._note_batch(accumulate)
        step.closes_window, step.skips_sync = not accumulate, accumulate
        self._end_batch()  # only now is the last batch's optimizer step sure to be over
        for closure in list(self._kept_closures):
            closure.give_way_to(step.closure)
            if closure.has_code_of(step.closure):
                self._kept_closures.remove(closure)
        self._kept_closures.add(step.closure)
        self._host.batches, self._is_in_batch = self._host.batches + 1, True
        return step.session.train(step).loss

    def step(self) -> None:
        """Steps the optimizer and clears the gradients, unless no rank has had a loss since the last step."""
        optimizer: Any = self._model if Zero.is_unit(self._model) else self._optimizer
        if optimizer is None:
            raise ConfigurationError("step() needs Guarded(model, optimizer).")
        if (session := self._entered()).has_gradient:
            with session.optimizer_step(clears_gradients=optimizer is not self._model):
                optimizer.step()
                if optimizer is not self._model:
                    optimizer.zero_grad()
        else:
            session.skip_step()
        if self._resume:
            self._resume.after_step()
        self._end_batch()

    def evaluate(self, compute: Callable[[Any], Any], batch: Any) -> Any:
        """Runs `compute` with no gradients, on the batch or on microbatches of it. Collective."""
        session = self._entered()
        with torch.no_grad():
            outputs = session.evaluate(_Evaluation(session, compute, batch)).outputs
        if session.runs_steps:  # otherwise the ranks need not evaluate together
            session.deliver_signals()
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
        """Every rank's random state and place in the epoch. Collective."""
        self._entered().before_saving()
        state: dict[str, Any] = {"batches": self._host.batches}
        self._host.saved_at = self._host.batches
        if self._resume:
            self._resume.save(state)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before the first batch, on every rank. Restores the random state at once."""
        self._entered()
        if not (isinstance(state, dict) and isinstance(state.get("batches"), int)):
            raise ConfigurationError(f"load_state_dict takes what state_dict() returned, not {state!r:.80}.")
        self._host.batches = state["batches"]
        self._host.saved_at = state["batches"]
        if self._resume:
            self._resume.load(state)

    def _note_batch(self, accumulate: bool) -> None:
        if self._resume is None:
            return
        model: Any = self._model
        if Zero.is_unit(model):
            self._resume.before_backward(model.is_gradient_accumulation_boundary())
        else:
            self._resume.before_backward(not accumulate)

    def _end_batch(self) -> None:
        if self._is_in_batch:
            self._is_in_batch = False
            self._entered().notify(Guard.batch_ended)
            self._entered().deliver_signals()

    def _entered(self) -> Session:
        if self._session is None:
            raise ConfigurationError("Call it inside `with Guarded(model) as guarded:`.")
        return self._session
