"""Standing in under FSDP2, whose events are the gather and the reduction of one group of parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from keepstep._engines.fsdp2 import FSDP2, has_gradient
from keepstep._engines.stand_in import GATHER, REDUCE, USE, Event, StandIn, bits
from keepstep._errors import UnsupportedError
from keepstep._patching import overridden, replaced, require

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import AllGatherResult
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


class FSDP2StandIn(StandIn):
    """An event's index is that of a group, and a bit of `absent` stands for a parameter."""

    has_events = True
    engine: FSDP2

    def __init__(self, engine: FSDP2, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        self._groups = engine.groups
        self._parameters = engine.parameters
        self._bit_by_id = {id(parameter): 1 << index for index, parameter in enumerate(self._parameters)}
        self.owners = [names.get(parameter._module_info.module, "") for parameter in self._parameters]
        # The remaining fields describe the pass in progress.
        self._pass = cleanup.enter_context(ExitStack())
        self._absent_by_group: dict[int, int] = {}
        self._had_no_gradient = 0  # a bit for each parameter that had none before it was given zeros

        engine.check_reset(training=False)  # `finish` reshards the units that a rank leaves gathered.
        require(engine.states[0], "_states_to_forward_prefetch _states_to_backward_prefetch")
        require(engine.states[0], "_device_handle _root_post_backward_final_callback")
        for index, group in enumerate(self._groups):
            require(group, "_backward_prefetch _use_post_forward_mesh _sharded_state")
            if group._use_post_forward_mesh:
                raise UnsupportedError("with an int for reshard_after_forward, a skipped unit has no shard.")
            self.intercept(group, "unshard", partial(self._on_unshard, group, Event(GATHER, (index,))))
            self.intercept(group, "post_backward", partial(self._on_reduce, group, Event(REDUCE, (index,))))

    def stop_prefetching(self, until: ExitStack) -> None:
        for group in self._groups:
            until.enter_context(overridden(group, "_backward_prefetch", lambda: None))
        for state in self.engine.states:
            until.enter_context(replaced(state, "_states_to_forward_prefetch", []))
            until.enter_context(replaced(state, "_states_to_backward_prefetch", []))

    def variant(self) -> Hashable:
        """A pass that only accumulates has no reductions."""
        return bool(self._groups) and self._groups[-1].reduce_grads

    def begin(self, training: bool) -> None:
        # A root's forward makes gathers wait for the optimizer, but this rank may serve one and call no unit.
        for state in self.engine.root_states():
            current = state._device_handle.current_stream()
            state._comm_ctx.all_gather_copy_in_stream.wait_stream(current)
            state._comm_ctx.all_gather_stream.wait_stream(current)
        # HSDP can put off the all-reduce to a later pass. If all ranks skipped the unit in that pass, the
        # partly reduced gradient would be left behind.
        for group in self._groups:
            if not group.all_reduce_grads:
                self._pass.enter_context(replaced(group, "all_reduce_grads", True))

    def _on_unshard(
        self, group: FSDPParamGroup, gather: Event, unshard: Callable[[bool], None], async_op: bool = False
    ) -> None:
        # These are the cases in which `unshard` itself returns at once.
        if group._all_gather_result is not None or group.is_unsharded:
            return
        if not group.unshard_in_backward and group._training_state.name == "PRE_BACKWARD":
            return
        if self.is_managed:
            group._all_gather_result = self.need(Event(USE, gather.indices))
        else:
            self.need(gather)
            unshard(async_op)

    def _on_reduce(
        self, group: FSDPParamGroup, reduction: Event, post_backward: Callable[[], None], *_: object
    ) -> None:
        if group.reduce_grads and any(map(has_gradient, group.fsdp_params)):
            self.need(reduction)
            self._fill_with_zeros(reduction.indices[0])
        post_backward()

    def _fill_with_zeros(self, index: int) -> None:
        """FSDP2 reduces only the parameters that have a gradient, so all must have one on every rank."""
        group = self._groups[index]
        missing = 0
        for parameter in group.fsdp_params:
            if parameter.sharded_param.requires_grad and not has_gradient(parameter):
                _give_zeros(parameter, group)
                bit = self._bit_by_id[id(parameter)]
                missing |= bit
                if parameter.sharded_param.grad is None:
                    self._had_no_gradient |= bit
        # A group may be reduced several times in a pass. A parameter is absent if it was missing each time.
        self._absent_by_group[index] = self._absent_by_group.get(index, missing) & missing
        _unify_dtypes(group)

    def fetch(self, events: Sequence[Event]) -> list[AllGatherResult]:
        return [_gather_unseen(self._groups[event.indices[0]]) for event in events]

    def drop(self, fetched: AllGatherResult) -> None:
        """The stream that has allocated the output must not reuse its memory while the gather still runs."""
        if fetched.all_gather_event is not None and fetched.all_gather_output.device.type != "cpu":
            for state in self.engine.root_states():
                state._comm_ctx.all_gather_copy_in_stream.wait_event(fetched.all_gather_event)

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        (index,) = event.indices
        group = self._groups[index]
        if event.kind == GATHER:
            self.drop(_gather_unseen(group))
            return
        if not group.reduce_grads:  # The event is left over in the schedule, and no rank needs it.
            return
        self._fill_with_zeros(index)
        training_state = group._training_state
        reshards = group.reshard_after_backward
        try:
            group.reshard_after_backward = False  # This rank may be using the weights.
            group.post_backward()
        finally:
            group._training_state = training_state
            group.reshard_after_backward = reshards

    @torch.no_grad()
    def end_backward(self, has_loss: bool) -> None:
        """Runs FSDP2's callback for the end of backward, for roots that this rank may never have entered."""
        if has_loss and not self.is_managed and len(self.engine.roots) <= 1:
            return
        was_watching = self.is_watching
        # The callback reduces the gradients that an unsynced pass has left behind, and those are events too.
        self.is_watching = True
        try:
            for root in self.engine.root_states():
                # Only newer versions of torch have this flag. An extra callback must leave it as it was.
                is_manual = bool(getattr(root._state_ctx, "manual_backward_finalization_active", False))
                with replaced(root._state_ctx, "manual_backward_finalization_active", is_manual):
                    root._root_post_backward_final_callback()
        finally:
            self.is_watching = was_watching

    def absent(self) -> int:
        return sum(self._absent_by_group.values())

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        if is_irregular:
            # Nothing has waited yet for the reductions that this rank has served after its own backward.
            for state in self.engine.root_states():
                if hasattr(state, "wait_for_gradient_reduction"):
                    state.wait_for_gradient_reduction()
            for group in self._groups:
                group.finalize_backward()
                group._to_sharded()
        for index in bits(absent_everywhere & self._had_no_gradient):
            self._parameters[index].sharded_param.grad = None
        self.abandon()

    def abandon(self) -> None:
        self._absent_by_group = {}
        self._had_no_gradient = 0
        self._pass.close()

    def modules(self, event: Event) -> Iterable[str]:
        return [self.names.get(module, "") for module in self._groups[event.indices[0]].modules]


def _gather_unseen(group: FSDPParamGroup) -> AllGatherResult:
    """Has the group start a gather as if it were sharded, and takes the result before the group uses it."""
    parameter_states = [parameter.sharded_state for parameter in group.fsdp_params]
    sharded_state = group._sharded_state
    training_state = group._training_state
    pending = group._all_gather_result
    sharded = type(sharded_state).SHARDED
    try:
        for parameter in group.fsdp_params:
            parameter.sharded_state = sharded
        group._sharded_state = sharded
        group._training_state = type(training_state).FORWARD
        group._all_gather_result = None
        group.unshard()
        assert group._all_gather_result is not None
        return group._all_gather_result
    finally:
        group._sharded_state = sharded_state
        group._training_state = training_state
        group._all_gather_result = pending
        for parameter, state in zip(group.fsdp_params, parameter_states, strict=True):
            parameter.sharded_state = state


def _give_zeros(parameter: FSDPParam, group: FSDPParamGroup) -> None:
    """The gradient is one expanded element, so it takes no memory."""
    if not hasattr(parameter, "_unsharded_param"):
        _create_unsharded(parameter, group)
    unsharded = parameter._unsharded_param
    zero = unsharded.new_zeros((), dtype=getattr(unsharded, "grad_dtype", None))
    unsharded.grad = zero.expand(unsharded.shape)


def _create_unsharded(parameter: FSDPParam, group: FSDPParamGroup) -> None:
    """FSDP2 keeps gradients on a copy that it makes at the first gather, which this rank has never had."""
    inputs = parameter.all_gather_inputs
    sizes = [tensor.numel() for tensor in inputs]
    dtypes = [tensor.dtype for tensor in inputs]
    ranks = group.mesh_info.shard_mesh_size  # type: ignore[attr-defined]
    parameter.init_all_gather_outputs(sizes, dtypes, ranks, group.device)
    parameter.init_unsharded_param()
    parameter.free_unsharded_param()


def _unify_dtypes(group: FSDPParamGroup) -> None:
    """A reduction takes one dtype, yet FSDP2 has cast the gradients of unsynced passes to `reduce_dtype`."""
    if not hasattr(group.fsdp_params[0], "to_accumulated_grad_if_needed"):
        return  # Newer versions of torch keep only one gradient for each parameter.
    trained = [parameter for parameter in group.fsdp_params if has_gradient(parameter)]
    if any(parameter.unsharded_accumulated_grad is not None for parameter in trained):
        for parameter in trained:
            parameter.accumulate_unsharded_grad_if_needed()
            parameter.to_accumulated_grad_if_needed()
