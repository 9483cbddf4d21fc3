"""Lightning's training step. Only its closure spans forward and backward, and not the optimizer."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from keepstep._guards.auto_microbatch import optimizer_step
from keepstep._guards.lockstep.passes import Passes
from keepstep._patching import wrapped
from keepstep._step.merging import Outcome, merged
from keepstep._step.snapshot import Snapshot
from keepstep._step.stepper import Stepper
from keepstep._step.tasks import IDLE, Pass, Task
from keepstep._step.traces import Traces
from keepstep._suite import Stage
from keepstep_lightning._loops import logs, tuning
from keepstep_lightning._loops.data import TrainingBatches


class _NothingToApply(Exception):
    """Leaves `optimizer.step` from its closure."""


class _ZeroGrad:
    """Lightning clears the gradients between forward and backward, and tells the user's hook once a batch."""

    def __init__(self, zero_grad: Callable[[], None] | None, stepper: Stepper, is_hooked: bool) -> None:
        self.entries: list[logs.Entry] = []  # what the hook has logged, which outlasts a failed attempt
        self._zero_grad, self._stepper, self._is_hooked = zero_grad, stepper, is_hooked
        self._changes: Snapshot | None = None

    def after_forward(self, entries: list[logs.Entry]) -> None:
        if self._changes:  # a retry has put the buffers back, and an average of the weights may be among them
            self._changes.restore()
        if self._zero_grad is None:
            return
        count = len(entries)
        if self._is_hooked:
            self._changes = self._stepper.changes_made_by(self._zero_grad)
        else:
            self._zero_grad()
        self._zero_grad, self.entries, entries[count:] = None, entries[count:], []


class Training:
    def __init__(self, trainer: Any, stage: Stage, pads: bool) -> None:
        self._trainer, self._stage, self._rules = trainer, stage, stage.stepper.rules
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._batches = TrainingBatches(trainer, stage) if pads else None
        self._nothing = torch.zeros((), device=stage.coordinator.device)
        self._returned_none = False
        self._warning_cache = sys.modules[type(self._loop).__module__].WarningCache()
        self._hooks_zero_grad = _is_hooked(trainer, "on_before_zero_grad")
        acts_after_backward = _is_hooked(trainer, "on_after_backward")  # and so could still fail then
        self._ends_with_backward = not any(map(any, stage.coordinator.exchange([acts_after_backward])))
        # On one process Lightning has its own rules for a step that returns None, and they stay.
        self._stands_in = isinstance(self._rules, Passes) and not self._rules.is_alone
        patch = stage.cleanup.enter_context
        patch(wrapped(self._loop, "_make_closure", self._make_closure))
        patch(wrapped(trainer.strategy, "optimizer_step", self._optimizer_step))
        if self._stands_in:
            patch(wrapped(trainer.strategy, "training_step", self._training_step))
        if isinstance(self._rules, Passes):
            self._rules.accepts_none = not self._stands_in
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
        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if self._stage.stepper.closes_window and not self._rules.has_gradient:
                if self._stands_in:
                    raise _NothingToApply
                return None
            # Given None, precision plugins would skip the step on this rank alone.
            return self._nothing if loss is None and self._stands_in else loss

        try:
            with optimizer_step():
                return step(optimizer, checked_closure, *args, **kwargs)
        except _NothingToApply:
            self._stage.engine.skip_step()
            return None

    def _make_closure(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_index: int) -> Any:
        closure = make(kwargs, optimizer, batch_index)
        closure.closure = partial(self._train, kwargs, copy.copy(closure), optimizer)
        return closure

    def _train(self, kwargs: Any, closure: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        trainer, stage, opens = self._trainer, self._stage, closure._zero_grad_fn is not None
        stage.splitter.loader_size = getattr(trainer.train_dataloader, "batch_size", None)
        batch = IDLE if self._batches and self._batches.is_idle else kwargs["batch"]
        zero_grad = _ZeroGrad(closure._zero_grad_fn, stage.stepper, self._hooks_zero_grad)
        run = torch.enable_grad()(partial(self._run, kwargs, closure, zero_grad))
        task = Task(batch, run, self._finish, tuning.size_for(trainer, stage.sizes["train"]), stage.splitter)
        task.ends_with_backward = self._ends_with_backward
        if opens:
            task.before_replay = optimizer.zero_grad  # DeepSpeed's windows may start elsewhere
        closes = not trainer.fit_loop._should_accumulate()
        result, entries = stage.stepper.train(task, opens=opens, closes=closes)
        logs.release(trainer, [*entries, *zero_grad.entries], stage)
        return result

    def _run(self, kwargs: Any, closure: Any, zero_grad: _ZeroGrad, step: Pass) -> Any:
        with logs.held(self._trainer) as entries:
            result = None if step.batch is IDLE else self._loop._training_step(kwargs | {"batch": step.batch})
            if result is None or self._returned_none:
                result = self._loop.output_result_cls(None)
            if result.closure_loss is None and step.batch is not IDLE:
                self._warn_of_none(closure, result)
            zero_grad.after_forward(entries)
            target = self._rules.backward_target(result.closure_loss, step.share)
            if closure._backward_fn and target is not None:
                closure._backward_fn(target)
        result.closure_loss = result.loss  # lets go of the graph
        return result, [] if self._rules.is_discarded else entries

    def _warn_of_none(self, closure: Any, result: Any) -> None:
        """In Lightning's words, once a run: a closure with no backward and no zero_grad does only that."""
        notice = type(closure)(lambda: result)
        notice.warning_cache = self._warning_cache
        notice.closure()

    def _finish(self, outcomes: list[Outcome], traces: Traces) -> Any:
        results = [outcome._replace(value=outcome.value[0]) for outcome in outcomes]
        result = results[-1].value
        if len(results) > 1:
            loss = merged([each._replace(value=each.value.loss) for each in results])
            result.extra = merged([each._replace(value=each.value.extra) for each in results])
            result.closure_loss = result.loss = loss
        entries = [outcome._replace(value=outcome.value[1]) for outcome in outcomes]
        return result, logs.merge(entries, traces, self._stage.splitter.loader_size)


def _is_hooked(trainer: Any, hook: str) -> bool:
    """Whether any code of the user's runs in that hook."""
    owners = [trainer.lightning_module, *trainer.callbacks]
    packages = {getattr(getattr(owner, hook), "__module__", "").partition(".")[0] for owner in owners}
    return not packages <= {"lightning", "pytorch_lightning", "keepstep_lightning"}
