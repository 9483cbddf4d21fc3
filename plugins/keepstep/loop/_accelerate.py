"""A loop whose objects come from `accelerator.prepare`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from keepstep import ConfigurationError, UnsupportedError
from keepstep._patching import overridden, replaced, require, wrapped
from keepstep._session import is_distributed, warn
from keepstep.loop._accelerate_state import AcceleratorFiles
from keepstep.loop._framework import Framework, Turn, is_named, parameters_of
from keepstep.loop._state import LoopState

_LINE = "Guarded(model, optimizer, accelerator=accelerator)"
_SAY_WHERE = (
    "Say where the steps end, with guarded.backward(compute_loss, batch, accumulate=not is_last_of_step), or "
    "call optimizer.step() after every batch."
)


class _Syncs:
    """Notices `accelerator.accumulate`, and any other code that says whether a batch ends a step."""

    def __init__(self, gradient_state: Any) -> None:
        require(gradient_state, "_set_sync_gradients")
        self._state = gradient_state
        self._was_called = False
        self._left: bool = gradient_state.sync_gradients

    def watching(self) -> AbstractContextManager[None]:
        return wrapped(self._state, "_set_sync_gradients", self._set)

    def _set(self, original: Callable[[bool], None], /, *args: Any, **kwargs: Any) -> None:
        self._was_called = True
        original(*args, **kwargs)

    def have_been_set(self) -> bool:
        """Whether the loop has ever set the flag. It holds until it is set again, also for two backwards."""
        self._was_called |= bool(self._state.sync_gradients != self._left)
        return self._was_called

    def disregard(self) -> None:
        """Follows keepstep's own setting of the flag, which happens only while the loop has not set it."""
        self._was_called = False
        self._left = self._state.sync_gradients


class Accelerated(Framework):
    """It does what `accelerator.backward` does, and `accelerator.accumulate` too if the loop does not."""

    wraps_optimizers = True

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], accelerator: Any) -> None:
        super().__init__(model, optimizers)
        if not is_named(accelerator, "Accelerator"):
            raise ConfigurationError(
                f"accelerator= takes an Accelerator, not a {type(accelerator).__name__}."
            )
        self._accelerator = accelerator
        self._check_objects()
        self.steps_in_backward = self.deepspeed is not None
        self._syncs = _Syncs(accelerator.gradient_state)
        self._no_sync_depth = 0
        # Once the loop has said where a step ends, it does so for good.
        self._is_steered = False
        # Whether keepstep has counted the latest batch into a step of several, and whether that goes on.
        self._has_counted = False
        self._is_counting_on = False

    def _check_objects(self) -> None:
        accelerator = self._accelerator
        kind = accelerator.distributed_type
        if kind in ("XLA", "MEGATRON_LM"):
            raise UnsupportedError(f"{kind.value} runs the step and its collectives itself.")
        if accelerator.has_lomo_optimizer:
            raise UnsupportedError("An optimizer that steps during backward cannot be guarded.")
        is_bare = accelerator.num_processes > 1 and not is_distributed(self.model)
        if is_bare or (kind == "DEEPSPEED" and self.deepspeed is None):
            raise ConfigurationError(_unprepared("model"))
        # DeepSpeed's engine has the optimizer, so even a DummyOptim will do.
        if self.deepspeed is None and not all(map(_is_prepared_optimizer, self.optimizers)):
            raise ConfigurationError(_unprepared("optimizer"))

    def install(self, cleanup: ExitStack, state: LoopState) -> None:
        cleanup.enter_context(self._syncs.watching())
        cleanup.enter_context(wrapped(self._accelerator, "no_sync", self._no_sync))
        cleanup.enter_context(AcceleratorFiles(self._accelerator, state).following())

    @contextmanager
    def _no_sync(
        self, original: Callable[..., AbstractContextManager[object]], /, *args: object, **kwargs: object
    ) -> Iterator[None]:
        self._no_sync_depth += 1
        try:
            with original(*args, **kwargs):
                yield
        finally:
            self._no_sync_depth -= 1

    def check_steps(self) -> None:
        config = self._accelerator.parallelism_config
        if config is not None and config.cp_size * getattr(config, "sp_size", 1) > 1:
            raise UnsupportedError("context and sequence parallelism split samples across ranks.")

    def gathers(self) -> list[tuple[object, str]]:
        if self._accelerator.num_processes == 1:
            return []
        return [(self._accelerator, name) for name in ("gather", "gather_for_metrics", "reduce")]

    @contextmanager
    def batch(self, accumulate: bool | None) -> Iterator[Turn]:
        accelerator = self._accelerator
        if not self.optimizers and self.deepspeed is None:
            raise ConfigurationError(f"Training under accelerate needs the optimizer: {_LINE}.")
        with ExitStack() as around:
            if (
                self._is_steered
                or accumulate is not None
                or self._syncs.have_been_set()
                or self._no_sync_depth
            ):
                turn = self._steered_turn(accumulate)
            else:
                self._has_counted = accelerator.gradient_accumulation_steps > 1
                around.enter_context(accelerator.accumulate(self.model))
                self._syncs.disregard()
                self._is_counting_on = not accelerator.sync_gradients
                turn = Turn(accelerator.sync_gradients)
            if self.deepspeed is not None:
                self.deepspeed.set_gradient_accumulation_boundary(turn.closes_window)
            yield turn._replace(accelerates_divisor=accelerator.gradient_accumulation_steps)

    def _steered_turn(self, accumulate: bool | None) -> Turn:
        """Returns the turn that the loop has asked for, by the argument or by one of accelerate's blocks."""
        accelerator = self._accelerator
        if self._is_counting_on:
            raise ConfigurationError(
                "keepstep has begun to count the batches of a step by gradient_accumulation_steps, and now "
                f"the loop does so itself. {_SAY_WHERE}"
            )
        self._is_steered = True
        self._has_counted = False
        if self._syncs.have_been_set():
            accumulates = not accelerator.sync_gradients
        elif self._no_sync_depth:
            accumulates = True
        else:
            # The loop's optimizer, scheduler and clipping all go by this flag.
            accelerator.sync_gradients = not accumulate
            self._syncs.disregard()
            return Turn(closes_window=not accumulate, skips_sync=bool(accumulate))
        if accumulates and accumulate is False:
            raise ConfigurationError(
                "accumulate=False contradicts accelerator.sync_gradients, or a no_sync block. Leave it out."
            )
        # A step's last batch may have several backward passes, of which all but one accumulate.
        return Turn(closes_window=not (accumulates or accumulate))

    @contextmanager
    def running(self, turn: Turn) -> Iterator[None]:
        state = self._accelerator.gradient_state
        with ExitStack() as patches:
            patches.enter_context(replaced(state, "sync_gradients", turn.closes_window))
            if state.num_steps != turn.accelerates_divisor:
                settings = state.plugin_kwargs | {"num_steps": turn.accelerates_divisor}
                patches.enter_context(replaced(state, "plugin_kwargs", settings))
            if self.deepspeed is not None:
                patches.enter_context(overridden(self._accelerator, "backward", _refuse_backward))
            yield

    def backward(self, loss: Tensor) -> None:
        if self.deepspeed is None:
            self._accelerator.backward(loss)
        else:
            # accelerate's would step the optimizer too, before the batch is known to have succeeded.
            self.deepspeed.backward(loss)

    def is_step_due(self) -> bool:
        return bool(self._accelerator.sync_gradients)

    def note_missed_step(self, missed: Sequence[Any]) -> None:
        if not self._has_counted or self._is_counting_on:
            return
        # A loop that has cleared all gradients has left out the whole step on purpose.
        has_gradients = any(parameter.grad is not None for parameter in parameters_of(missed))
        if has_gradients or len(missed) < len(self.optimizers):
            raise ConfigurationError(
                "By gradient_accumulation_steps the last batch has ended a step, but an optimizer has not "
                f"stepped. {_SAY_WHERE}"
            )

    def _scaler(self) -> Any:
        if self.deepspeed is not None:
            return None
        return self._accelerator.scaler

    def _unscale(self, optimizers: Sequence[Any]) -> None:
        self._accelerator.unscale_gradients(list(optimizers))


class Prepared(Framework):
    """accelerate has prepared the objects, and `Guarded` was not given the accelerator."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        super().__init__(model, optimizers)
        # All instances of accelerate's states share their fields.
        states = vars(sys.modules["accelerate.state"])
        self._gradient_state = states["GradientState"]()
        self._syncs = _Syncs(self._gradient_state)
        self.wraps_optimizers = bool(optimizers) and all(map(_is_prepared_optimizer, optimizers))
        self._has_scaler = any(getattr(each, "scaler", None) is not None for each in optimizers)
        if not self.wraps_optimizers and self.deepspeed is None and states["is_initialized"]():
            state = states["AcceleratorState"]()
            self._has_scaler = state.mixed_precision == "fp16" and state.device.type != "cpu"
        self._has_warned = False
        # DeepSpeed's count of steps before the latest batch, if a step must follow that batch.
        self._count_if_due: int | None = None

    @staticmethod
    def applies_to(model: nn.Module, optimizers: Sequence[Any]) -> bool:
        is_prepared = getattr(model, "_is_accelerate_prepared", False) and "accelerate.state" in sys.modules
        return is_prepared or any(map(_is_prepared_optimizer, optimizers))

    def install(self, cleanup: ExitStack, state: LoopState) -> None:
        cleanup.enter_context(self._syncs.watching())

    @contextmanager
    def batch(self, accumulate: bool | None) -> Iterator[Turn]:
        if self._has_scaler:
            raise ConfigurationError(f"Under fp16, backward needs accelerate's gradient scaler: {_LINE}.")
        if self.deepspeed is None:
            self._warn_of_division()
        else:
            self._follow_accelerate()
        with super().batch(accumulate) as turn:
            yield turn

    def _warn_of_division(self) -> None:
        """Nothing shows whether the user has divided the loss, as such a loop has to."""
        steps = self._gradient_state.num_steps
        if steps > 1 and not self._has_warned:
            self._has_warned = True
            warn(
                f"accelerator.backward would divide the loss by {steps}, and this Guarded does not. Unless "
                f"compute_loss does, write {_LINE}."
            )

    def _follow_accelerate(self) -> None:
        """Only `accelerator.accumulate` knows an epoch's short last step."""
        self._sets_boundaries |= self._syncs.have_been_set()
        accumulates = not self._gradient_state.sync_gradients
        self._tell_deepspeed(accumulates)
        self._count_if_due = None
        if not accumulates:
            self._count_if_due = self.deepspeed.micro_steps

    def is_step_due(self) -> bool:
        return self.deepspeed is None or bool(self._gradient_state.sync_gradients)

    def note_missed_step(self, missed: Sequence[Any]) -> None:
        if self._count_if_due is not None and self._count_if_due == self.deepspeed.micro_steps:
            raise ConfigurationError(
                f"DeepSpeed has not stepped, since accelerate leaves that to its own backward. Write {_LINE}."
            )


def _is_prepared_optimizer(optimizer: object) -> bool:
    return is_named(optimizer, "AcceleratedOptimizer")


def _unprepared(name: str) -> str:
    return (
        f"Guarded takes the {name} that accelerate has prepared: "
        "model, optimizer = accelerator.prepare(model, optimizer)."
    )


def _refuse_backward(*args: object, **kwargs: object) -> NoReturn:
    raise ConfigurationError(
        "Under DeepSpeed, accelerator.backward steps the optimizer, so compute_loss must not call it. "
        "Return the sum of the losses."
    )
