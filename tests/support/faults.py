"""Out-of-memory errors at a chosen allocation, or over a budget."""

import math
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from support import devices
from support.ranks import rank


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


class Memory(TorchDispatchMode):
    """A budget of bytes for the live tensors that were made under it, on the device that the tests train on.

    Only those of two or more dimensions count. That leaves out the engines' flat buffers, and the copies
    that offloading keeps on the host.
    """

    def __init__(self, limit=math.inf):
        super().__init__()
        self.limit = limit
        self.live = 0
        self.peak = 0
        self.failures = 0
        self._storages = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not any(each.alias_info for each in operator._schema.returns) and "view" not in operator._opname:
            for tensor in result if isinstance(result, tuple) else [result]:
                if type(tensor) is torch.Tensor and tensor.ndim > 1 and tensor.device.type == devices.TYPE:
                    self._allocate(tensor.untyped_storage())
        return result

    def _allocate(self, storage):
        if id(storage) in self._storages:
            return
        if self.live + storage.nbytes() > self.limit:
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory. (over the budget)")
        self._storages.add(id(storage))
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self._storages.remove(key)
        self.live -= size


class ActivationBudget:
    """Memory as a number of rows of live activations, so that a leak fails just as a large batch does."""

    def __init__(self, net, phase):
        # A whole batch of toy.Net holds 24 rows, and needs 8 more in backward. Rank 1 has room for half.
        self.limit = {"forward": 20, "backward": 28}[phase] if rank() == 1 else math.inf
        self.live_at_start = []
        self.sizes = []
        self._activations = []
        net.register_forward_pre_hook(self._start)
        for block in net.blocks:
            block.down.register_forward_pre_hook(self._allocate)

    def _live(self):
        return sum(rows for storage, rows in self._activations if not storage.expired())

    def _start(self, _, inputs):
        self.live_at_start.append(self._live())
        self.sizes += [len(inputs[0])] * torch.is_grad_enabled()

    def _allocate(self, _, inputs):
        self._require(hidden := inputs[0])
        self._activations.append((StorageWeakRef(hidden.untyped_storage()), len(hidden)))
        if hidden.requires_grad:
            hidden.register_hook(self._require)

    def _require(self, tensor):
        if self._live() + len(tensor) > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory. (over the budget)")

    def assert_clean_retries(self):
        assert set(self.live_at_start) == {0}, self.live_at_start
        assert len(self.sizes) in (4 + 2, 4 + 3), self.sizes  # the batches, and the attempts that failed
