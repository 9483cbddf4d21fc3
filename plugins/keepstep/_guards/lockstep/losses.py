"""Tells whether a rank has a loss."""

import re
from typing import Any

from torch import Tensor, nn

_FEW_NODES = 32
# What engines wrap a module's outputs in.
_PASSES_THROUGH = re.compile("DDPSink|(Pre|Post)BackwardFunction|BackwardHookFunction")


def is_attached(loss: Tensor) -> bool:
    """False only if it certainly reaches no weight, like `tensor(0., requires_grad=True)`."""
    if not loss.requires_grad:
        return False
    if loss.grad_fn is None:
        return _may_train(loss)
    pending: list[Any] = [loss.grad_fn]
    for _ in range(_FEW_NODES):
        if not pending:
            return False
        node = pending.pop()
        function = getattr(node, "_forward_cls", None)
        if function is not None and not _PASSES_THROUGH.search(function.__name__):
            return True
        if hasattr(node, "variable") and _may_train(node.variable):
            return True
        pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return True


def _may_train(leaf: Tensor) -> bool:
    """A loss that caches gradients is a bare leaf too, and does the real backward in a hook."""
    hooks = [getattr(hook, "func", hook) for hook in (leaf._backward_hooks or {}).values()]
    modules = [str(getattr(hook, "__module__", "")) for hook in hooks]
    is_hooked = any(not module.startswith(("torch.", "deepspeed.")) for module in modules)
    return isinstance(leaf, nn.Parameter) or leaf.numel() > 1 or is_hooked
