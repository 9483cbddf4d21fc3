"""Standing in for ZeRO-3's gathers. An event's key is the indices of the parameters that go together."""

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines.stand_in import FLUSH, GATHER, REDUCE, USE, Event
from keepstep._engines.zero import PRIVATE, Zero3
from keepstep._engines.zero.stand_in import ZeroStandIn
from keepstep._errors import UnsupportedError
from keepstep._patching import overridden, require

_DIRECT = "direct"  # `parameter.all_gather()`, for a weight that is read outside its own module


class Zero3StandIn(ZeroStandIn):
    prefetches_in_forward = True

    def __init__(self, engine: Zero3, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        self._offload, self._coordinator, self._status = engine.offload, engine.coordinator, engine.status
        self._library = sys.modules[type(self._coordinator).__module__]
        require(self._offload, "_prefetch_bucket_sz")
        require(self._coordinator, f"{PRIVATE}allgather_stream fetch_sub_module reset_step")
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
            return [parameter.data for parameter in parameters]
        finally:
            for parameter, (values, status) in zip(parameters, before, strict=True):
                parameter.data, parameter.ds_status = values, status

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
