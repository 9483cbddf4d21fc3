"""The little that an adapter for plain loops must know of the engines."""

from typing import Any

from torch import nn

from keepstep._engines import FSDP1, Zero
from keepstep._tree import unwrapping


def deepspeed_in(model: nn.Module) -> Any:
    """Returns DeepSpeed's engine, which has its own `backward` and `step`, or None if the model has none."""
    return next(filter(Zero.is_unit, unwrapping(model)), None)


def fsdp1_in(model: nn.Module) -> Any:
    """Returns FSDP1's wrapper around the whole model, which clips its own gradients, or else None."""
    return next(filter(FSDP1.is_unit, unwrapping(model)), None)
