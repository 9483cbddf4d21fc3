"""keepstep in a plain PyTorch loop."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keepstep._engines.choice import is_deepspeed, is_distributed
from keepstep._errors import ConfigurationError
from keepstep._guards.auto_microbatch import optimizer_step
from keepstep._guards.registry import GUARDS
from keepstep._settings import KeepStepSettings, winning_requests
from keepstep._step.merging import merged
from keepstep._step.rules import Rules
from keepstep._step.tasks import Pass, Task
from keepstep._suite import Run, Stage, Suite
from keepstep._tree import unwrapped

__all__ = ["Guarded"]

_UNANNOUNCED = "earlier gradients were waiting. Pass accumulate=True for each batch but the last of a step."


class Guarded:
    """A context manager that guards an already wrapped model. Takes the options of `KeepStep`.

    with Guarded(model, optimizer) as guarded:
        for batch in loader:
            guarded.backward(compute_loss, batch)
            guarded.step()
    """

    def __init__(self, model: nn.Module, optimizer: Any = None, **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"Guarded takes the wrapped model, not a {type(model).__name__}.")
        self._requests = winning_requests([KeepStepSettings(**options)])
        self._model, self._optimizer = model, optimizer
        self._suite: Suite | None = None
        self._stage: Stage | None = None
        self._cleanup = ExitStack()
        self._batches = 0
        self._is_accumulating = self._has_stepped = self._is_in_batch = False

    def __enter__(self) -> "Guarded":
        model, optimizers = self._model, [] if self._optimizer is None else [self._optimizer]
        with ExitStack() as cleanup:
            world = dist.get_world_size() if is_distributed(model) else 1
            run = Run(unwrapped(model), lambda: model, lambda: optimizers, world, lambda: self._batches)
            suite = Suite(run, self._requests, GUARDS)
            cleanup.callback(suite.close)
            suite.model_ready()
            suite.engine_ready()
            if isinstance(self._optimizer, torch.optim.Optimizer):
                cleanup.enter_context(self._optimizer.register_step_post_hook(self._on_step))
            cleanup.enter_context(suite.connect(_device_of(model), patience=120))
            self._stage = cleanup.enter_context(suite.stage(training=True))
            if self._stage:
                self._stage.hold_sigterm()
            self._suite, self._cleanup = suite, cleanup.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None:
            self._cleanup.callback(self._end_batch)
        try:
            self._cleanup.__exit__(*exception)
        finally:
            self._suite = self._stage = None

    def backward(
        self, compute_loss: Callable[[Any], Tensor | None], batch: Any, *, accumulate: bool = False
    ) -> Tensor | None:
        """Runs `compute_loss` and its backward pass, on the batch or on parts of it. Collective.

        Pass `accumulate=True` if another batch follows before the optimizer steps. DeepSpeed needs no
        telling. Under Lockstep `compute_loss` may return None. Returns the loss, detached.
        """
        suite, stage = self._entered(), self._stage
        rules = stage.stepper.rules if stage else Rules()
        self._end_batch()  # only now is the last one's optimizer step sure to be over
        self._batches, self._is_in_batch = self._batches + 1, True

        def run(step: Pass) -> Tensor | None:
            suite.before_forward()
            loss = compute_loss(step.batch)
            if (target := rules.backward_target(loss, step.share)) is not None:
                self._backward(target)
            suite.after_backward()
            return None if loss is None else loss.detach()

        if stage is None or not stage.runs_steps:
            return run(Pass(batch, 1.0, True))
        opens, counts_itself = not self._is_accumulating, stage.engine.closes_window() is not None
        is_unannounced = opens and not (self._has_stepped or counts_itself) and _has_gradients(self._model)
        self._is_accumulating, self._has_stepped = accumulate, False
        task = Task(batch, run, _merge, stage.sizes["train"], stage.splitter)
        with stage.engine.accumulating() if accumulate and not counts_itself else nullcontext():
            reason = _UNANNOUNCED if is_unannounced else None
            result: Tensor | None = stage.stepper.train(
                task, opens=opens, closes=not accumulate, lost_gradients=reason
            )
        return result

    def step(self) -> None:
        """Steps the optimizer and clears the gradients, unless no rank has had a loss since the last step."""
        stage, optimizer = self._stage, self._optimizer
        self._entered()
        if optimizer is None:
            raise ConfigurationError(
                "step() needs Guarded(model, optimizer). For DeepSpeed, give the engine twice."
            )
        if stage and stage.stepper.closes_window and not stage.stepper.rules.has_gradient:
            stage.engine.skip_step()
        else:
            with optimizer_step():
                optimizer.step()
            if optimizer is not self._model:
                optimizer.zero_grad()
        self._end_batch()

    def evaluate(self, compute: Callable[[Any], Any], batch: Any) -> Any:
        """Runs `compute` with no gradients, on the batch or on parts of it. Collective."""
        self._entered()
        with torch.no_grad():
            if (stage := self._stage) is None or not stage.runs_steps:
                return compute(batch)
            task = Task(batch, lambda step: compute(step.batch), _merge, stage.sizes["eval"], stage.splitter)
            result = stage.stepper.evaluate(task)
        stage.deliver_signals()
        return result

    def _end_batch(self) -> None:
        if self._is_in_batch:
            self._is_in_batch = False
            self._entered().batch_ended()
            if self._stage:
                self._stage.deliver_signals()

    def _entered(self) -> Suite:
        if self._suite is None:
            raise ConfigurationError("Call it inside `with Guarded(model) as guarded:`.")
        return self._suite

    def _on_step(self, *_: object) -> None:
        self._has_stepped = True

    def _backward(self, loss: Tensor) -> None:
        model: Any = self._model
        if is_deepspeed(model):
            model.backward(loss)
        else:
            loss.backward()


def _has_gradients(model: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in model.parameters())


def _merge(outcomes: Any, _: object) -> Any:
    return merged(outcomes)


def _device_of(model: nn.Module) -> torch.device:
    """Where the model computes. Offloaded parameters lie on the CPU all the same."""
    devices = [parameter.device for parameter in model.parameters() if parameter.device.type != "cpu"]
    if not devices and is_distributed(model) and "nccl" in dist.get_backend():
        return torch.device("cuda", torch.cuda.current_device())
    return devices[0] if devices else torch.device("cpu")
