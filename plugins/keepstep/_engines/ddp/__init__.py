"""DistributedDataParallel, whose reducer averages the gradients in buckets during backward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from keepstep._engines.base import Engine
from keepstep._engines.ddp.hooks import mark_as_used
from keepstep._errors import UnsupportedError
from keepstep._patching import require


class DDP(Engine):
    """An abandoned attempt leaves the reducer waiting for gradients, and the next forward would raise."""

    name = "DDP"
    wraps_all = True
    model: DistributedDataParallel

    def __init__(self, model: DistributedDataParallel) -> None:
        super().__init__(model)
        require(model, "_module_parameters _comm_hooks _delay_all_reduce_params _has_rebuilt_buckets")
        require(model.reducer, "_reset_state _rebuild_buckets _get_zeros_like_grad_buckets")
        # This tells whether the step began with a broadcast of the buffers due.
        self._broadcasts_buffers = True
        # Manual steps have given these a gradient under `no_sync`. The reducer remembers them until it next
        # syncs, when it averages them even if that pass has not used them.
        self._used_without_sync: frozenset[Tensor] = frozenset()
        self._replicated: set[Tensor] = set()
        # The hook of local SGD lets the ranks' weights drift apart on purpose.
        if not any("local" in repr(hook).lower() for hook in model._comm_hooks):
            self._replicated.update(model._module_parameters)

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        return isinstance(module, DistributedDataParallel)

    def averaging_groups(self) -> list[list[ProcessGroup]]:
        return [[self.model.process_group]]

    def is_replicated(self, parameter: Tensor) -> bool:
        return parameter in self._replicated

    def frozen_for_good(self) -> set[Tensor]:
        """DDP gives a bucket only to the parameters that required a gradient when it was built."""
        frozen: set[Tensor] = {each for each in self.model._module_parameters if not each.requires_grad}
        if frozen:
            with suppress(RuntimeError):  # A sparse bucket cannot be listed.
                for bucket in self.model.reducer._get_zeros_like_grad_buckets():
                    frozen.difference_update(bucket.parameters())
        return frozen

    def check_reset(self, training: bool) -> None:
        if not training:
            return
        if self.model.static_graph:
            raise UnsupportedError("DDP's static_graph cannot recover from an abandoned step. Turn it off.")
        if self.model._delay_all_reduce_params or self.model.mixed_precision:
            raise UnsupportedError("DDP's delayed all-reduce and its own mixed precision cannot be reset.")

    def prepare(self, training: bool) -> None:
        # After its first backward pass, DDP broadcasts a new order of the buckets. Inside an attempt, a
        # failed rank would answer that broadcast with zeros.
        if training and self.model.reducer._rebuild_buckets():
            self.model._has_rebuilt_buckets = True
        self._broadcasts_buffers = self.model.require_forward_param_sync

    def accumulating(self) -> AbstractContextManager[object]:
        return self.model.no_sync()

    def reset(self, training: bool) -> None:
        # The end of a forward pass sets this flag, and only some ranks may have come that far. They must
        # agree on it, because it decides whether the next forward pass broadcasts the buffers.
        self.model.require_forward_param_sync = training or self._broadcasts_buffers
        if training:
            self.model.reducer._reset_state()  # It also forgets a half-recorded order of the buckets.
            self.model._has_rebuilt_buckets = False
        super().reset(training)

    def reset_alone(self) -> None:
        # The peers have had their broadcast of the buffers, and would not join another.
        self.model.require_forward_param_sync = False

    def save_switches(self) -> Callable[[], None]:
        broadcasts_buffers = self.model.require_forward_param_sync
        syncs = self.model.require_backward_grad_sync
        used = self._used_without_sync

        def restore() -> None:
            self.model.require_forward_param_sync = broadcasts_buffers
            self.model.require_backward_grad_sync = syncs
            self._used_without_sync = used
            mark_as_used(list(used))

        return restore

    def is_set_up_due(self) -> bool:
        """With `find_unused_parameters`, the buckets keep their first order."""
        ddp = self.model
        return ddp.require_backward_grad_sync and not (ddp._has_rebuilt_buckets or ddp.find_unused_parameters)

    @contextmanager
    def manual_backward(self) -> Iterator[None]:
        if self.model.require_backward_grad_sync or not self.model.find_unused_parameters:
            yield
            self._used_without_sync = frozenset()
            return
        parameters = self.model._module_parameters
        before = [self.gradient_stamp([each]) for each in parameters]
        yield
        pairs = zip(parameters, before, strict=True)
        self._used_without_sync |= {each for each, stamp in pairs if self.gradient_stamp([each]) != stamp}
