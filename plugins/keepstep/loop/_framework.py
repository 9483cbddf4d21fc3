"""Who runs a loop's backward and its optimizer's step. As it stands, that is plain PyTorch or DeepSpeed."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from keepstep import ConfigurationError
from keepstep._session import deepspeed_in, fsdp1_in
from keepstep.loop._state import LoopState


class Turn(NamedTuple):
    """A batch's part in its optimizer step. A replay goes by this, and not by what the loop has set since."""

    closes_window: bool
    # Whether keepstep holds back the gradient sync. If the loop has a block for that, the block does.
    skips_sync: bool = False
    # The optimizer that the batch is for, if several step at different times.
    optimizer: Optimizer | None = None
    # The loss is divided by the first of these for the user, and then by the second inside accelerate.
    divisor: float = 1
    accelerates_divisor: int = 1


class Framework:
    """One is made for each `with Guarded` block."""

    # Whether the optimizers are the framework's wrappers, whose `step` the loop may go on calling itself.
    wraps_optimizers = False

    def __init__(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self.model = model
        self.optimizers = optimizers
        self.deepspeed = deepspeed_in(model)
        # Whether the optimizer's step belongs to backward, so that nothing is left for `step` to do.
        self.steps_in_backward = False
        # Whether the loop has said where DeepSpeed's steps end. Until it does, DeepSpeed counts the batches.
        self._sets_boundaries = False

    def install(self, cleanup: ExitStack, state: LoopState) -> None:
        """Follows the calls that the loop makes to the framework, until `cleanup` is closed."""

    def optimizers_for_core(self) -> list[Optimizer]:
        if self.deepspeed is not None and self.wraps_optimizers:
            # A wrapper hides the groups in which DeepSpeed keeps the model's parameters.
            return [self.deepspeed.optimizer]
        return list(self.optimizers)

    def check_steps(self) -> None:
        """Raises UnsupportedError if a batch cannot be run again."""

    def gathers(self) -> list[tuple[object, str]]:
        """Returns the methods by which a loop joins the ranks' values, each as its owner and its name."""
        return []

    # A batch.

    @contextmanager
    def batch(self, accumulate: bool | None) -> Iterator[Turn]:
        """Surrounds all passes of a training batch. `accumulate` is None if the user has not passed it."""
        yield Turn(closes_window=not accumulate, skips_sync=bool(accumulate))

    def running(self, turn: Turn) -> AbstractContextManager[object]:
        """Surrounds one pass, which may be the replay of an earlier batch."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        if self.deepspeed is None:
            loss.backward()
        else:
            self.deepspeed.backward(loss)

    def _tell_deepspeed(self, accumulates: bool) -> None:
        self._sets_boundaries |= accumulates
        if self.deepspeed is not None and self._sets_boundaries:
            self.deepspeed.set_gradient_accumulation_boundary(not accumulates)

    # The optimizer's step.

    def is_step_due(self) -> bool:
        """Tells whether a call of the optimizer's `step` would change the weights now."""
        return True

    def clip(self, optimizers: Sequence[Any], max_norm: float) -> Tensor:
        """Clips these optimizers' gradients by their joint norm, which it returns. Collective."""
        self._unscale(optimizers)
        root = fsdp1_in(self.model)
        if root is not None and len(optimizers) == len(self.optimizers):
            norm: Tensor = root.clip_grad_norm_(max_norm)
            return norm
        if root is not None:
            raise ConfigurationError(
                "FSDP1 clips only a whole model, so max_grad_norm cannot be given for one of two optimizers. "
                "Call clip_grad_norm_ of the FSDP module that holds its parameters, before step(optimizer)."
            )
        parameters = dict.fromkeys(parameters_of(optimizers))
        # In the model's order, the norm is rounded as it is in a loop that clips `model.parameters()`.
        in_order = [each for each in self.model.parameters() if each in parameters]
        return nn.utils.clip_grad_norm_(list(dict.fromkeys(in_order) | parameters), max_norm)

    def step(self, optimizers: Sequence[Any]) -> None:
        if self.deepspeed is not None:
            # It steps its own optimizer, and clears the gradients by itself.
            self.deepspeed.step()
            return
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()

    def skip_step(self) -> None:
        """Takes the place of a step that a guard has vetoed."""
        scaler = self._scaler()
        if scaler is not None:
            # The scaler makes its scale on first use, and there may have been none.
            scaler.scale(torch.zeros((), device=next(self.model.parameters()).device))
            # Clipping has unscaled the gradients, and the scaler refuses to do so again until an update.
            scaler.update(scaler.get_scale())

    def note_missed_step(self, missed: Sequence[Any]) -> None:
        """Is called if a batch begins, and these optimizers have not stepped since the last. It may raise."""

    def _scaler(self) -> Any:
        return None

    def _unscale(self, optimizers: Sequence[Any]) -> None:
        """Undoes the framework's scaling of the gradients, if it has any."""


def parameters_of(optimizers: Sequence[Any]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


def is_named(value: object, name: str) -> bool:
    """Like `isinstance`, for a class of a framework that the core does not import."""
    return any(kind.__name__ == name for kind in type(value).__mro__)
