"""The one thing that an adapter for plain loops must know of the engines."""

from torch import nn

from keepstep._engines import Zero


def is_deepspeed(model: nn.Module) -> bool:
    """Tells whether the wrapped model has its own `backward` and `step`, and counts a window's batches."""
    return Zero.is_unit(model)
