"""ZeRO fills its buckets in the order in which gradients arrive, so all ranks need one order."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines.stand_in import FLUSH, REDUCE, Event, StandIn, thawed
from keepstep._engines.zero import Zero
from keepstep._errors import UnsupportedError
from keepstep._patching import require
from keepstep._tree import own_parameters

_ADD_TO_BUCKET = "reduce_independent_p_g_buckets_and_remove_grads"
_EMPTY_BUCKETS = "overlapping_partition_gradients_reduce_epilogue"


class ZeroStandIn(StandIn):
    """Stage 2, and the gradients of stage 3. A *round* lasts until the buckets are flushed."""

    has_events = True

    def __init__(self, engine: Zero, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        self._zero, model = engine.optimizer, engine.model
        owned = {id(p): (p, name) for m, name in names.items() for _, p in own_parameters(m)}
        self._parameters: list[Any] = [parameter for parameter, _ in owned.values()]
        self._owners = [name for _, name in owned.values()]
        self._index = {key: index for index, key in enumerate(owned)}
        groups = enumerate(getattr(self._zero, "bit16_groups", ()))
        self._group_argument = {id(parameter): (number,) for number, group in groups for parameter in group}
        self._round: set[int] = set()
        self._late: dict[int, Tensor] = {}
        self._diverting = cleanup.enter_context(ExitStack())
        is_sequence_parallel = getattr(model, "sequence_parallel_size", 1) > 1
        if model.has_moe_layers or model.pipeline_parallelism or is_sequence_parallel:
            raise UnsupportedError("DeepSpeed's expert, pipeline and sequence parallelism move activations.")
        if getattr(self._zero, "swap_optimizer", False):
            raise UnsupportedError("DeepSpeed's NVMe offload has not been tested.")
        if engine.trains:
            require(model, "_backward_prologue")
            require(self._zero, f"{_EMPTY_BUCKETS}{' setup_buckets' * (engine.stage < 3)}")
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
