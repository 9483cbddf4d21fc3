"""Takes each optimizer step of a loop through the session's gate, whoever calls it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from keepstep import ConfigurationError
from keepstep._patching import wrapped
from keepstep._session import Session
from keepstep.loop._framework import Framework, Turn


class Updates:
    """`after_step` is called after each step that the loop has asked for."""

    def __init__(
        self, framework: Framework, session: Session, after_step: Callable[[], None], cleanup: ExitStack
    ) -> None:
        self._framework = framework
        self._session = session
        self._after_step = after_step
        # Each optimizer's patch lasts for one call, because a scheduler looks for its own patch of `step`.
        self._patches = {id(each): cleanup.enter_context(ExitStack()) for each in framework.optimizers}
        # By each optimizer's id, these are the windows of the batches for it since its last step.
        self._windows: dict[int, set[Optimizer | None]] = {}
        # It is the latest batch's, if that has left its window open.
        self._open_turn: Turn | None = None
        # These have not stepped since the latest batch. It is None once all have.
        self._unstepped: list[Optimizer] | None = None
        # DeepSpeed counts its steps, so it must not be stepped by `Guarded.step` and by the loop as well.
        self._has_own_call_stepped = False

    def _chosen(self, optimizer: Any) -> Sequence[Optimizer]:
        optimizers = self._framework.optimizers
        if optimizer is None:
            return optimizers
        for each in optimizers:
            if each is optimizer:
                return [each]
        raise ConfigurationError(
            f"That {type(optimizer).__name__} is none of this Guarded's optimizers. Pass all of them, as in "
            "Guarded(model, [optimizer_a, optimizer_b])."
        )

    def before_batch(self, optimizer: object) -> Optimizer | None:
        """Returns the optimizer by which the core is to know the batch's window, or None for all of them."""
        chosen = self._chosen(optimizer)
        for patch in self._patches.values():
            patch.close()
        self._has_own_call_stepped = False
        missed = self._unstepped
        self._unstepped = None
        if missed is not None:
            self._framework.note_missed_step(missed)
        if self._open_turn is not None:
            # Batches for two optimizers may take turns within a step. Only together can they be replayed.
            return self._open_turn.optimizer
        if len(chosen) == len(self._framework.optimizers):
            return None
        return chosen[0]

    def after_batch(self, turn: Turn, optimizer: object) -> None:
        framework = self._framework
        self._open_turn = None
        if not turn.closes_window:
            self._open_turn = turn
        for each in self._chosen(optimizer):
            self._windows.setdefault(id(each), set()).add(turn.optimizer)
        if framework.steps_in_backward:
            if turn.closes_window:
                self._update(framework.optimizers, partial(framework.step, framework.optimizers))
            return
        self._unstepped = list(framework.optimizers)
        if framework.wraps_optimizers and turn.closes_window and framework.is_step_due():
            for each in framework.optimizers:
                patch = wrapped(each, "step", partial(self._own_call, each))
                self._patches[id(each)].enter_context(patch)

    def _own_call(
        self, optimizer: Optimizer, step: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Stands for `optimizer.step` in a loop that has kept that line."""
        self._patches[id(optimizer)].close()
        if self._framework.deepspeed is None:
            return self._update([optimizer], partial(step, *args, **kwargs))
        self._has_own_call_stepped = True
        return self._update([optimizer], partial(self._framework.step, [optimizer]))

    def step(self, optimizer: object, max_grad_norm: float | None) -> Tensor | None:
        """See `Guarded.step`."""
        framework = self._framework
        if not framework.optimizers and framework.deepspeed is None:
            raise ConfigurationError("step() needs Guarded(model, optimizer).")
        chosen = self._chosen(optimizer)
        for each in chosen:
            self._patches[id(each)].close()
        if not framework.is_step_due():
            return None
        if framework.deepspeed is not None:
            self._step_deepspeed(max_grad_norm)
            return None
        step = partial(self._clip_and_step, chosen, max_grad_norm)
        norm: Tensor | None = self._update(chosen, step, clears_gradients=True)
        return norm

    def _clip_and_step(self, optimizers: Sequence[Optimizer], max_grad_norm: float | None) -> Tensor | None:
        norm = None
        if max_grad_norm is not None:
            norm = self._framework.clip(optimizers, max_grad_norm)
        self._framework.step(optimizers)
        return norm

    def _step_deepspeed(self, max_grad_norm: float | None) -> None:
        framework = self._framework
        configured = framework.deepspeed.gradient_clipping()
        if max_grad_norm not in (None, configured):
            raise ConfigurationError(
                f"DeepSpeed clips inside its own step, and has gradient_clipping={configured}. Set "
                f'"gradient_clipping": {max_grad_norm} in its config.'
            )
        if not (framework.steps_in_backward or self._has_own_call_stepped):
            self._update(framework.optimizers, partial(framework.step, framework.optimizers))

    def _update(
        self, optimizers: Sequence[Optimizer], step: Callable[[], object], clears_gradients: bool = False
    ) -> Any:
        """Runs `step`, unless the session rules that out, as when no rank has had a loss."""
        windows = {window for each in optimizers for window in self._windows.pop(id(each), ())}
        # Of several windows, none can tell by itself that there has been no loss.
        window = None
        if len(windows) == 1:
            (window,) = windows
        self._unstepped = [each for each in self._unstepped or () if each not in optimizers] or None
        result = None
        with self._session.update(window, clears_gradients) as update:
            if update.is_allowed():
                result = step()
            else:
                self._framework.skip_step()
        self._after_step()
        return result
