"""Standing in under ZeRO.

DeepSpeed puts gradients into a bucket in the order in which they arrive, and reduces it when it is full.
Ranks that skip different parameters would add up unrelated gradients, so all must fill their buckets in one
order.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from keepstep._engines.stand_in import FLUSH, GATHER, REDUCE, USE, Event, StandIn, thawed
from keepstep._engines.zero import Zero, Zero3, is_zero3_parameter, upstream
from keepstep._errors import UnsupportedError
from keepstep._patching import overridden, require
from keepstep._tree import own_parameters

if TYPE_CHECKING:
    from keepstep._engines.zero.upstream import ZeroParameter

_FLUSH_BUCKETS = Event(FLUSH)
# This kind of event is `parameter.all_gather()`, for a weight that is read outside its own module. It issues
# other collectives than a gather of the coordinator's.
_DIRECT_GATHER = "direct"


class ZeroStandIn(StandIn):
    """Stage 2, and the gradients of stage 3. An event's indices are those of parameters.

    DeepSpeed takes each parameter's gradient once between two flushes of its buckets.
    """

    has_events = True
    engine: Zero

    def __init__(self, engine: Zero, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        self._zero = engine.optimizer
        owners = {
            parameter: name for module, name in names.items() for _, parameter in own_parameters(module)
        }
        self._parameters: list[Any] = list(owners)  # Only under stage 3 is each a ZeroParameter.
        self._owner_names = list(owners.values())
        self._index_by_id = {id(parameter): index for index, parameter in enumerate(owners)}
        self._reductions = [Event(REDUCE, (index,)) for index in range(len(owners))]
        # Stages 1 and 2 must be told the number of a parameter's group. Stage 3 has no such groups.
        self._group_by_id: dict[int, int] = {}
        for number, group in enumerate(getattr(self._zero, "bit16_groups", ())):
            self._group_by_id.update(dict.fromkeys(map(id, group), number))
        # The remaining fields describe the pass in progress, by the index of a parameter.
        self._added: set[int] = set()  # to the buckets, since they were last flushed
        self._late_gradients: dict[int, Tensor] = {}  # that came after this rank had served zeros
        self._has_flushed = False
        self._late_hooks = cleanup.enter_context(ExitStack())

        model = engine.model
        is_sequence_parallel = getattr(model, "sequence_parallel_size", 1) > 1
        if model.has_moe_layers or model.pipeline_parallelism or is_sequence_parallel:
            raise UnsupportedError("DeepSpeed's expert, pipeline and sequence parallelism move activations.")
        if getattr(self._zero, "swap_optimizer", False):
            raise UnsupportedError("DeepSpeed's NVMe offload has not been tested.")
        if engine.trains:
            upstream.require_buckets(self._zero, engine.stage)
            upstream.require_backward(model)
            self.intercept(self._zero, "reduce_independent_p_g_buckets_and_remove_grads", self._on_gradient)
            self._intercept_flush()

    def _intercept_flush(self) -> None:
        self.intercept(self._zero, "overlapping_partition_gradients_reduce_epilogue", self._on_flush)

    def begin_backward(self, has_loss: bool) -> None:
        # This rank may serve a flush before its own backward has told the optimizer of the boundary.
        upstream.set_boundary(self._zero, self.engine.closes_window())
        self._has_flushed = False
        if not has_loss:
            upstream.enter_backward_without_outputs(self.engine.model)

    def _on_gradient(self, add: Callable[..., None], parameter: Tensor, *group: int) -> None:
        """Takes the place of DeepSpeed's `add`, and adds the gradient to a bucket when it is its turn."""
        index = self._index_by_id[id(parameter)]
        gradient = self._late_gradients.pop(index, None)
        if gradient is None and index in self._added:  # The parameter has a second gradient in one backward.
            if self.engine.stage == 2:
                add(parameter, *group)  # DeepSpeed refuses that, in its own words.
                return
            if self._is_in_a_bucket(parameter):
                # Autograd has added the gradient to the one in the bucket, but peers expect a second event.
                self.need(self._reductions[index])
                self._add(index, None)
                return
        if gradient is None:
            # A flush that this rank serves while it waits for its turn would clear the gradient.
            gradient = parameter.grad
            parameter.grad = None
        if gradient is not None:
            self.need(self._reductions[index])
            self._add(index, gradient)

    def _is_in_a_bucket(self, parameter: Tensor) -> bool:
        return any(
            other is parameter for bucket in self._zero.ipg_buckets.values() for other in bucket.params
        )

    def _on_flush(self, flush: Callable[[], None]) -> None:
        self.need(_FLUSH_BUCKETS)
        self._flush()

    def _add(self, index: int, gradient: Tensor | None) -> None:
        """Adds a gradient to DeepSpeed's buckets, or zeros for None. A full bucket is reduced."""
        parameter = self._parameters[index]
        if index in self._added:
            self._flush()
        if gradient is None:
            gradient = parameter.new_zeros(getattr(parameter, "ds_shape", parameter.shape))
        if gradient.shape == parameter.shape:
            parameter.grad = gradient
        else:
            # A partitioned parameter is empty, and torch would refuse a gradient of another shape.
            parameter.grad = torch.empty_like(parameter)
            parameter.grad.data = gradient
        if self.engine.stage == 2:
            upstream.allocate_buckets(self._zero)
            self._zero.reduce_independent_p_g_buckets_and_remove_grads(
                parameter, self._group_by_id[id(parameter)]
            )
        else:
            self._zero.reduce_independent_p_g_buckets_and_remove_grads(parameter)
        self._added.add(index)

    def _flush(self) -> None:
        with ExitStack() as contexts:
            if self.engine.stage == 2:
                # Without a gradient since the last flush, no bucket has been allocated.
                upstream.allocate_buckets(self._zero)
                if self._has_flushed:
                    contexts.enter_context(upstream.adding_to_last_flush(self._zero))
            self._zero.overlapping_partition_gradients_reduce_epilogue()
        self._has_flushed = True
        self._added.clear()
        self._late_hooks.close()

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        if event.kind == FLUSH:
            self._flush()
            return
        (index,) = event.indices
        self._add(index, None)
        parameter = self._parameters[index]
        with thawed(parameter):
            self._late_hooks.enter_context(parameter.register_hook(partial(self._keep_late_gradient, index)))

    def _keep_late_gradient(self, index: int, gradient: Tensor) -> Tensor:
        """This rank's own gradient has come after all, and autograd must not add it to the reduced one."""
        self._late_gradients[index] = gradient.clone(memory_format=torch.contiguous_format)
        return torch.zeros_like(gradient)

    def abandon(self) -> None:
        self._added = set()
        self._late_gradients = {}
        self._late_hooks.close()

    def modules(self, event: Event) -> Iterable[str]:
        return {self._owner_names[index] for index in event.indices}


class Zero1StandIn(ZeroStandIn):
    """Stage 1 keeps whole gradients anyway, so each can wait for its turn in a fixed order.

    That order is from the last parameter to the first, in which backward mostly reaches them.
    """

    has_events = False

    def __init__(self, engine: Zero, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        self._waiting: list[Tensor] = []  # the parameters that are not yet in a bucket
        self._ready: set[int] = set()  # the ids of those that have a gradient

    def _intercept_flush(self) -> None:
        require(self._zero, "get_gradient_for_reduction _fill_param_grad_accum_attribute")
        self.intercept(self._zero, "reduce_gradients", self._reduce_the_rest)

    def begin_backward(self, has_loss: bool) -> None:
        super().begin_backward(has_loss)
        self._waiting = [parameter for parameter in self._parameters if id(parameter) in self._group_by_id]
        self._ready = set()

    def _on_gradient(self, add: Callable[..., None], parameter: Tensor, *group: int) -> None:
        self._ready.add(id(parameter))
        while self._waiting and id(self._waiting[-1]) in self._ready:
            ready = self._waiting.pop()
            add(ready, self._group_by_id[id(ready)])

    @torch.no_grad()
    def _reduce_the_rest(self, reduce_gradients: Callable[..., None], **options: object) -> None:
        """DeepSpeed's own `reduce_gradients` would leave out the parameters that have no gradient."""
        zero = self._zero
        upstream.allocate_buckets(zero)
        while self._waiting:
            parameter = self._waiting.pop()
            if zero.get_gradient_for_reduction(parameter) is None:
                parameter.grad = torch.zeros_like(parameter)
                if zero.use_grad_accum_attribute:
                    zero._fill_param_grad_accum_attribute(parameter)
            zero.reduce_independent_p_g_buckets_and_remove_grads(parameter, self._group_by_id[id(parameter)])
        zero.overlapping_partition_gradients_reduce_epilogue()


class Zero3StandIn(ZeroStandIn):
    """Adds the gathers of stage 3, each of which has the indices of the parameters that go together."""

    prefetches_in_forward = True
    engine: Zero3

    def __init__(self, engine: Zero3, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        self._coordinator = engine.coordinator
        self._status = engine.status
        # The coordinator's module has imported all of DeepSpeed's functions that are needed here.
        self._deepspeed = sys.modules[type(self._coordinator).__module__]

        require(engine.offload, "_prefetch_bucket_sz")
        require(self._deepspeed.Init, "_all_gather")
        require(self._coordinator, "fetch_sub_module reset_step")
        require(self._coordinator, "_PartitionedParameterCoordinator__all_gather_params")
        require(self._coordinator, "_PartitionedParameterCoordinator__allgather_stream")
        require(self._coordinator, "_PartitionedParameterCoordinator__ongoing_fetch_events")
        require(self._coordinator, "_PartitionedParameterCoordinator__max_ongoing_fetch_events")
        self.prefetch_budget = int(engine.offload._prefetch_bucket_sz) // 2  # Two fetches are alive at once.
        if engine.offload.zero_param_parallel_group is not None or engine.offload.offload_device == "nvme":
            raise UnsupportedError("with ZeRO++ hpZ or NVMe offload, a skipped module has no shard to give.")
        self.intercept(
            self._coordinator, "_PartitionedParameterCoordinator__all_gather_params", self._on_gather
        )
        self.intercept(self._deepspeed.Init, "_all_gather", self._on_direct_gather)
        # The trace only steers this rank's own prefetching now, so it need not match the other ranks'.
        self.intercept(self._deepspeed, "assert_ints_same_as_other_ranks", lambda *_: None)

    def stop_prefetching(self, until: ExitStack) -> None:
        coordinator = self._coordinator
        self.engine.forget_trace()
        until.enter_context(
            overridden(coordinator, "reset_step", lambda: None)
        )  # It would start a new trace.
        self.intercept(coordinator, "fetch_sub_module", self._on_use, until)
        self.intercept(coordinator, "_PartitionedParameterCoordinator__release_param", _on_release, until)

    def variant(self) -> Hashable:
        return self._coordinator.is_complete_trace(), self._coordinator.is_record_trace()

    def begin(self, training: bool) -> None:
        if self.is_managed:  # No USE event covers the persistent parameters.
            self._gather_persistent()

    def _gather_persistent(self) -> None:
        persistent = self.engine.offload.persistent_parameters
        if any(map(self._is_partitioned, persistent)):
            persistent[0].all_gather(persistent)

    def _is_partitioned(self, parameter: ZeroParameter) -> bool:
        return parameter.ds_status is self._status.NOT_AVAILABLE

    def _sorted_indices(self, parameters: Iterable[ZeroParameter]) -> tuple[int, ...]:
        return tuple(sorted({self._index_by_id[id(parameter)] for parameter in parameters}))

    def _on_gather(self, gather: Callable[..., None], parameters: set[ZeroParameter], forward: bool) -> None:
        indices = self._sorted_indices(filter(self._is_partitioned, parameters))
        if indices:
            self.need(Event(GATHER, indices))
        gather(parameters, forward)

    def _on_direct_gather(
        self, gather: Callable[..., object], init: object, parameters: list[ZeroParameter], **options: object
    ) -> object:
        wanted = [parameter for parameter in parameters if self._is_partitioned(parameter)]
        if not wanted or any(id(parameter) not in self._index_by_id for parameter in wanted):
            # A gather for another model cannot be served, so it counts as the user's own collective.
            self.is_watching = True
            return gather(init, parameters, **options)
        self.need(Event(_DIRECT_GATHER, tuple(self._index_by_id[id(parameter)] for parameter in wanted)))
        # An asynchronous gather issues other collectives than the one that peers serve. So this one blocks,
        # and leaves its caller no handle to wait for.
        gather(init, wanted, hierarchy=0)
        if options.get("async_op"):
            return []
        return None

    def _on_use(self, fetch_sub_module: Callable[..., None], module: nn.Module, forward: bool) -> None:
        """Fills a module's parameters from the scheduler's fetch, so that DeepSpeed finds them gathered."""
        own = self._deepspeed.iter_params(module, recurse=self._deepspeed.z3_leaf_module(module))
        used = [parameter for parameter in own if not parameter.ds_persist]
        if any(map(self._is_partitioned, used)):
            indices = self._sorted_indices(used)
            for index, values in zip(indices, self.need(Event(USE, indices)), strict=True):
                parameter = self._parameters[index]
                if self._is_partitioned(parameter):
                    parameter.data = values
                    parameter.ds_status = self._status.AVAILABLE
        fetch_sub_module(module, forward)

    def fetch(self, events: Sequence[Event]) -> list[list[Tensor]]:
        indices = sorted({index for event in events for index in event.indices})
        values = dict(zip(indices, self._gather_unseen(indices, directly=False), strict=True))
        return [[values[index] for index in event.indices] for event in events]

    def serve(self, event: Event) -> None:
        if event.kind in (REDUCE, FLUSH):
            super().serve(event)
        else:
            self._gather_unseen(event.indices, directly=event.kind == _DIRECT_GATHER)

    @torch.no_grad()
    def _gather_unseen(self, indices: Sequence[int], directly: bool) -> list[Tensor]:
        """Has DeepSpeed gather parameters as if they were partitioned, and puts them back as they were."""
        parameters: list[ZeroParameter] = [self._parameters[index] for index in indices]
        accelerator = self._deepspeed.get_accelerator()
        stream = self._coordinator._PartitionedParameterCoordinator__allgather_stream
        with accelerator.stream(stream):
            self._wait_for(parameters)
        before = [(parameter.data, parameter.ds_status) for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.data = parameter.data.new_empty(0)
                parameter.ds_status = self._status.NOT_AVAILABLE
            if directly:
                parameters[0].all_gather(parameters)
            else:
                self._coordinator._PartitionedParameterCoordinator__all_gather_params(set(parameters), True)
                with accelerator.stream(stream):
                    self._wait_for(parameters)
                    self._limit_fetches()
            return [parameter.data for parameter in parameters]
        finally:
            for parameter, (values, status) in zip(parameters, before, strict=True):
                parameter.data = values
                parameter.ds_status = status

    def _limit_fetches(self) -> None:
        """Applies DeepSpeed's limit on fetches in flight, each of which holds its memory until it ends.

        DeepSpeed itself checks that limit only for the gathers that it waits for.
        """
        accelerator = self._deepspeed.get_accelerator()
        if accelerator.handles_memory_backpressure():
            return
        events = self._coordinator._PartitionedParameterCoordinator__ongoing_fetch_events
        limit = self._coordinator._PartitionedParameterCoordinator__max_ongoing_fetch_events
        while events and events[0].query():
            events.popleft()
        events.append(accelerator.Event())
        events[-1].record()
        while len(events) > limit + 1:
            events.popleft().synchronize()

    def _wait_for(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter in self.engine.in_flight:
                self.engine.in_flight.pop(parameter).wait()

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        """The trace and the gathered parameters decide the collectives outside a pass, as in a save."""
        if not is_irregular:
            return
        self._wait_for(list(self.engine.in_flight))
        self.engine.forget_trace()
        for parameter in self._parameters:
            if is_zero3_parameter(parameter) and not self._is_partitioned(parameter):
                parameter.ds_active_sub_modules.clear()
                if not (self.is_managed and parameter.ds_persist):
                    parameter.partition()
        self._gather_persistent()

    def size(self, event: Event) -> int:
        return sum(int(self._parameters[index].ds_numel) for index in event.indices)


def _on_release(release: Callable[..., None], parameter: ZeroParameter, *args: object) -> None:
    """With no trace, DeepSpeed releases even the small parameters that it is meant to keep."""
    if not parameter.ds_persist:
        release(parameter, *args)
