"""Standing in for an FSDP1 unit. What a rank reduces for its peers is kept aside until the pass ends."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import _common_utils, _runtime_utils

from keepstep._engines.stand_in import GATHER, REDUCE, USE, Event, StandIn, bits
from keepstep._errors import UnsupportedError
from keepstep._patching import replaced, require, require_used


class FSDP1StandIn(StandIn):
    has_events = True

    def set_up(self) -> None:
        self._handles = self.engine.handles
        self._units = [unit for unit in self.engine.units if unit._handle is not None]
        self._index = {id(handle): index for index, handle in enumerate(self._handles)}
        self.owners = [self.names.get(unit, self.names.get(unit.module, "")) for unit in self._units]
        self._has_trained = False  # FSDP prefetches in forward only after its first iteration
        self._served: dict[int, Tensor] = {}
        self._reduced: set[int] = set()
        self._earlier: list[Tensor | None] = []
        self.engine.check_reset(training=False)  # `finish` resets the units that a rank leaves gathered
        require(_runtime_utils, "_low_precision_hook_enabled")
        require_used(_runtime_utils, "_unshard_stream _post_backward_stream")
        require(_common_utils, "_no_dispatch_record_stream")
        for index, (unit, handle) in enumerate(zip(self._units, self._handles, strict=True)):
            require(unit, "_sync_gradients _device_handle _comm_hook _comm_hook_state")
            require(unit, "_gradient_predivide_factor _gradient_postdivide_factor")
            require(handle, "_force_full_precision _reduce_dtype _fwd_bwd_param_dtype _orig_param_dtype")
            require(handle, "_use_orig_params _reset_flat_param_grad_info_if_needed _writeback_orig_params")
            require(handle, "_reset_is_grad_none _use_sharded_grad_views")
            if not handle.uses_sharded_strategy and dist.get_world_size() > 1:
                raise UnsupportedError("FSDP1's NO_SHARD reduces accumulated gradients in place. Use DDP.")
            self.intercept(handle, "_all_gather_flat_param", partial(self._on_gather, index))
        self.intercept(_runtime_utils, "_reduce_grad", self._on_reduce)

    def stop_prefetching(self, until: ExitStack) -> None:
        for unit in self.engine.units:
            until.enter_context(replaced(unit, "backward_prefetch", None))
            until.enter_context(replaced(unit, "forward_prefetch", False))

    def variant(self) -> Hashable:
        # FSDP's own count of iterations will not do: it stays behind on a rank that has had no loss.
        return self._has_trained, bool(self._units and self._units[0]._sync_gradients)

    def begin(self, training: bool) -> None:
        for root in self.engine.roots:  # a rank that calls no unit has not waited for the optimizer
            root._unshard_stream.wait_stream(root._device_handle.current_stream())

    def begin_backward(self, has_loss: bool) -> None:
        for handle in self._handles:
            # `no_sync` leaves this set, and FSDP would then insist on a reduced gradient for a skipped unit.
            handle.flat_param._post_backward_called = False
            if handle.flat_param.grad is not None:  # a `zero_grad` after forward has cleared only its views
                handle._reset_flat_param_grad_info_if_needed()
        self._earlier = [handle.flat_param.grad for handle in self._handles]

    @torch.no_grad()
    def end_backward(self, has_loss: bool) -> None:
        """FSDP reduces what `no_sync` has kept only in the unit's backward, which this rank may skip."""
        for index, (unit, handle) in reversed(list(enumerate(zip(self._units, self._handles, strict=True)))):
            flat = handle.flat_param
            is_whole = flat.grad is not None and flat.grad.shape != flat._local_shard.shape
            if index in self._reduced or not (unit._sync_gradients and is_whole):
                continue
            self.need((REDUCE, index))
            gradient, flat.grad, self._earlier[index] = flat.grad, None, None
            self._reduce_aside(index, gradient)
            self._reduced.add(index)

    def _on_gather(self, index: int, gather: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
        if not self.is_managed:
            self.need((GATHER, (index, output.dtype)))
            return gather(output)
        output.data.copy_(self.need((USE, (index, output.dtype))))  # autograd has saved `output`
        return output

    def _on_reduce(self, reduce: Callable[[Any, Any], None], unit: Any, handle: Any) -> None:
        if (index := self._index.get(id(handle))) is not None:
            self.need((REDUCE, index))
            self._reduced.add(index)
        reduce(unit, handle)

    @torch.no_grad()
    def fetch(self, keys: Sequence[Any]) -> list[Any]:
        outputs = []
        for index, dtype in keys:
            unit, handle = self._units[index], self._handles[index]
            with unit._device_handle.stream(unit._unshard_stream):
                shard = handle.flat_param._local_shard.to(handle.device, dtype)
                outputs.append(output := shard.new_empty(shard.numel() * handle.world_size))
                if shard.is_cpu:  # the same operator as FSDP's, or the two would not match
                    dist.all_gather(list(output.chunk(handle.world_size)), shard, handle.process_group)
                else:
                    dist.all_gather_into_tensor(output, shard, handle.process_group)
        return outputs

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        kind, index = event
        if kind == GATHER:
            self.fetch([index])
        elif self._units[index]._sync_gradients:  # otherwise no rank needs this step of the plan
            self._reduce_aside(index, None)

    def _reduce_aside(self, index: int, gradient: Tensor | None) -> None:
        unit, handle = self._units[index], self._handles[index]
        stream = unit._post_backward_stream
        if gradient is not None:
            stream.wait_stream(unit._device_handle.current_stream())
            _common_utils._no_dispatch_record_stream(gradient, stream)
        with unit._device_handle.stream(stream):
            shard, earlier = _reduce(unit, handle, gradient), self._served.get(index)
            self._served[index] = shard if earlier is None else earlier.add_(shard)

    def absent(self) -> int:
        return sum(1 << index for index in self._served.keys() - self._reduced)

    @torch.no_grad()
    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        if is_irregular:
            self.engine.settle()
        for root in self.engine.roots if is_irregular or self._served else ():
            root._device_handle.current_stream().wait_stream(root._post_backward_stream)
            # The optimizer must not write to a shard that a gather for a peer has yet to read.
            root._device_handle.current_stream().wait_stream(root._unshard_stream)
        unused, has_trained = set(bits(absent_everywhere)), self._has_trained or bool(self._earlier)
        for index, handle in enumerate(self._handles):
            if index in self._reduced and index not in self._served:
                continue
            flat, shard = handle.flat_param, None if index in unused else self._served.get(index)
            # FSDP drops the accumulated gradient of a unit whose backward ran but touched no parameter.
            is_lost = flat.grad is None and self._earlier and self._earlier[index] is not None
            if is_lost:
                flat.grad = self._earlier[index]
            elif handle._use_orig_params and index in self._served and index not in self._reduced:
                # `zero_grad` clears only the views of a flat gradient. FSDP would notice at its next gather.
                handle._reset_flat_param_grad_info_if_needed()
                handle._writeback_orig_params()
            if shard is not None:
                shard = shard.to(flat.device)
                flat.grad = shard if flat.grad is None else flat.grad.add_(shard)
            if handle._use_orig_params and shard is not None:
                with replaced(handle, "_training_state", type(handle._training_state).BACKWARD_POST):
                    handle._reset_is_grad_none()
            if handle._use_orig_params and (is_lost or index in self._served):
                handle._use_sharded_grad_views()
        self.abandon()
        self._has_trained = has_trained

    def abandon(self) -> None:
        self._served, self._reduced, self._earlier = {}, set(), []
        self._has_trained = False

    def place(self, event: Event) -> int:
        return int(event[1] if event[0] == REDUCE else event[1][0])


def _reduce(unit: Any, handle: Any, gradient: Tensor | None) -> Tensor:
    """This rank's shard of all ranks' gradient. Without one of its own, it adds zeros."""
    flat = handle.flat_param
    dtype = handle._reduce_dtype
    if _runtime_utils._low_precision_hook_enabled(unit):
        dtype = handle._fwd_bwd_param_dtype
    if handle._force_full_precision:
        dtype = handle._orig_param_dtype
    shard = torch.empty(flat._local_shard.numel(), dtype=dtype, device=handle.device)
    padded = shard.new_zeros(shard.numel() * handle.world_size)
    if gradient is not None:
        padded[: gradient.numel()] = gradient
    if unit._comm_hook is not None:
        unit._comm_hook(unit._comm_hook_state, padded, shard)
    else:
        if gradient is not None:
            padded.div_(unit._gradient_predivide_factor)
        dist.reduce_scatter_tensor(shard, padded, group=handle.process_group)
        if replicas := getattr(unit, "_inter_node_pg", None):
            dist.all_reduce(shard, group=replicas)
        shard.div_(unit._gradient_postdivide_factor)
    return shard.to(flat._local_shard.dtype)
