"""Looks at the gradient as the optimizer takes it, and keeps one that is not finite out of the weights.

By then a loss scaler has skipped its overflows, and the user's hooks have mended what they are meant to.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor

from keepstep._distributed import LateValues, late
from keepstep._tensors import are_finite, dense_values, is_capturing, zero_unless


class Update(NamedTuple):
    parameters: list[Tensor]  # none for a fused optimizer, which skips its scaler's overflows by itself
    are_finite: LateValues  # their gradients


class Updates:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup, self._seen = cleanup, list[Update]()
        self._watched: WeakSet[Any] = WeakSet()

    def watch(self, optimizers: Sequence[Any]) -> None:
        for optimizer in (each for each in optimizers if each not in self._watched):
            self._watched.add(optimizer)
            self._cleanup.enter_context(optimizer.register_step_pre_hook(self._before_step))

    def take(self) -> list[Update]:
        seen, self._seen = self._seen, []
        return seen

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if callable(closure := kwargs.get("closure")):  # the gradient is yet to be computed
            return args, kwargs | {"closure": partial(self._after, optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._after, optimizer, args[1]), *args[2:]), kwargs
        if "grad_scaler" not in kwargs:
            self._check(optimizer)
        return None

    def _after(self, optimizer: Any, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._check(optimizer)
        return loss

    def _check(self, optimizer: Any) -> None:
        if is_capturing():
            return
        if (overflows := getattr(optimizer, "found_inf", None)) is not None:
            self._seen.append(Update([], LateValues(overflows.reshape(1) == 0)))
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        gradients = [
            p.grad if type(p.grad) is Tensor and not p.grad.is_sparse else dense_values(p.grad)
            for p in parameters
        ]
        if not gradients:
            return
        flags = are_finite(gradients)
        self._seen.append(Update(parameters, LateValues(flags)))
        if late.runs_ahead(flags.device):
            zero_unless(flags.all(), gradients)
        elif not flags.all():
            for parameter in parameters:
                parameter.grad = None
