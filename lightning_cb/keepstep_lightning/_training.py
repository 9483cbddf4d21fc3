"""Runs Lightning's training batches as Steps, and gates the optimizer.

Lightning packs forward, zero_grad and backward, in that order, into a closure. While gradients accumulate it
calls the closure itself. For a window's last batch it hands the closure to `optimizer.step`. So the closure
is the one place that spans a whole pass without the update, and it is where a batch can be redone.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from keepstep._patching import wrapped
from keepstep._session import (
    NO_BATCH,
    Backward,
    Logged,
    LossObserver,
    Microbatch,
    Result,
    Session,
    Step,
    Update,
    ZeroGrad,
)
from keepstep_lightning import _logs
from keepstep_lightning._data import PaddedTrainingFetcher, TrainingData
from keepstep_lightning._host import is_hooked, is_users, reached_through_lightning, step_spec
from keepstep_lightning._upstream import module_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult

# Besides the step, a pass runs these hooks of each callback.
_HOOKS_IN_A_PASS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")


class _NothingToApply(Exception):
    """Unwinds `optimizer.step` from inside its closure, which has no other way to call the update off."""


class _ClosureParts(NamedTuple):
    """What a step needs of Lightning's closure. The closure itself would keep the batch on the device."""

    optimizer: Optimizer
    # Only a window's first batch has it. It calls the user's hooks too.
    zero_grad: Callable[[], None] | None
    # Both functions are None while StochasticWeightAveraging runs its last epoch, for BatchNorm.
    backward: Callable[[Tensor], None] | None


class Training:
    """Wraps the fit loop's automatic optimization, while one loop of the session runs."""

    def __init__(self, trainer: "Trainer", session: Session) -> None:
        self.trainer = trainer
        self.loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self.has_zero_grad_hooks = is_hooked(trainer, "on_before_zero_grad")
        self.has_own_backward = is_users(trainer.lightning_module.backward)
        # A step sets it for the length of a training pass.
        self.current_backward: Backward | None = None
        self._session = session
        self._padded_fetcher: PaddedTrainingFetcher | None = None
        # Lightning is shown this tensor wherever a None would make one rank leave its peers.
        self._placeholder_loss = torch.zeros((), device=trainer.strategy.root_device)
        self._has_returned_none = False
        self._warnings = module_of(self.loop).WarningCache()

    def install(self, data: TrainingData, patches: ExitStack) -> None:
        trainer = self.trainer
        needs = self._session.needs
        if needs.padding:
            self._padded_fetcher = PaddedTrainingFetcher(trainer, data, patches)
        patches.enter_context(wrapped(self.loop, "_make_closure", self._make_closure))
        patches.enter_context(wrapped(trainer.strategy, "optimizer_step", self._optimizer_step))
        patches.enter_context(wrapped(trainer.precision_plugin, "backward", self._backward))
        # Otherwise Lightning's own rules hold for a step that returns None.
        if needs.backward_without_loss:
            patches.enter_context(wrapped(trainer.strategy, "training_step", self._hide_none))

    def run_forward(self, arguments: OrderedDict[str, object]) -> tuple[Tensor | None, dict[str, object]]:
        """Runs the user's step. Returns the loss, divided by the window's length, and the outputs."""
        result = self.loop._training_step(arguments)
        if result.closure_loss is not None and not self._has_returned_none:
            return result.closure_loss, result.asdict()
        # A closure with no loss and nothing else to do only warns of the None, in Lightning's own words.
        empty = module_of(self.loop).Closure(lambda: self.loop.output_result_cls(None))
        empty.warning_cache = self._warnings
        empty.closure()
        return None, result.extra

    def _make_closure(
        self,
        make: Callable[..., "Closure"],
        kwargs: OrderedDict[str, object],
        optimizer: Optimizer,
        batch_idx: int,
    ) -> "Closure":
        closure = make(kwargs, optimizer, batch_idx)
        parts = _ClosureParts(optimizer, closure._zero_grad_fn, closure._backward_fn)
        closure.closure = partial(self._train, kwargs, parts)  # type: ignore[method-assign]
        return closure

    def _train(
        self, arguments: OrderedDict[str, object], parts: _ClosureParts, *_: object, **__: object
    ) -> "ClosureResult":
        """This is the closure's new body. Like Lightning's, it ignores what an optimizer passes to it."""
        batch = arguments["batch"]
        if self._padded_fetcher is not None and self._padded_fetcher.is_padding:
            batch = NO_BATCH
        # An optimizer may call its closure under `no_grad`.
        with torch.enable_grad():
            step = _TrainingStep(batch, self, arguments, parts)
            result = self._session.train(step)
        _logs.release(self.trainer, [*result.logged, *step.logged_by_zero_grad])
        outputs = {}
        if result.outputs:
            outputs = dict(result.outputs)
        loss = outputs.pop("loss", None)
        return self.loop.output_result_cls(loss, extra=outputs)

    def _hide_none(self, training_step: Callable[..., object], *args: object) -> object:
        """Lightning raises if a step returns None in a job with several ranks."""
        output = training_step(*args)
        self._has_returned_none = output is None
        if output is None:
            return self._placeholder_loss
        return output

    def _backward(self, backward: Callable[..., None], *args: object, **kwargs: object) -> None:
        """Completes the gradients before `on_after_backward`, which Lightning calls next, looks at them."""
        backward(*args, **kwargs)
        if self.current_backward is not None:
            self.current_backward.end()

    def _optimizer_step(
        self,
        step: Callable[..., object],
        optimizer: Optimizer,
        closure: Callable[..., object],
        *args: object,
        **kwargs: object,
    ) -> object:
        with self._session.update() as update, suppress(_NothingToApply):
            return step(optimizer, partial(self._run_and_gate, update, closure), *args, **kwargs)
        return None

    def _run_and_gate(
        self, update: Update, closure: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Runs the window's last batch inside `optimizer.step`, and decides whether the update follows."""
        loss = closure(*args, **kwargs)
        is_allowed = update.is_allowed()
        if not self._session.needs.backward_without_loss:
            # Lightning's own rules for a closure that returns None hold here.
            if is_allowed:
                return loss
            return None
        if not is_allowed:
            raise _NothingToApply
        if loss is None:
            # Given None, this rank alone would skip the update under AMP, and would raise under DeepSpeed.
            return self._placeholder_loss
        return loss


class _TrainingStep(Step):
    """One training batch. `arguments` are those of the user's `training_step`, in their order."""

    def __init__(
        self, batch: object, training: Training, arguments: OrderedDict[str, object], parts: _ClosureParts
    ) -> None:
        trainer = training.trainer
        if parts.zero_grad is None:
            zero_grad = ZeroGrad.ELSEWHERE
        elif training.has_zero_grad_hooks:
            zero_grad = ZeroGrad.AFTER_FORWARD_WITH_HOOKS
        else:
            zero_grad = ZeroGrad.AFTER_FORWARD
        spec = step_spec(trainer, trainer.train_dataloader)._replace(
            closes_window=not trainer.fit_loop._should_accumulate(),
            zero_grad=zero_grad,
            has_own_backward=training.has_own_backward,
        )
        super().__init__(batch, spec)
        # `zero_grad` runs only once, so what its hooks log must outlast a failed attempt.
        self.logged_by_zero_grad: list[Logged] = []
        self._trainer = trainer
        self._training = training
        self._parts = parts
        # A step is kept until its window closes, and must not keep the batch on the device.
        self._arguments = arguments | {"batch": None}

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        loss = None
        outputs = None
        self._training.current_backward = backward
        try:
            with _logs.held_back(self._trainer) as logged:
                if microbatch.batch is not NO_BATCH:
                    loss, outputs = self._training.run_forward(self._arguments | {"batch": microbatch.batch})
                if backward is not None:
                    backward(loss, self._run_backward)
        finally:
            self._training.current_backward = None
        return Result(loss, outputs, logged)

    def _run_backward(self, loss: Tensor) -> None:
        if self._parts.backward is not None:
            self._parts.backward(loss)

    def zero_grad(self) -> None:
        assert self._parts.zero_grad is not None
        with _logs.held_back(self._trainer) as logged:
            self.logged_by_zero_grad = logged
            self._parts.zero_grad()

    def before_replay(self) -> None:
        """DeepSpeed's windows may start elsewhere than Lightning's, which clears gradients at this batch."""
        if self._parts.zero_grad is not None:
            self._parts.optimizer.zero_grad()

    def reaches(self) -> list[object]:
        return reached_through_lightning(self._trainer, _HOOKS_IN_A_PASS)

    def observed_by(self, observer: LossObserver) -> AbstractContextManager[object]:
        """Shows the observer the user's own loss, before Lightning divides it by the window's length."""

        def show_loss(training_step: Callable[..., object], *args: object) -> object:
            output = training_step(*args)
            if isinstance(output, Mapping):
                observer.returned(output.get("loss"))
            else:
                observer.returned(output)
            return output

        return wrapped(self._trainer.strategy, "training_step", show_loss)
