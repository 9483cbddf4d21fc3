"""Writes whole parameters and optimizer states into this rank's share of a DeepSpeed engine."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep._patching import require


class Fragment(NamedTuple):
    """`parameter.flatten()[start:stop]` lies at `offset` of a flat tensor."""

    parameter: Any
    start: int
    stop: int
    offset: int


def _own_range(parameter: Any) -> tuple[int, int]:
    length, total = int(parameter.ds_tensor.ds_numel), int(parameter.ds_numel)
    start = min(dist.get_rank(parameter.ds_process_group) * length, total)
    return start, min(start + length, total)


@torch.no_grad()
def write_weights(parameter: Any, read: Callable[[int, int], Tensor]) -> None:
    """`read(start, stop)` gives a range of the flattened values."""
    if hasattr(parameter, "ds_tensor"):
        start, stop = _own_range(parameter)
        parameter.ds_tensor.data[: stop - start].copy_(read(start, stop))
    else:
        parameter.data.copy_(read(0, math.prod(parameter.shape)).view(parameter.shape))


class ZeroState:
    def __init__(self, engine: Any) -> None:
        self.engine, self._zero = engine, engine.optimizer
        self.stage = int(engine.zero_optimization_stage())
        self.trains = hasattr(self._zero, "ipg_buckets")

    def probe(self) -> None:
        require(self.engine, "_config")
        stage3 = "_set_fp32_optimizer_param_groups _clear_fp32_optimizer_param_groups"
        stage3 += " _move_state_to_backup_optimizer fp32_partitioned_groups_flat sub_group_to_group_id"
        earlier = "_link_all_hp_params _relink_hp_params_optimizer_state round_robin_bit16_offsets"
        require(self._zero, (stage3 if self.stage == 3 else earlier) * self.trains)

    def is_plain(self) -> bool:
        """Whether data parallelism is all there is, and the state lies in memory as floats."""
        engine, config = self.engine, self.engine._config.zero_config
        offloads = [getattr(o, "device", None) for o in (config.offload_param, config.offload_optimizer)]
        is_quantized = config.zero_quantized_weights or config.zero_quantized_nontrainable_weights
        is_parallel = engine.mp_world_size > 1 or engine.has_moe_layers or engine.pipeline_parallelism
        return not (is_parallel or is_quantized or "nvme" in offloads or engine.load_universal_checkpoint())

    def before_writing(self) -> None:
        if self.stage == 3:
            getattr(self._zero, "parameter_offload", self._zero).partition_all_parameters()

    def after_writing(self, only_weights: bool = False) -> None:
        """Collective."""
        if only_weights and self.trains:  # the first step would bring the optimizer's old weights back
            self._zero.refresh_fp32_params()
        if self.stage == 3:
            for parameter in self.engine.module.parameters():
                if hasattr(parameter, "ds_secondary_tensor"):
                    parameter.ds_secondary_tensor = None
            if persistent := self._zero.persistent_parameters:
                persistent[0].all_gather(persistent)

    def flats(self) -> Iterator[tuple[Tensor, int, list[Any], list[Fragment]]]:
        """Each of the optimizer's flat tensors, with its group's number, its parameters and their places."""
        zero = self._zero
        for index, flat in enumerate(zero.fp32_partitioned_groups_flat if self.stage == 3 else ()):
            fragments, offset = [], 0
            for parameter in zero.fp16_groups[index]:
                fragments.append(Fragment(parameter, *_own_range(parameter), offset))
                offset += int(parameter.ds_tensor.ds_numel)
            yield flat, zero.sub_group_to_group_id[index], zero.fp16_groups[index], fragments
        for index, flat in enumerate(zero.single_partition_of_fp32_groups if self.stage < 3 else ()):
            fragments, low = [], dist.get_rank(zero.real_dp_process_group[index]) * len(flat)
            parameters, offsets = zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index]
            for parameter, offset in zip(parameters, offsets, strict=True):
                start, stop = max(low - offset, 0), min(low + len(flat) - offset, parameter.numel())
                if start < stop:
                    fragments.append(Fragment(parameter, start, stop, offset + start - low))
            yield flat, index, zero.bit16_groups[index], fragments

    def load_optimizer(self, states: dict[int, Any], settings: dict[int, Any], loss_scale: Any) -> None:
        """`states` is by flat tensor, and `settings` by parameter group."""
        zero, inner = self._zero, self._zero.optimizer
        if self.stage == 3:
            zero._set_fp32_optimizer_param_groups()
        own = enumerate(inner.state_dict()["param_groups"])
        groups = [group | settings.get(index, {}) | {"params": group["params"]} for index, group in own]
        inner.load_state_dict({"state": states, "param_groups": groups})
        if self.stage == 3:
            zero._clear_fp32_optimizer_param_groups()
            zero._move_state_to_backup_optimizer()
        else:
            zero._link_all_hp_params()
            zero._relink_hp_params_optimizer_state()
        if loss_scale["dynamic_loss_scale"] == zero.dynamic_loss_scale:  # the precision may have changed
            for name, value in loss_scale.items():
                setattr(zero, name, value)
