"""Moves a probe off a starting point at which every sample has the same loss, as DPO's first step is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines import parameters_by_module
from keepstep._patching import ModuleHook, after_forward

_SIZE = 0.1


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
