"""Weights that the user updates by hand. Nothing tells what their gradients were before an attempt."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from keepstep._errors import OutOfMemoryError
from keepstep._heap import held_tensors
from keepstep._step.outside_gradients import Stamp, parameters_of, stamp_of
from keepstep._tensors import checksum, dense_values, is_plain


class _Suspect(NamedTuple):
    weight: Tensor
    gradient: Stamp
    checksum: int


def _has_gradient(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):  # A subclass may run any code when it is looked at.
        return False
    if not (tensor.is_leaf and tensor.requires_grad) or tensor.grad is None:
        return False
    # An engine frees the memory of a weight that it has gathered, and leaves its shape.
    if not is_plain(tensor.detach()) or not tensor.untyped_storage().nbytes():
        return False
    return bool(dense_values(tensor.grad).any())


class HandUpdates:
    """Such a gradient is often never used, as a teacher's is not. So only an update that follows stops."""

    def __init__(self) -> None:
        self._suspects: list[_Suspect] = []

    def after_failure(self, optimizers: Iterable[Optimizer]) -> None:
        """When all other gradients have been dropped. It looks at all objects, which is slow."""
        optimized = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        loose = {id(each): each for each in held_tensors() if id(each) not in optimized}
        self._suspects = [
            _Suspect(each, stamp_of(each), int(checksum(each.detach())))
            for each in loose.values()
            if _has_gradient(each)
        ]

    def after_redo(self) -> None:
        """What the redone batch has not added to, the failed attempt has not either."""
        self._suspects = [each for each in self._suspects if stamp_of(each.weight) != each.gradient]

    def before_batch(self, opens_window: bool) -> None:
        suspects = self._suspects
        if opens_window:
            self._suspects = []
        for each in suspects:
            if int(checksum(each.weight.detach())) != each.checksum:
                raise OutOfMemoryError(
                    f"A weight of shape {tuple(each.weight.shape)} has been updated by hand, and an attempt "
                    "that was abandoned may have added to its gradient. Give it an optimizer."
                )
