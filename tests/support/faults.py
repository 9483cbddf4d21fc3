"""Out-of-memory errors at a chosen allocation, and real ones."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class FailAllocation(TorchDispatchMode):
    """Fails the n-th operator that returns a new tensor, in the engine's own hooks too."""

    def __init__(self, nth):
        super().__init__()
        self.remaining = nth

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator._schema.returns
        if operator.namespace == "aten" and any(
            "Tensor" in str(r.type) and not r.alias_info for r in results
        ):
            self.remaining -= 1
            if self.remaining == 0:
                raise torch.OutOfMemoryError(f"injected at {operator}")
        return operator(*args, **(kwargs or {}))
