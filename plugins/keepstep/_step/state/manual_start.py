"""What a manual step may change besides that which any step may, as its batch has found it."""

from collections.abc import Sequence
from weakref import WeakSet

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from keepstep._engines import Engine
from keepstep._patching import require_used
from keepstep._step.state.optimizer.earlier_gradients import EarlierGradients
from keepstep._tree import read_all


class _SavedScaler:
    """Between two calls of `update`, a scaler notes for each optimizer whether it has unscaled or stepped."""

    def __init__(self, scaler: GradScaler) -> None:
        require_used(GradScaler, "_per_optimizer_states")
        self._scaler = scaler
        self._states = scaler._per_optimizer_states
        self._saved = {key: dict(state) for key, state in self._states.items()}

    def has_updated(self) -> bool:
        """An update makes new notes. It changes the scale even if it follows a step that was skipped."""
        return self._scaler._per_optimizer_states is not self._states

    def restore(self) -> None:
        self._states.clear()
        self._states.update({key: dict(state) for key, state in self._saved.items()})


class ManualStart:
    """The waiting gradients, which parameters are frozen, the engine's switches and the loss scalers."""

    def __init__(self, engine: Engine, parameters: Sequence[Tensor], scalers: Sequence[GradScaler]) -> None:
        self.gradients = EarlierGradients(engine, parameters)
        # These have stepped in the batch, and are not the trainer's. One that the step has made for itself
        # goes with the failed attempt, and what it has changed is put back like any other change.
        self.other_optimizers: WeakSet[Optimizer] = WeakSet()
        self._parameters = parameters
        self._requires_grad = read_all(parameters, "requires_grad")
        self._restore_switches = engine.save_switches()
        self._scalers = [_SavedScaler(scaler) for scaler in scalers]

    def restore(self) -> None:
        """Follows the engine's reset. It allocates, so the failed attempt must have been freed."""
        for parameter, requires_grad in zip(self._parameters, self._requires_grad, strict=True):
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
        self.gradients.restore()
        self._restore_switches()
        for scaler in self._scalers:
            scaler.restore()

    def problem(self) -> str:
        """Says why a redo would not be exact. It is empty if it would."""
        for optimizer in self.other_optimizers:
            return f"an optimizer ({type(optimizer).__name__}) has already stepped in this batch."
        if any(scaler.has_updated() for scaler in self._scalers):
            return "a loss scaler has already been updated for an optimizer's step in this batch."
        return self.gradients.problem()
