"""FullyShardedDataParallel."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState


def roots(model: nn.Module) -> list[FullyShardedDataParallel]:
    """The outermost wrappers. Composer makes one for each child of the model."""
    if isinstance(model, FullyShardedDataParallel):
        return [model]
    return list(dict.fromkeys(root for child in model.children() for root in roots(child)))


def _units(root: nn.Module) -> list[Any]:
    return list(FullyShardedDataParallel.fsdp_modules(root))


@contextmanager
def before_each_reduction(root: FullyShardedDataParallel, call: Callable[[], None]) -> Iterator[None]:
    """Calls `call` when a unit's gradient is complete, and before FSDP reduces it."""
    with ExitStack() as hooks:
        for unit in _units(root):
            if unit._handle is not None and unit._handle.flat_param.requires_grad:
                hooks.enter_context(unit._handle.flat_param.register_hook(lambda _: call()))
        yield


def reset(root: FullyShardedDataParallel) -> None:
    """Returns to "between steps, no gradients" from any point of a step. Issues no collective."""
    root.check_is_root()
    for unit in _units(root):
        unit.training_state = TrainingState.IDLE
        unit._post_backward_callback_queued = False
        unit._exec_order_data.handles_post_forward_order.clear()
        if unit._handle is not None:
            _reset_handle(unit._handle)
    root.zero_grad(set_to_none=True)


def _reset_handle(handle: Any) -> None:
    flat = handle.flat_param
    if hook_state := vars(flat).pop("_post_backward_hook_state", None):
        hook_state[-1].remove()
    vars(flat).pop("_saved_grad_shard", None)
    flat.grad = None
    flat._post_backward_called = False
    handle._training_state = HandleTrainingState.IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    # FSDP takes an allocated buffer for gathered weights, even if the gather never ran.
    handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
    handle.post_reshard()
