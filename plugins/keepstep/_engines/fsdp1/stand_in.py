"""Standing in under FSDP1, whose events are the gather and the reduction of one flat parameter.

FSDP1 reduces only inside a unit's own backward hook, which asserts the unit's phase. So a rank that serves
issues the same collectives itself, and keeps its shard of the result until the pass ends.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import _common_utils, _runtime_utils

from keepstep._engines.fsdp1 import FSDP1, replica_group
from keepstep._engines.stand_in import GATHER, REDUCE, USE, Event, StandIn
from keepstep._errors import UnsupportedError
from keepstep._patching import replaced, require, require_used

if TYPE_CHECKING:
    from keepstep._engines.fsdp1.upstream import Handle, Unit


class FSDP1StandIn(StandIn):
    """An event's index and a bit of `absent` each stand for a unit that has parameters."""

    has_events = True
    engine: FSDP1

    def __init__(self, engine: FSDP1, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        self._units = engine.units_with_handle
        self._handles = engine.handles
        self._index_by_id = {id(handle): index for index, handle in enumerate(self._handles)}
        self._reductions = [Event(REDUCE, (index,)) for index in range(len(self._handles))]
        self.owners = [names.get(unit, names.get(unit.module, "")) for unit in self._units]
        self._has_trained = False
        # The remaining fields describe the pass in progress, by the index of a unit.
        self._reduced: set[int] = set()  # the units to whose gradient this rank has added its own
        self._shards: dict[int, Tensor] = {}  # of the reductions that FSDP has not seen
        self._before_backward: list[Tensor | None] = []  # each flat parameter's gradient

        engine.check_reset(training=False)  # `finish` resets the units that a rank leaves gathered.
        require(_runtime_utils, "_reduce_grad _low_precision_hook_enabled")
        require_used(_runtime_utils, "_unshard_stream _post_backward_stream")
        require(_common_utils, "_no_dispatch_record_stream")
        for index, unit in enumerate(self._units):
            handle = unit._handle
            require(unit, "_sync_gradients _device_handle _comm_hook _comm_hook_state")
            require(unit, "_gradient_predivide_factor _gradient_postdivide_factor")
            require(handle, "_force_full_precision _reduce_dtype _fwd_bwd_param_dtype _orig_param_dtype")
            require(handle, "_use_orig_params _reset_flat_param_grad_info_if_needed _writeback_orig_params")
            require(handle, "_reset_is_grad_none _use_sharded_grad_views _all_gather_flat_param")
            if not handle.uses_sharded_strategy and dist.get_world_size() > 1:
                raise UnsupportedError("FSDP1's NO_SHARD reduces accumulated gradients in place. Use DDP.")
            self.intercept(handle, "_all_gather_flat_param", partial(self._on_gather, index))
        self.intercept(_runtime_utils, "_reduce_grad", self._on_reduce)

    def stop_prefetching(self, until: ExitStack) -> None:
        for unit in self.engine.units:
            until.enter_context(replaced(unit, "backward_prefetch", None))
            until.enter_context(replaced(unit, "forward_prefetch", False))

    def variant(self) -> Hashable:
        """FSDP prefetches in forward only after its first iteration, and does not reduce under `no_sync`."""
        is_syncing = bool(self._units) and self._units[0]._sync_gradients
        # FSDP's own count of iterations will not do: it stays behind on a rank that has had no loss.
        return self._has_trained, is_syncing

    def begin(self, training: bool) -> None:
        # A root's forward makes gathers wait for the optimizer, but this rank may serve one and call no unit.
        for root in self.engine.roots:
            root._unshard_stream.wait_stream(root._device_handle.current_stream())

    def begin_backward(self, has_loss: bool) -> None:
        for handle in self._handles:
            # `no_sync` leaves this set, and FSDP would then insist on a reduced gradient for a skipped unit.
            handle.flat_param._post_backward_called = False  # type: ignore[attr-defined]
            # A `zero_grad` after forward has cleared only the views of the flat gradient.
            if handle.flat_param.grad is not None:
                handle._reset_flat_param_grad_info_if_needed()
        self._before_backward = [handle.flat_param.grad for handle in self._handles]

    @torch.no_grad()
    def end_backward(self, has_loss: bool) -> None:
        """FSDP reduces what `no_sync` has kept only in the unit's backward, which this rank may skip."""
        for index in reversed(range(len(self._units))):
            if index in self._reduced or not self._units[index]._sync_gradients:
                continue
            flat = self._handles[index].flat_param
            if flat.grad is None or flat.grad.shape == flat._local_shard.shape:
                continue
            self.need(self._reductions[index])
            gradient = flat.grad
            flat.grad = None
            self._before_backward[index] = None
            self._reduce_unseen(index, gradient)
            self._reduced.add(index)

    def _on_gather(self, index: int, gather: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
        if not self.is_managed:
            self.need(Event(GATHER, (index,), output.dtype))
            return gather(output)
        # Autograd has saved views of `output`, and a write through `data` does not count as a change.
        output.data.copy_(self.need(Event(USE, (index,), output.dtype)))
        return output

    def _on_reduce(self, reduce: Callable[[Unit, Handle], None], unit: Unit, handle: Handle) -> None:
        index = self._index_by_id.get(id(handle))
        if index is not None:  # Otherwise the unit belongs to another model.
            self.need(self._reductions[index])
            self._reduced.add(index)
        reduce(unit, handle)

    @torch.no_grad()
    def fetch(self, events: Sequence[Event]) -> list[Tensor]:
        return [_gather(self._units[event.indices[0]], event.dtype) for event in events]

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        (index,) = event.indices
        if event.kind == GATHER:
            _gather(self._units[index], event.dtype)
        elif self._units[index]._sync_gradients:  # Otherwise the event is left over, and no rank needs it.
            self._reduce_unseen(index, None)

    def _reduce_unseen(self, index: int, gradient: Tensor | None) -> None:
        """Reduces on FSDP's stream but without FSDP, and keeps the result for `finish`."""
        unit = self._units[index]
        stream = unit._post_backward_stream
        if gradient is not None:
            stream.wait_stream(unit._device_handle.current_stream())
            _common_utils._no_dispatch_record_stream(gradient, stream)
        with unit._device_handle.stream(stream):
            shard = _reduce(unit, gradient)
            if index in self._shards:
                self._shards[index].add_(shard)
            else:
                self._shards[index] = shard

    def absent(self) -> int:
        return sum(1 << index for index in self._shards.keys() - self._reduced)

    @torch.no_grad()
    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        if is_irregular:
            self.engine.reshard_leftovers()
        if is_irregular or self._shards:
            for root in self.engine.roots:
                current = root._device_handle.current_stream()
                current.wait_stream(root._post_backward_stream)
                # The optimizer must not write to a shard that a gather for a peer has yet to read.
                current.wait_stream(root._unshard_stream)
        for index in range(len(self._handles)):
            if index in self._shards or index not in self._reduced:
                self._complete_gradient(index, is_unused=bool(absent_everywhere >> index & 1))
        self._has_trained |= bool(self._before_backward)
        self._forget_pass()

    def _complete_gradient(self, index: int, is_unused: bool) -> None:
        """Gives a unit the gradient that it would have if FSDP had made all of its reductions."""
        handle = self._handles[index]
        flat = handle.flat_param
        has_shard = index in self._shards
        # FSDP drops the accumulated gradient of a unit whose backward ran but touched no parameter.
        is_lost = (
            flat.grad is None and bool(self._before_backward) and self._before_backward[index] is not None
        )
        if is_lost:
            flat.grad = self._before_backward[index]
        elif handle._use_orig_params and has_shard and index not in self._reduced:
            # `zero_grad` clears only the views of a flat gradient. FSDP would notice at its next gather.
            handle._reset_flat_param_grad_info_if_needed()
            handle._writeback_orig_params()
        if has_shard and not is_unused:
            _accumulate(handle, self._shards[index])
        if handle._use_orig_params and (is_lost or has_shard):
            handle._use_sharded_grad_views()

    def abandon(self) -> None:
        self._forget_pass()
        self._has_trained = False  # The engine's reset has put it back to its first iteration.

    def _forget_pass(self) -> None:
        self._reduced = set()
        self._shards = {}
        self._before_backward = []

    def modules(self, event: Event) -> Iterable[str]:
        return [self.owners[event.indices[0]]]


def _gather(unit: Unit, dtype: torch.dtype | None) -> Tensor:
    """Returns the whole flat parameter. It uses the operator that FSDP would, or peers' would not match."""
    handle = unit._handle
    with unit._device_handle.stream(unit._unshard_stream):
        shard = handle.flat_param._local_shard.to(handle.device, dtype)
        output = shard.new_empty(shard.numel() * handle.world_size)
        if shard.is_cpu:
            dist.all_gather(list(output.chunk(handle.world_size)), shard, handle.process_group)
        else:
            dist.all_gather_into_tensor(output, shard, handle.process_group)
    return output


def _reduce(unit: Unit, gradient: Tensor | None) -> Tensor:
    """Returns this rank's shard of the ranks' mean gradient, as FSDP's `_reduce_grad` computes it.

    A rank with no `gradient` adds zeros.
    """
    handle = unit._handle
    local_shard = handle.flat_param._local_shard
    shard = torch.empty(local_shard.numel(), dtype=_reduction_dtype(unit), device=handle.device)
    padded = shard.new_zeros(shard.numel() * handle.world_size)
    if gradient is not None:
        padded[: gradient.numel()] = gradient
    if unit._comm_hook is not None:
        unit._comm_hook(unit._comm_hook_state, padded, shard)
        return shard.to(local_shard.dtype)
    if gradient is not None:
        padded.div_(unit._gradient_predivide_factor)
    dist.reduce_scatter_tensor(shard, padded, group=handle.process_group)
    replicas = replica_group(unit)
    if replicas is not None:
        dist.all_reduce(shard, group=replicas)
    shard.div_(unit._gradient_postdivide_factor)
    return shard.to(local_shard.dtype)


def _reduction_dtype(unit: Unit) -> torch.dtype:
    if unit._handle._force_full_precision:
        return unit._handle._orig_param_dtype
    if _runtime_utils._low_precision_hook_enabled(unit):  # The hook does its own casting.
        return unit._handle._fwd_bwd_param_dtype
    return unit._handle._reduce_dtype


def _accumulate(handle: Handle, shard: Tensor) -> None:
    flat = handle.flat_param
    shard = shard.to(flat.device)
    if flat.grad is None:
        flat.grad = shard
    else:
        flat.grad.add_(shard)
    if handle._use_orig_params:
        # FSDP hides the gradient of an original parameter that had none, until a reduction says otherwise.
        with replaced(handle, "_training_state", type(handle._training_state).BACKWARD_POST):
            handle._reset_is_grad_none()
