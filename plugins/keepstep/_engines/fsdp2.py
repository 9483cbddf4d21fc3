"""`fully_shard`."""

import contextlib
from typing import Any

import torch
from torch import nn

from keepstep._engines.base import Engine, outermost_units, require
from keepstep._engines.inspection import fsdp2_groups

# What a step leaves on a parameter group, and on the streams' shared context. Versions differ.
_GROUP_LEFTOVERS = (
    "_all_gather_result",
    "_post_reduce_event",
    "_all_reduce_state",
    "_reshard_after_forward_event",
)


class FSDP2(Engine):
    name = "FSDP2"
    gathers = swaps_parameters = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.roots = outermost_units(model, lambda module: hasattr(type(module), "_get_fsdp_state"))
        units: list[Any] = [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]
        self.states = list(dict.fromkeys(unit._get_fsdp_state() for unit in units))
        self.groups = list(dict.fromkeys(g for module in model.modules() for g in fsdp2_groups(module)))
        for group in self.groups[:1]:
            require(
                group, ["_to_sharded", "_all_gather_result", "_training_state"], f"torch {torch.__version__}"
            )

    def prepare(self, training: bool) -> None:
        for root in self.roots:
            state = root._get_fsdp_state()
            # A model whose outermost unit is never called has made roots of the inner ones.
            if state._is_root is None and not any(
                group._module_fqn is not None for group in self._inside(root)
            ):
                state._lazy_init()

    def _inside(self, root: nn.Module) -> list[Any]:
        return [group for module in root.modules() for group in fsdp2_groups(module)]

    def root_states(self) -> list[Any]:
        return [state for state in self.states if state._is_root]

    def reset(self, training: bool) -> None:
        for state in self.root_states():
            if training and hasattr(state, "_reset_iter_state"):
                state._reset_iter_state()
            else:
                _reset_iteration(state)
        for group in self.groups:
            if training:
                group._partial_reduce_output = None
            for parameter in group.fsdp_params:
                parameter.to_sharded()  # a unit that failed while unsharding still counts as sharded
                if training:
                    with contextlib.suppress(AttributeError):  # newer versions derive it from the gradient
                        parameter.unsharded_accumulated_grad = None
                    if hasattr(parameter, "_unsharded_param"):
                        parameter._unsharded_param.grad = None
        super().reset(training)


def _reset_iteration(root: Any) -> None:
    """Unlike torch's own, which old versions lack, it keeps the gradients of an open window."""
    context, streams, idle = root._state_ctx, root._comm_ctx, type(root._training_state).IDLE
    streams.all_gather_state = streams.reduce_scatter_state = None
    streams.post_forward_order.clear()
    getattr(streams, "reduce_scatter_states", []).clear()
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
    for state in context.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in fsdp2_groups(state._modules[0]):
            vars(group).update(dict.fromkeys(_GROUP_LEFTOVERS))
            group._post_forward_indices.clear()
            group._training_state = idle
            group._to_sharded()
