"""Lightning's training step. Only its closure spans forward and backward, and not the optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from keepstep._patching import wrapped
from keepstep._suite import Stage
from keepstep.guards.auto_microbatch import optimizer_step
from keepstep.lockstep.passes import Passes
from keepstep.stepping.merging import Outcome, merged
from keepstep.stepping.tasks import IDLE, Pass, Task
from keepstep.stepping.traces import Traces
from keepstep_lightning._loops import logs
from keepstep_lightning._loops.data import TrainingBatches


class _NothingToApply(Exception):
    """Leaves `optimizer.step` from its closure."""


class Training:
    def __init__(self, trainer: Any, stage: Stage, pads: bool) -> None:
        self._trainer, self._stage, self._rules = trainer, stage, stage.stepper.rules
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._batches = TrainingBatches(trainer, stage) if pads else None
        self._nothing = torch.zeros((), device=stage.team.device)
        self._returned_none = False
        self._ends_with_backward = not any(map(any, stage.team.exchange([_acts_after_backward(trainer)])))
        patch = stage.cleanup.enter_context
        patch(wrapped(self._loop, "_make_closure", self._make_closure))
        patch(wrapped(trainer.strategy, "optimizer_step", self._optimizer_step))
        if isinstance(self._rules, Passes):
            patch(wrapped(trainer.strategy, "training_step", self._training_step))
            patch(wrapped(trainer.precision_plugin, "backward", self._backward))

    def _training_step(self, step: Callable[..., Any], *args: Any) -> Any:
        output = step(*args)
        self._returned_none = output is None
        return self._nothing if output is None else output  # Lightning refuses None from several ranks

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        self._rules.backward_ended()  # before on_after_backward looks at the gradients

    def _optimizer_step(
        self, step: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def checked_closure() -> Any:
            loss = closure()
            if self._stage.stepper.closes_window and not self._rules.has_gradient:
                raise _NothingToApply
            # Given None, precision plugins would skip the step on this rank alone.
            return self._nothing if loss is None and isinstance(self._rules, Passes) else loss

        try:
            with optimizer_step():
                return step(optimizer, checked_closure, *args, **kwargs)
        except _NothingToApply:
            self._stage.engine.skip_step()
            return None

    def _make_closure(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_index: int) -> Any:
        closure = make(kwargs, optimizer, batch_index)
        closure.closure = partial(self._train, kwargs, closure._zero_grad_fn, closure._backward_fn, optimizer)
        return closure

    def _train(self, kwargs: Any, zero_grad: Any, backward: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        trainer, stage = self._trainer, self._stage
        stage.splitter.loader_size = getattr(trainer.train_dataloader, "batch_size", None)
        batch = IDLE if self._batches and self._batches.is_idle else kwargs["batch"]
        run = torch.enable_grad()(partial(self._run, kwargs, backward))
        task = Task(batch, run, self._finish, stage.sizes["train"], stage.splitter)
        task.ends_with_backward = self._ends_with_backward
        if zero_grad:
            zero_grad()
            task.before_replay = optimizer.zero_grad  # DeepSpeed's windows may start elsewhere
        closes = not trainer.fit_loop._should_accumulate()
        result, entries = stage.stepper.train(task, opens=zero_grad is not None, closes=closes)
        logs.release(trainer, entries, stage)
        return result

    def _run(self, kwargs: Any, backward: Any, step: Pass) -> Any:
        with logs.held(self._trainer) as entries:
            result = None if step.batch is IDLE else self._loop._training_step(kwargs | {"batch": step.batch})
            if result is None or self._returned_none:
                result = self._loop.output_result_cls(None)
            target = self._rules.backward_target(result.closure_loss, step.share)
            if backward and target is not None:
                backward(target)
        result.closure_loss = result.loss  # lets go of the graph
        return result, [] if self._rules.is_discarded else entries

    def _finish(self, outcomes: list[Outcome], traces: Traces) -> Any:
        results = [outcome._replace(value=outcome.value[0]) for outcome in outcomes]
        result = results[-1].value
        if len(results) > 1:
            loss = merged([each._replace(value=each.value.loss) for each in results])
            result.extra = merged([each._replace(value=each.value.extra) for each in results])
            result.closure_loss = result.loss = loss
        entries = [outcome._replace(value=outcome.value[1]) for outcome in outcomes]
        return result, logs.merge(entries, traces, self._stage.splitter.loader_size)


def _acts_after_backward(trainer: Any) -> bool:
    """Whether any code of the user's could still fail then."""
    owners = [trainer.lightning_module, *trainer.callbacks]
    packages = {getattr(owner.on_after_backward, "__module__", "").partition(".")[0] for owner in owners}
    return not packages <= {"lightning", "pytorch_lightning", "keepstep_lightning"}
