"""keepstep in a plain PyTorch loop."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from keepstep._errors import ConfigurationError
from keepstep._loss_cycle_guard import LossCycleGuard
from keepstep._settings import KeepStepSettings, winning_requests
from keepstep._suite import Run, Suite
from keepstep._train_mode import TrainMode
from keepstep._tree import unwrapped

__all__ = ["Guarded"]


class Guarded:
    """A context manager that guards an already wrapped model. Takes the options of `KeepStep`.

    with Guarded(model, optimizer) as guarded:
        for batch in loader:
            guarded.backward(compute_loss, batch)
            optimizer.step()
            optimizer.zero_grad()
    """

    def __init__(self, model: nn.Module, optimizer: Any = None, **options: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"Guarded takes the wrapped model, not a {type(model).__name__}.")
        self._requests = winning_requests([KeepStepSettings(**options)])
        self._run = Run(unwrapped(model), lambda: model, lambda: [] if optimizer is None else [optimizer])
        self._suite: Suite | None = None

    def __enter__(self) -> "Guarded":
        factories = {"LossCycleGuard": LossCycleGuard, "TrainMode": TrainMode}
        self._suite = Suite(self._run, self._requests, factories)
        try:
            self._suite.model_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._suite is not None:
            self._suite.close()
            self._suite = None

    def backward(self, compute_loss: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Runs `compute_loss(batch)` and its backward pass. Returns the loss, detached."""
        if self._suite is None:
            raise ConfigurationError("Call backward() inside `with Guarded(model) as guarded:`.")
        self._suite.before_forward()
        loss = compute_loss(batch)
        model: Any = self._run.wrapped()
        if hasattr(type(model), "zero_optimization_stage"):
            model.backward(loss)
        else:
            loss.backward()
        self._suite.after_backward()
        return loss.detach()
