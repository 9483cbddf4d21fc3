"""DistributedDataParallel."""

from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor

from keepstep._engines.base import Engine, require
from keepstep._errors import UnsupportedError


class DDP(Engine):
    name = "DDP"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.ddp = model
        needed = ["_reset_state", "_rebuild_buckets", "_get_zeros_like_grad_buckets"]
        require(model.reducer, needed, f"torch {torch.__version__}")
        self._broadcasts_buffers = True

    def frozen_for_good(self) -> set[Tensor]:
        frozen = {parameter for parameter in self.ddp._module_parameters if not parameter.requires_grad}
        with suppress(RuntimeError):  # a sparse bucket cannot be listed
            for bucket in self.ddp.reducer._get_zeros_like_grad_buckets() if frozen else ():
                frozen -= set(bucket.parameters())  # these were frozen after DDP was built
        return frozen

    def check_splitting(self) -> None:
        if self.ddp.static_graph:
            raise UnsupportedError("DDP's static_graph cannot recover from an abandoned step. Turn it off.")
        if self.ddp._delay_all_reduce_params or self.ddp.mixed_precision:
            raise UnsupportedError("DDP's delayed all-reduce and its own mixed precision cannot be reset.")

    def prepare(self, training: bool) -> None:
        if training and self.ddp.reducer._rebuild_buckets():  # keeps zeros out of the bucket order
            self.ddp._has_rebuilt_buckets = True
        self._broadcasts_buffers = self.ddp.require_forward_param_sync

    def accumulating(self) -> AbstractContextManager[object]:
        no_sync: AbstractContextManager[object] = self.ddp.no_sync()
        return no_sync

    def reset(self, training: bool) -> None:
        self.ddp.require_forward_param_sync = training or self._broadcasts_buffers
        if training:
            self.ddp.reducer._reset_state()  # also forgets a half-recorded bucket order
            self.ddp._has_rebuilt_buckets = False
        super().reset(training)

    def reset_alone(self) -> None:
        self.ddp.require_forward_param_sync = False  # the peers have had their broadcast
