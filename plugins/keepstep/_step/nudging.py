"""Moves a probe off a starting point at which every sample has the same loss, as DPO's first step is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines import parameters_by_module
from keepstep._patching import ModuleHook, after_forward
from keepstep._step.batches import mapped, tensors

_SIZE = 0.1
_GOLDEN_RATIO = 1.618034  # its multiples spread evenly between two integers


@contextmanager
def nudged(model: nn.Module) -> Iterator[None]:
    """Adds a fixed bias to each linear layer that trains. How the loss combines its samples stays the same.

    A reference model gets none. Nor does a model whose adapter is off, since it then skips those layers.
    """
    with ExitStack() as hooks:
        for module, own in parameters_by_module(model.modules()).items():
            is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
            if is_linear and any(parameter.requires_grad for parameter in own):
                hooks.enter_context(after_forward(module, ModuleHook(_add_bias)))
        yield


def _add_bias(module: nn.Module, inputs: Any, output: Any) -> Any:
    if type(output) is not Tensor or not output.ndim:
        return None
    return output + (_SIZE * torch.arange(output.shape[-1], device=output.device).cos()).to(output.dtype)


def has_row_values(batch: Any) -> bool:
    return any(_is_row_value(each) for _, each in tensors(batch))


def with_unlike_row_values(batch: Any) -> Any:
    """Floats with one value for each row, such as GRPO's advantages, no longer are alike or cancel out.

    A probability stays one.
    """

    def nudge(values: Tensor) -> Tensor:
        steps = torch.arange(1, len(values) + 1, device=values.device) * _GOLDEN_RATIO % 1
        return (values.detach() + steps.to(values.dtype)) / 2

    return mapped(batch, lambda each: nudge(each) if _is_row_value(each) else each)


def with_halved_floats(batch: Any) -> Any:
    """Another batch of the same shapes. A probability stays one, and an index stays in its range."""
    return mapped(batch, lambda each: each.detach() / 2 if each.is_floating_point() else each)


def _is_row_value(values: Tensor) -> bool:
    return values.ndim == 1 and values.is_floating_point()
