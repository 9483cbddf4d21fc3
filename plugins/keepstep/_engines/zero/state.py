"""Writes whole parameters and optimizer states into this rank's share of a DeepSpeed engine.

ZeRO's optimizer keeps its copy of the weights in a few *flat* tensors, on each of which the user's
optimizer steps as on one parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep._engines.zero import is_zero3_parameter, upstream
from keepstep._patching import require

if TYPE_CHECKING:
    from keepstep._engines.zero.upstream import DeepSpeedEngine, ZeroParameter

# Given `start` and `stop`, it returns that range of a parameter's flattened values.
Reader = Callable[[int, int], Tensor]


class Fragment(NamedTuple):
    """`parameter.flatten()[start:stop]` lies at `offset` of a flat tensor."""

    parameter: Tensor
    start: int
    stop: int
    offset: int


class Flat(NamedTuple):
    """This rank's partition of some parameters' weights."""

    weights: Tensor
    group: int  # the number of its parameter group
    parameters: Sequence[Tensor]  # Before stage 3, some of them lie wholly on other ranks.
    fragments: list[Fragment]


@torch.no_grad()
def write_weights(parameter: Tensor, read: Reader) -> None:
    """Reads only what this rank holds of the parameter."""
    if is_zero3_parameter(parameter):
        start, stop = _own_range(parameter)
        parameter.ds_tensor.data[: stop - start].copy_(read(start, stop))
    else:
        parameter.data.copy_(read(0, parameter.numel()).view(parameter.shape))


def _own_range(parameter: ZeroParameter) -> tuple[int, int]:
    """Returns the start and stop of this rank's partition, without its padding."""
    length = int(parameter.ds_tensor.ds_numel)
    total = int(parameter.ds_numel)
    start = min(dist.get_rank(parameter.ds_process_group) * length, total)
    return start, min(start + length, total)


class ZeroState:
    """A DeepSpeed engine as the target of a checkpoint."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self._zero = engine.optimizer
        self.stage = int(engine.zero_optimization_stage())
        self.trains = upstream.is_zero_optimizer(self._zero)

    def require_names(self) -> None:
        """Raises UnsupportedError if DeepSpeed lacks a private name that a restore uses."""
        require(self.engine, "_config")
        if self.trains:
            upstream.require_loading(self._zero, self.stage)

    def is_plain(self) -> bool:
        """Whether data parallelism is all there is, and the state lies in memory as floats."""
        engine = self.engine
        config = engine._config.zero_config
        if engine.mp_world_size > 1 or engine.has_moe_layers or engine.pipeline_parallelism:
            return False
        if config.zero_quantized_weights or config.zero_quantized_nontrainable_weights:
            return False
        offloads = (config.offload_param, config.offload_optimizer)
        if any(getattr(offload, "device", None) == "nvme" for offload in offloads):
            return False
        return not engine.load_universal_checkpoint()

    def before_writing(self) -> None:
        """Releases all gathered parameters, which would otherwise keep their old values."""
        if self.stage == 3:
            getattr(self._zero, "parameter_offload", self._zero).partition_all_parameters()

    def after_writing(self, only_weights: bool = False) -> None:
        """Brings DeepSpeed's other copies of the weights up to date. Collective."""
        if only_weights and self.trains:
            # The first step would otherwise bring the optimizer's old weights back.
            self._zero.refresh_fp32_params()
        if self.stage != 3:
            return
        for parameter in self.engine.module.parameters():
            if hasattr(parameter, "ds_secondary_tensor"):  # ZeRO++ keeps a second partition in each node.
                parameter.ds_secondary_tensor = None
        persistent = self._zero.persistent_parameters
        if persistent:
            persistent[0].all_gather(persistent)

    def flats(self) -> list[Flat]:
        """Returns the flat tensors, in the order in which the optimizer numbers its states."""
        if self.stage == 3:
            return list(self._flats_of_stage3())
        return list(self._flats_of_stages_1_and_2())

    def _flats_of_stage3(self) -> Iterator[Flat]:
        """Each parameter is partitioned on its own, and this rank's partitions lie end to end."""
        zero = self._zero
        for index, weights in enumerate(zero.fp32_partitioned_groups_flat):
            fragments = []
            offset = 0
            for parameter in zero.fp16_groups[index]:
                start, stop = _own_range(parameter)
                fragments.append(Fragment(parameter, start, stop, offset))
                offset += int(parameter.ds_tensor.ds_numel)
            yield Flat(weights, zero.sub_group_to_group_id[index], zero.fp16_groups[index], fragments)

    def _flats_of_stages_1_and_2(self) -> Iterator[Flat]:
        """A group's whole parameters lie end to end, and each rank has an equal range of them all."""
        zero = self._zero
        for index, weights in enumerate(zero.single_partition_of_fp32_groups):
            low = dist.get_rank(zero.real_dp_process_group[index]) * len(weights)
            high = low + len(weights)
            parameters = zero.round_robin_bit16_groups[index]
            fragments = []
            for parameter, offset in zip(parameters, upstream.offsets_in_group(zero, index), strict=True):
                start = max(low - offset, 0)
                stop = min(high - offset, parameter.numel())
                if start < stop:
                    fragments.append(Fragment(parameter, start, stop, offset + start - low))
            yield Flat(weights, index, zero.bit16_groups[index], fragments)

    def load_optimizer(
        self,
        states: Mapping[int, Mapping[str, object]],
        settings: Mapping[int, Mapping[str, object]],
        loss_scale: Mapping[str, object],
    ) -> None:
        """Loads `states`, which is by flat tensor, and `settings`, which is by parameter group."""
        zero = self._zero
        if self.stage == 3:
            # Between steps, stage 3 leaves the groups of the user's optimizer empty.
            zero._set_fp32_optimizer_param_groups()
        groups = []
        for index, group in enumerate(zero.optimizer.state_dict()["param_groups"]):
            groups.append({**group, **settings.get(index, {}), "params": group["params"]})
        zero.optimizer.load_state_dict({"state": states, "param_groups": groups})
        if self.stage == 3:
            zero._clear_fp32_optimizer_param_groups()
        upstream.after_loading_states(zero, self.stage)
        # A run that has changed its precision keeps its own loss scaler.
        if loss_scale["dynamic_loss_scale"] == zero.dynamic_loss_scale:
            for name, value in loss_scale.items():
                setattr(zero, name, value)
