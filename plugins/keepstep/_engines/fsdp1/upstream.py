"""Declares for the type checker what FSDP1 leaves unannotated, or sets from outside its classes.

Nothing imports this module at run time.
"""

import torch
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, FullyShardedDataParallel
from torch.distributed.fsdp._exec_order_utils import _ExecOrderData
from torch.distributed.fsdp._flat_param import FlatParameter, FlatParamHandle


class Handle(FlatParamHandle):
    """It gathers and reshards the flat parameter of one unit."""

    flat_param: FlatParameter
    _ran_pre_backward_hook: bool
    _reduce_dtype: torch.dtype
    _fwd_bwd_param_dtype: torch.dtype
    _orig_param_dtype: torch.dtype

    def post_reshard(self) -> None: ...

    def _reset_flat_param_grad_info_if_needed(self) -> None: ...


class Unit(FullyShardedDataParallel):
    """A wrapper. Its `_handle` is None if the wrappers inside it have taken all of its parameters."""

    process_group: ProcessGroup
    compute_device: torch.device
    cpu_offload: CPUOffload
    backward_prefetch: BackwardPrefetch | None
    _handle: Handle
    _exec_order_data: _ExecOrderData
    _sync_gradients: bool
    _post_backward_callback_queued: bool
    _unshard_stream: torch.Stream
    _post_backward_stream: torch.Stream
    _unshard_event: torch.Event | None
    _comm_hook_state: object
