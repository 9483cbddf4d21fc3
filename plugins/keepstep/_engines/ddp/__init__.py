"""DistributedDataParallel."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from keepstep._engines.base import Engine
from keepstep._errors import UnsupportedError
from keepstep._patching import require


class DDP(Engine):
    name, wraps_all = "DDP", True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        require(model, "_module_parameters _comm_hooks _delay_all_reduce_params _has_rebuilt_buckets")
        require(model.reducer, "_reset_state _rebuild_buckets _get_zeros_like_grad_buckets")
        self._broadcasts_buffers = True
        is_local_sgd = any("local" in repr(hook).lower() for hook in model._comm_hooks)  # drifts on purpose
        self._replicated = set() if is_local_sgd else set(model._module_parameters)

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        return isinstance(module, nn.parallel.DistributedDataParallel)

    def averaging_groups(self) -> list[list[Any]]:
        return [[self.model.process_group]]

    def is_replicated(self, parameter: Tensor) -> bool:
        return parameter in self._replicated

    def frozen_for_good(self) -> set[Tensor]:
        frozen = {parameter for parameter in self.model._module_parameters if not parameter.requires_grad}
        with suppress(RuntimeError):  # a sparse bucket cannot be listed
            for bucket in self.model.reducer._get_zeros_like_grad_buckets() if frozen else ():
                frozen -= set(bucket.parameters())  # these were frozen after DDP was built
        return frozen

    def check_reset(self, training: bool) -> None:
        if training and self.model.static_graph:
            raise UnsupportedError("DDP's static_graph cannot recover from an abandoned step. Turn it off.")
        if training and (self.model._delay_all_reduce_params or self.model.mixed_precision):
            raise UnsupportedError("DDP's delayed all-reduce and its own mixed precision cannot be reset.")

    def prepare(self, training: bool) -> None:
        if training and self.model.reducer._rebuild_buckets():  # keeps zeros out of the bucket order
            self.model._has_rebuilt_buckets = True
        self._broadcasts_buffers = self.model.require_forward_param_sync

    def accumulating(self) -> Any:
        return self.model.no_sync()

    def reset(self, training: bool) -> None:
        self.model.require_forward_param_sync = training or self._broadcasts_buffers
        if training:
            self.model.reducer._reset_state()  # also forgets a half-recorded bucket order
            self.model._has_rebuilt_buckets = False
        super().reset(training)

    def reset_alone(self) -> None:
        self.model.require_forward_param_sync = False  # the peers have had their broadcast
