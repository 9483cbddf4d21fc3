"""Names DeepSpeed's classes for the type checker. Nothing imports this module at run time."""

from collections.abc import Sequence

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn
from torch.distributed import ProcessGroup

__all__ = ["DeepSpeedEngine", "ZeroParameter"]


class ZeroParameter(nn.Parameter):
    """A parameter with the attributes that ZeRO-3 sets on it. It is empty unless it is gathered."""

    ds_tensor: "ZeroParameter"  # this rank's padded partition, which has only `ds_numel` of these
    ds_numel: int
    ds_shape: torch.Size
    ds_process_group: ProcessGroup
    ds_status: ZeroParamStatus
    ds_persist: bool  # whether it is small enough to stay gathered
    ds_active_sub_modules: set[int]  # It cannot be partitioned while any module is using it.

    def all_gather(self, param_list: Sequence[Tensor]) -> None: ...

    def partition(self) -> None: ...
