"""Reaches the hooks that DDP's reducer has on each parameter, and none of the user's."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from keepstep._engines.stand_in import thawed


class _NoGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def mark_as_used(parameters: Sequence[Tensor]) -> None:
    """Runs a backward pass that adds nothing. The reducer notes those of them that have a gradient."""
    if not parameters:
        return
    with ExitStack() as undo, torch.enable_grad():
        for parameter in parameters:
            suspend_hooks(parameter, undo)
            undo.enter_context(thawed(parameter))
        _NoGradients.apply(*parameters).backward()  # type: ignore[no-untyped-call]


def suspend_hooks(parameter: Tensor, until: ExitStack) -> None:
    """The user's hooks could turn zeros into anything. The reducer's are in C++, and stay."""
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        if hooks:
            until.callback(hooks.update, dict(hooks))
            hooks.clear()
