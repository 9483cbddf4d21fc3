"""Standing in for an FSDP2 parameter group."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from keepstep._engines.fsdp2 import has_gradient
from keepstep._engines.stand_in import GATHER, REDUCE, USE, Event, StandIn, bits
from keepstep._errors import UnsupportedError
from keepstep._patching import overridden, replaced, require


class FSDP2StandIn(StandIn):
    has_events = True

    def set_up(self) -> None:
        self._groups, self._parameters = self.engine.groups, self.engine.parameters
        self._bit = {id(parameter): 1 << index for index, parameter in enumerate(self._parameters)}
        self.owners = [self.names.get(parameter._module_info.module, "") for parameter in self._parameters]
        self._pass = self.cleanup.enter_context(ExitStack())
        self._absent: dict[int, int] = {}  # by group
        self._fresh = 0  # parameters that had no gradient before they were given zeros
        self.engine.check_reset(training=False)  # `finish` reshards the units that a rank leaves gathered
        require(self.engine.states[0], "_states_to_forward_prefetch _states_to_backward_prefetch")
        require(self.engine.states[0], "_device_handle _root_post_backward_final_callback")
        for index, group in enumerate(self._groups):
            require(group, "_backward_prefetch _use_post_forward_mesh _sharded_state")
            if group._use_post_forward_mesh:
                raise UnsupportedError("with an int for reshard_after_forward, a skipped unit has no shard.")
            self.intercept(group, "unshard", partial(self._on_unshard, index))
            self.intercept(group, "post_backward", partial(self._on_post_backward, index))

    def stop_prefetching(self, until: ExitStack) -> None:
        for group in self._groups:
            until.enter_context(overridden(group, "_backward_prefetch", lambda: None))
        for state in self.engine.states:
            until.enter_context(replaced(state, "_states_to_forward_prefetch", []))
            until.enter_context(replaced(state, "_states_to_backward_prefetch", []))

    def variant(self) -> Hashable:
        return bool(self._groups and self._groups[-1].reduce_grads)

    def begin(self, training: bool) -> None:
        for state in self.engine.root_states():  # a rank that calls no unit has not waited for the optimizer
            current = state._device_handle.current_stream()
            state._comm_ctx.all_gather_copy_in_stream.wait_stream(current)
            state._comm_ctx.all_gather_stream.wait_stream(current)
        for group in self._groups:
            if not group.all_reduce_grads:  # a partly reduced gradient could be left behind by a skipped unit
                self._pass.enter_context(replaced(group, "all_reduce_grads", True))

    def _on_unshard(self, index: int, unshard: Callable[..., None], async_op: bool = False) -> None:
        group = self._groups[index]
        declines = not group.unshard_in_backward and group._training_state.name == "PRE_BACKWARD"
        if group._all_gather_result is not None or group.is_unsharded or declines:
            return
        if self.is_managed:
            group._all_gather_result = self.need((USE, index))
        else:
            self.need((GATHER, index))
            unshard(async_op)

    def _on_post_backward(self, index: int, post_backward: Callable[..., None], *unused: Any) -> None:
        group = self._groups[index]
        if group.reduce_grads and any(map(has_gradient, group.fsdp_params)):
            self.need((REDUCE, index))
            self._fill(index)
        post_backward()

    def _fill(self, index: int) -> None:
        """FSDP2 reduces only the parameters that have a gradient, so all must have one on every rank."""
        group = self._groups[index]
        missing = [p for p in group.fsdp_params if p.sharded_param.requires_grad and not has_gradient(p)]
        mask = sum(self._bit[id(parameter)] for parameter in missing)
        self._absent[index] = self._absent.get(index, mask) & mask
        for parameter in missing:
            if not hasattr(parameter, "_unsharded_param"):
                _create_unsharded(parameter, group)
            whole = parameter._unsharded_param
            whole.grad = whole.new_zeros((), dtype=getattr(whole, "grad_dtype", None)).expand(whole.shape)
            if parameter.sharded_param.grad is None:
                self._fresh |= self._bit[id(parameter)]
        if not hasattr(group.fsdp_params[0], "to_accumulated_grad_if_needed"):
            return  # newer versions keep one gradient
        trained = [parameter for parameter in group.fsdp_params if has_gradient(parameter)]
        if any(parameter.unsharded_accumulated_grad is not None for parameter in trained):
            for parameter in trained:  # they must have one dtype
                parameter.accumulate_unsharded_grad_if_needed()
                parameter.to_accumulated_grad_if_needed()

    def fetch(self, keys: Sequence[Any]) -> list[Any]:
        return [_gather_aside(self._groups[index]) for index in keys]

    def drop(self, fetched: Any) -> None:
        if fetched.all_gather_event is not None and fetched.all_gather_output.device.type != "cpu":
            for state in self.engine.root_states():  # the stream that will reuse its memory
                state._comm_ctx.all_gather_copy_in_stream.wait_event(fetched.all_gather_event)

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        kind, index = event
        group = self._groups[index]
        if kind == GATHER:
            self.drop(_gather_aside(group))
            return
        if not group.reduce_grads:  # left over in the plan, so no rank needs it
            return
        self._fill(index)
        before = group._training_state, group.reshard_after_backward
        try:
            group.reshard_after_backward = False  # this rank may be using the weights
            group.post_backward()
        finally:
            group._training_state, group.reshard_after_backward = before

    @torch.no_grad()
    def end_backward(self, has_loss: bool) -> None:
        """Does what FSDP2 does when backward ends, for roots that this rank's may never have entered."""
        is_due = not has_loss or self.is_managed or len(self.engine.roots) > 1
        for root in self.engine.root_states() if is_due else ():
            context, mode = root._state_ctx, "manual_backward_finalization_active"
            # It reduces the gradients that an unsynced pass has left behind, and those are events too.
            with (
                replaced(self, "is_watching", True),
                replaced(context, mode, bool(getattr(context, mode, 0))),
            ):
                root._root_post_backward_final_callback()

    def absent(self) -> int:
        return sum(self._absent.values())

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        # Waits for what was served after this rank's own backward.
        for state in self.engine.root_states() if is_irregular else ():
            getattr(state, "wait_for_gradient_reduction", int)()
        for group in self._groups if is_irregular else ():
            group.finalize_backward()
            group._to_sharded()
        for index in bits(absent_everywhere & self._fresh):
            self._parameters[index].sharded_param.grad = None
        self.abandon()

    def abandon(self) -> None:
        self._absent, self._fresh = {}, 0
        self._pass.close()

    def modules(self, event: Event) -> Iterable[str]:
        return [self.names.get(module, "") for module in self._groups[event[1]].modules]


def _gather_aside(group: Any) -> Any:
    """Has the group start a gather as if it were sharded and idle, and takes the result away."""
    parameters = group.fsdp_params
    states = [parameter.sharded_state for parameter in parameters]
    before = group._sharded_state, group._training_state, group._all_gather_result
    sharded = type(group._sharded_state).SHARDED
    try:
        for parameter in parameters:
            parameter.sharded_state = sharded
        group._sharded_state, group._all_gather_result = sharded, None
        group._training_state = type(group._training_state).FORWARD
        group.unshard()
        return group._all_gather_result
    finally:
        group._sharded_state, group._training_state, group._all_gather_result = before
        for parameter, state in zip(parameters, states, strict=True):
            parameter.sharded_state = state


def _create_unsharded(parameter: Any, group: Any) -> None:
    """FSDP2 keeps gradients on a parameter that it makes at the first gather, which this rank never had."""
    inputs = parameter.all_gather_inputs
    sizes, dtypes = [tensor.numel() for tensor in inputs], [tensor.dtype for tensor in inputs]
    parameter.init_all_gather_outputs(sizes, dtypes, group.mesh_info.shard_mesh_size, group.device)
    parameter.init_unsharded_param()
    parameter.free_unsharded_param()
