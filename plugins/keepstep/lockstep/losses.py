"""Tells whether a rank has a loss."""

from typing import Any

import torch
from torch import Tensor, nn

_FEW_NODES = 32


def placeholder(device: torch.device) -> Tensor:
    """What a rank with no loss runs backward on, so that the trainer's hooks fire as on its peers."""
    with torch.enable_grad():
        return torch.zeros((), device=device, requires_grad=True).clone()


def is_attached(loss: Tensor) -> bool:
    """False only if it certainly reaches no weight, like `tensor(0., requires_grad=True)`."""
    if not loss.requires_grad:
        return False
    if loss._backward_hooks:  # losses that cache gradients do the real backward in a hook
        return True
    if loss.grad_fn is None:
        return isinstance(loss, nn.Parameter)
    pending: list[Any] = [loss.grad_fn]
    for _ in range(_FEW_NODES):
        if not pending:
            return False
        node = pending.pop()
        leaf = getattr(node, "variable", None)
        is_custom = hasattr(node, "_forward_cls") and "DDPSink" not in type(node).__name__
        if is_custom or isinstance(leaf, nn.Parameter) or (leaf is not None and leaf.numel() > 1):
            return True
        pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return True
