"""FullyShardedDataParallel."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from keepstep._engines.base import Engine, outermost_units, require
from keepstep._errors import UnsupportedError


class FSDP1(Engine):
    name = "FSDP1"
    gathers = swaps_parameters = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.roots = outermost_units(model, lambda module: isinstance(module, FullyShardedDataParallel))
        self.units: list[Any] = list(FullyShardedDataParallel.fsdp_modules(model))
        self.handles = [unit._handle for unit in self.units if unit._handle is not None]
        private = ["_training_state", "_needs_pre_backward_unshard", "_prefetched", "_post_forward_index"]
        for handle in self.handles[:1]:
            require(handle, private, f"torch {torch.__version__}")

    def check_splitting(self) -> None:
        if any(unit.cpu_offload.offload_params for unit in self.units):
            raise UnsupportedError("FSDP1 cannot accumulate gradients with cpu_offload. FSDP2 can.")

    def prepare(self, training: bool) -> None:
        for root in self.roots:
            root.check_is_root()

    def reset(self, training: bool) -> None:
        for unit in self.units:
            unit.training_state = TrainingState.IDLE
            unit._post_backward_callback_queued = False
            order = unit._exec_order_data  # learnt in the first step, which only some ranks may have finished
            order.handles_post_forward_order.clear()
            order.handles_pre_forward_order.clear()
            order._iter = order.current_order_index = 0
        for handle in self.handles:
            if training:
                vars(handle.flat_param).pop("_saved_grad_shard", None)
                handle.flat_param.grad = None
            handle._pre_forward_order_index, handle._needs_pre_forward_unshard = None, False
            _reset_handle(handle)
        super().reset(training)

    def pretend_sharded(self) -> None:
        """For probing on one rank, where FSDP falls back to NO_SHARD."""
        for handle in self.handles:
            handle._sharding_strategy = type(handle._sharding_strategy).FULL_SHARD

    def settle(self) -> None:
        """Reshards the units that this rank left gathered, as after a forward with no backward."""
        for unit in self.units:
            unit.training_state = TrainingState.IDLE
            unit._exec_order_data.handles_post_forward_order.clear()
        for handle in self.handles:
            flat = handle.flat_param
            is_gathered = handle.uses_sharded_strategy and not handle.needs_unshard()
            if (
                is_gathered
                or handle._post_forward_index is not None
                or hasattr(flat, "_post_backward_hook_state")
            ):
                _reset_handle(handle)

    @contextmanager
    def before_each_reduction(self, call: Callable[[], None]) -> Iterator[None]:
        """Calls `call` when a unit's gradient is complete, and before FSDP reduces it."""
        with ExitStack() as hooks:
            for handle in self.handles:
                if handle.flat_param.requires_grad:
                    hooks.enter_context(handle.flat_param.register_hook(lambda _: call()))
            yield


def _reset_handle(handle: Any) -> None:
    flat = handle.flat_param
    if hook_state := vars(flat).pop("_post_backward_hook_state", None):
        hook_state[-1].remove()
    flat._post_backward_called = False
    handle._training_state = HandleTrainingState.IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    # FSDP takes an allocated buffer for gathered weights, even if the gather never ran.
    handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
    handle.post_reshard()
    if handle._uses_param_mixed_precision:
        buffers = [flat._mp_shard, getattr(flat, "_full_param_padded", None)]
        for buffer in (*buffers, getattr(flat, "_full_prec_full_param_padded", None)):
            if buffer is not None and buffer.untyped_storage().size():
                buffer.untyped_storage().resize_(0)
