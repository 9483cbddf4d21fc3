"""Standing in under ZeRO, whose buckets fill in the order of arrival. So all ranks need one order."""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines.stand_in import FLUSH, GATHER, REDUCE, USE, Event, StandIn, thawed
from keepstep._engines.zero import PRIVATE
from keepstep._errors import UnsupportedError
from keepstep._patching import overridden, require
from keepstep._tree import own_parameters

_ADD_TO_BUCKET = "reduce_independent_p_g_buckets_and_remove_grads"
_EMPTY_BUCKETS = "overlapping_partition_gradients_reduce_epilogue"
_DIRECT = "direct"  # `parameter.all_gather()`, for a weight that is read outside its own module


class ZeroStandIn(StandIn):
    """Stage 2, and the gradients of stage 3. A *round* lasts until the buckets are flushed."""

    has_events = True

    def set_up(self) -> None:
        self._zero, model = self.engine.optimizer, self.engine.model
        owned = {id(p): (p, name) for m, name in self.names.items() for _, p in own_parameters(m)}
        self._parameters: list[Any] = [parameter for parameter, _ in owned.values()]
        self._owners = [name for _, name in owned.values()]
        self._index = {key: index for index, key in enumerate(owned)}
        groups = enumerate(getattr(self._zero, "bit16_groups", ()))
        self._group_argument = {id(parameter): (number,) for number, group in groups for parameter in group}
        self._round: set[int] = set()
        self._late: dict[int, Tensor] = {}
        self._diverting = self.cleanup.enter_context(ExitStack())
        is_sequence_parallel = getattr(model, "sequence_parallel_size", 1) > 1
        if model.has_moe_layers or model.pipeline_parallelism or is_sequence_parallel:
            raise UnsupportedError("DeepSpeed's expert, pipeline and sequence parallelism move activations.")
        if getattr(self._zero, "swap_optimizer", False):
            raise UnsupportedError("DeepSpeed's NVMe offload has not been tested.")
        if self.engine.trains:
            require(model, "_backward_prologue")
            require(self._zero, f"{_EMPTY_BUCKETS}{' setup_buckets' * (self.engine.stage < 3)}")
            self._intercept_gradients()

    def _intercept_gradients(self) -> None:
        self.intercept(self._zero, _ADD_TO_BUCKET, self._on_gradient)
        self.intercept(self._zero, _EMPTY_BUCKETS, self._on_flush)

    def begin_backward(self, has_loss: bool) -> None:
        self._zero.set_gradient_accumulation_boundary(self.engine.closes_window())
        if not has_loss:  # the engine would run it from a hook on the model's output
            self.engine.model._backward_prologue()

    def _on_gradient(self, add: Callable[..., None], parameter: Any, *group: int) -> None:
        index = self._index[id(parameter)]
        gradient = self._late.pop(index, None)
        if gradient is None and index in self._round:  # twice in one backward
            if self.engine.stage == 2:
                return add(parameter, *group)  # which DeepSpeed refuses, in its own words
            buckets = self._zero.ipg_buckets.values()
            if any(other is parameter for bucket in buckets for other in bucket.params):
                self.need((REDUCE, index))
                return self._feed(index, None)  # autograd has added it to what is in the bucket
        if gradient is None:
            gradient, parameter.grad = parameter.grad, None  # a flush for a peer would clear it
        if gradient is not None:
            self.need((REDUCE, index))
            self._feed(index, gradient)

    def _on_flush(self, _: object) -> None:
        self.need((FLUSH, None))
        self._flush()

    def _feed(self, index: int, gradient: Tensor | None) -> None:
        parameter = self._parameters[index]
        if index in self._round:
            self._flush()
        if gradient is None:
            gradient = parameter.new_zeros(getattr(parameter, "ds_shape", parameter.shape))
        if gradient.shape == parameter.shape:
            parameter.grad = gradient
        else:  # a partitioned parameter is empty, and torch would refuse the gradient
            parameter.grad = torch.empty_like(parameter)
            parameter.grad.data = gradient
        if self.engine.stage == 2:
            self._zero.setup_buckets()
        getattr(self._zero, _ADD_TO_BUCKET)(parameter, *self._group_argument.get(id(parameter), ()))
        self._round.add(index)

    def _flush(self) -> None:
        if self.engine.stage == 2:  # a round with no gradient has allocated no bucket
            self._zero.setup_buckets()
        getattr(self._zero, _EMPTY_BUCKETS)()
        self._round.clear()
        self._diverting.close()

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        kind, index = event
        if kind == FLUSH:
            self._flush()
            return
        self._feed(index, None)
        # If this rank's own gradient comes after all, it must not be added to the reduced one.
        with thawed(parameter := self._parameters[index]):
            self._diverting.enter_context(parameter.register_hook(partial(self._divert, index)))

    def _divert(self, index: int, gradient: Tensor) -> Tensor:
        self._late[index] = gradient.clone(memory_format=torch.contiguous_format)
        return torch.zeros_like(gradient)

    def abandon(self) -> None:
        self._round, self._late = set(), {}
        self._diverting.close()

    def place(self, event: Event) -> int:
        return -1 if event[0] == FLUSH else int(event[1])

    def modules(self, event: Event) -> Iterable[str]:
        return [] if event[0] == FLUSH else [self._owners[event[1]]]


class Zero1StandIn(ZeroStandIn):
    """Stage 1 keeps whole gradients anyway, so each can wait for its turn in a fixed order."""

    has_events = False

    def _intercept_gradients(self) -> None:
        self._waiting: list[Any] = []
        self._ready: set[int] = set()
        require(self._zero, "get_gradient_for_reduction _fill_param_grad_accum_attribute")
        self.intercept(self._zero, _ADD_TO_BUCKET, self._on_gradient)
        self.intercept(self._zero, "reduce_gradients", self._reduce_the_rest)

    def begin_backward(self, has_loss: bool) -> None:
        super().begin_backward(has_loss)
        self._waiting, self._ready = [p for p in self._parameters if id(p) in self._group_argument], set()

    def _on_gradient(self, add: Callable[..., None], parameter: Any, *group: int) -> None:
        self._ready.add(id(parameter))
        while self._waiting and id(self._waiting[-1]) in self._ready:
            ready = self._waiting.pop()
            add(ready, *self._group_argument[id(ready)])

    @torch.no_grad()
    def _reduce_the_rest(self, _: object, **__: object) -> None:
        zero = self._zero
        zero.setup_buckets()
        while self._waiting:
            parameter = self._waiting.pop()
            if zero.get_gradient_for_reduction(parameter) is None:
                parameter.grad = torch.zeros_like(parameter)
                if zero.use_grad_accum_attribute:
                    zero._fill_param_grad_accum_attribute(parameter)
            getattr(zero, _ADD_TO_BUCKET)(parameter, *self._group_argument[id(parameter)])
        getattr(zero, _EMPTY_BUCKETS)()


class Zero3StandIn(ZeroStandIn):
    """Adds the gathers. An event's key is the indices of the parameters that go together."""

    prefetches_in_forward = True

    def set_up(self) -> None:
        super().set_up()
        self._offload, self._coordinator, self._status = (
            self.engine.offload,
            self.engine.coordinator,
            self.engine.status,
        )
        self._library = sys.modules[type(self._coordinator).__module__]
        require(self._offload, "_prefetch_bucket_sz")
        require(self._coordinator, f"{PRIVATE}allgather_stream fetch_sub_module reset_step")
        require(self._coordinator, f"{PRIVATE}ongoing_fetch_events {PRIVATE}max_ongoing_fetch_events")
        self.prefetch_budget = int(self._offload._prefetch_bucket_sz) // 2  # two fetches are alive at once
        if self._offload.zero_param_parallel_group is not None or self._offload.offload_device == "nvme":
            raise UnsupportedError("with ZeRO++ hpZ or NVMe offload, a skipped module has no shard to give.")
        self.intercept(self._coordinator, f"{PRIVATE}all_gather_params", self._on_gather)
        self.intercept(self._library.Init, "_all_gather", self._on_direct_gather)
        # The trace only steers this rank's own prefetching now, so it need not match the others'.
        self.intercept(self._library, "assert_ints_same_as_other_ranks", lambda *_: None)

    def stop_prefetching(self, until: ExitStack) -> None:
        self.engine.forget_trace()
        until.enter_context(overridden(self._coordinator, "reset_step", lambda: None))
        self.intercept(self._coordinator, "fetch_sub_module", self._on_use, until)
        self.intercept(self._coordinator, f"{PRIVATE}release_param", _release_unless_persistent, until)

    def variant(self) -> Hashable:
        return self._coordinator.is_complete_trace(), self._coordinator.is_record_trace()

    def begin(self, training: bool) -> None:
        if self.is_managed:
            self._gather_persistent()

    def _gather_persistent(self) -> None:
        persistent = self._offload.persistent_parameters
        if any(map(self._is_partitioned, persistent)):
            persistent[0].all_gather(persistent)

    def _is_partitioned(self, parameter: Any) -> bool:
        return parameter.ds_status is self._status.NOT_AVAILABLE

    def _key(self, parameters: Iterable[Any]) -> tuple[int, ...]:
        return tuple(sorted({self._index[id(parameter)] for parameter in parameters}))

    def _on_gather(self, gather: Callable[..., None], parameters: Any, forward: bool) -> None:
        if key := self._key(filter(self._is_partitioned, parameters)):
            self.need((GATHER, key))
        gather(parameters, forward)

    def _on_direct_gather(self, gather: Any, owner: Any, parameters: Any, **options: Any) -> Any:
        wanted = [parameter for parameter in parameters if self._is_partitioned(parameter)]
        if wanted and all(id(parameter) in self._index for parameter in wanted):
            self.need((_DIRECT, tuple(self._index[id(parameter)] for parameter in wanted)))
            return gather(owner, wanted, hierarchy=0) or ([] if options.get("async_op") else None)
        self.is_watching = True  # of another model, so it counts as the user's own collective
        return gather(owner, parameters, **options)

    def _on_use(self, fetch: Callable[..., None], module: nn.Module, forward: bool) -> None:
        own = self._library.iter_params(module, recurse=self._library.z3_leaf_module(module))
        used = [parameter for parameter in own if not parameter.ds_persist]
        if any(map(self._is_partitioned, used)):
            key = self._key(used)
            for index, values in zip(key, self.need((USE, key)), strict=True):
                if self._is_partitioned(parameter := self._parameters[index]):
                    parameter.data, parameter.ds_status = values, self._status.AVAILABLE
        fetch(module, forward)

    def fetch(self, keys: Sequence[Any]) -> list[Any]:
        indices = sorted({index for key in keys for index in key})
        values = dict(zip(indices, self._gather_aside(indices, directly=False), strict=True))
        return [[values[index] for index in key] for key in keys]

    def serve(self, event: Event) -> None:
        if event[0] in (REDUCE, FLUSH):
            super().serve(event)
        else:
            self._gather_aside(event[1], directly=event[0] == _DIRECT)

    @torch.no_grad()
    def _gather_aside(self, indices: Sequence[int], directly: bool) -> list[Tensor]:
        """Has DeepSpeed gather parameters as if they were partitioned, and puts them back as they were."""
        parameters = [self._parameters[index] for index in indices]
        accelerator = self._library.get_accelerator()
        stream = getattr(self._coordinator, f"{PRIVATE}allgather_stream")
        with accelerator.stream(stream):
            self._wait(parameters)
        before = [(parameter.data, parameter.ds_status) for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.data, parameter.ds_status = parameter.data.new_empty(0), self._status.NOT_AVAILABLE
            if directly:
                parameters[0].all_gather(parameters)
            else:
                getattr(self._coordinator, f"{PRIVATE}all_gather_params")(set(parameters), True)
                with accelerator.stream(stream):
                    self._wait(parameters)
                    self._limit_fetches(accelerator)
            return [parameter.data for parameter in parameters]
        finally:
            for parameter, (values, status) in zip(parameters, before, strict=True):
                parameter.data, parameter.ds_status = values, status

    def _limit_fetches(self, accelerator: Any) -> None:
        """DeepSpeed's own limit, which a gather aside passes by. Each fetch in flight holds its memory."""
        if accelerator.handles_memory_backpressure():
            return
        events = getattr(self._coordinator, f"{PRIVATE}ongoing_fetch_events")
        while events and events[0].query():
            events.popleft()
        events.append(accelerator.Event())
        events[-1].record()
        while len(events) > getattr(self._coordinator, f"{PRIVATE}max_ongoing_fetch_events") + 1:
            events.popleft().synchronize()

    def _wait(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            if parameter in self.engine.in_flight:
                self.engine.in_flight.pop(parameter).wait()

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        """What is gathered, and the trace, decide the collectives outside a pass, as in a save."""
        if not is_irregular:
            return
        self._wait(list(self.engine.in_flight))
        self.engine.forget_trace()
        for parameter in self._parameters:
            if hasattr(parameter, "ds_status") and not self._is_partitioned(parameter):
                parameter.ds_active_sub_modules.clear()
                if not (self.is_managed and parameter.ds_persist):
                    parameter.partition()
        self._gather_persistent()

    def size(self, key: Any) -> int:
        return sum(int(self._parameters[index].ds_numel) for index in key)

    def place(self, event: Event) -> int:
        return super().place(event) if event[0] in (REDUCE, FLUSH) else int(max(event[1]))

    def modules(self, event: Event) -> Iterable[str]:
        return super().modules(event) if event[0] in (REDUCE, FLUSH) else {self._owners[i] for i in event[1]}


def _release_unless_persistent(release: Callable[..., None], parameter: Any, *args: Any) -> None:
    """With no trace, DeepSpeed releases even the small parameters that it is meant to keep."""
    if not parameter.ds_persist:
        release(parameter, *args)
