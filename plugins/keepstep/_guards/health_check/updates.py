"""Looks at the gradient as the optimizer takes it, and keeps one that is not finite out of the weights.

By then a loss scaler has skipped its overflows, and the user's hooks have mended what they are meant to.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from keepstep._distributed import LateValues, late
from keepstep._tensors import are_finite, dense_values, is_capturing, zero_unless


class Update(NamedTuple):
    """One call of an optimizer's `step`, with a flag for the gradient of each parameter.

    A fused optimizer skips its scaler's overflows by itself. It has no parameters here, and a single flag.
    """

    parameters: list[Tensor]
    are_finite: LateValues


class Updates:
    """Hooks the optimizers until `cleanup` is closed, and collects their updates until they are taken."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._watched: WeakSet[Optimizer] = WeakSet()
        self._seen: list[Update] = []

    def watch(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            if optimizer not in self._watched:
                self._watched.add(optimizer)
                self._cleanup.enter_context(optimizer.register_step_pre_hook(self._before_step))

    def take(self) -> list[Update]:
        seen = self._seen
        self._seen = []
        return seen

    def _before_step(
        self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        """Returns other arguments for `step` if it has a closure, which has yet to compute the gradient."""
        closure = kwargs.get("closure")
        if callable(closure):
            return args, kwargs | {"closure": partial(self._run_closure, optimizer, closure)}
        # The first argument is the optimizer itself.
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._run_closure, optimizer, args[1]), *args[2:]), kwargs
        # An optimizer that is handed the scaler gets gradients that are still scaled, and may overflow.
        if "grad_scaler" not in kwargs:
            self._check(optimizer)
        return None

    def _run_closure(
        self, optimizer: Optimizer, closure: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        loss = closure(*args, **kwargs)
        self._check(optimizer)
        return loss

    def _check(self, optimizer: Optimizer) -> None:
        if is_capturing():
            return
        overflows = getattr(optimizer, "found_inf", None)
        if overflows is not None:
            self._seen.append(Update([], LateValues(overflows.reshape(1) == 0)))
            return

        parameters = []
        gradients = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                # This loop runs over every parameter in every step, so the usual gradient saves a call.
                if type(gradient) is not Tensor or gradient.is_sparse:
                    gradient = dense_values(gradient)
                parameters.append(parameter)
                gradients.append(gradient)
        if not gradients:
            return

        flags = are_finite(gradients)
        self._seen.append(Update(parameters, LateValues(flags)))
        if late.runs_ahead(flags.device):
            # The host cannot read the flags without waiting, so the device zeroes the gradient by itself.
            zero_unless(flags.all(), gradients)
        elif not flags.all():
            for parameter in parameters:
                parameter.grad = None
