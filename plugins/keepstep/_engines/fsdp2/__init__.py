"""`fully_shard`."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines.base import Engine, Slot
from keepstep._patching import require, require_used

# What a step leaves on a parameter group.
_LEFTOVERS = "_all_gather_result _post_reduce_event _all_reduce_state _reshard_after_forward_event"


class FSDP2(Engine):
    name = "FSDP2"
    gathers = swaps_parameters = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        units: list[Any] = list(filter(self.is_unit, model.modules()))
        self.states = list(dict.fromkeys(unit._get_fsdp_state() for unit in units))
        self.groups = list(dict.fromkeys(group for unit in units for group in _groups(unit)))
        self.parameters = [parameter for group in self.groups for parameter in group.fsdp_params]
        self._leaves, self._unprepared = dict[int, Any](), self.roots
        self._was_syncing = self._is_syncing = True
        require(self.states[0], "_is_root _lazy_init")
        for parameter in self.parameters[:1]:
            require(parameter, "_module_info")
            require_used(parameter, "_unsharded_param")
            require(self.groups[0], "_module_fqn")

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        return hasattr(type(module), "_get_fsdp_state")

    @staticmethod
    def parameters_taken_by(module: nn.Module) -> list[tuple[nn.Module, Tensor]]:
        """A unit's sharded parameters, with each module that shows a copy of one while it is gathered."""
        found = [(p._module_info, p.sharded_param) for group in _groups(module) for p in group.fsdp_params]
        return [(owner, sharded) for info, sharded in found for owner in (info.module, *info.shared_modules)]

    def averaging_groups(self) -> list[list[Any]]:
        return [group.mesh_info.mesh.get_all_groups() for group in self.groups]

    def slots(self, modules: Iterable[nn.Module]) -> dict[Slot, tuple[Any, torch.Size]]:
        """While a unit is gathered, its modules show copies whose memory it frees. So do tied modules."""
        found = super().slots(modules)
        for parameter in self.parameters:
            info = parameter._module_info
            tied = zip(info.shared_modules, info.shared_param_names, strict=True)
            for slot in ((info.module, info.param_name), *tied):
                found[slot] = parameter.sharded_param, parameter.sharded_param.shape
        return found

    def gradient_leaf(self, parameter: Tensor) -> Tensor | None:
        self._leaves = self._leaves or {id(each.sharded_param): each for each in self.parameters}
        return getattr(self._leaves.get(id(parameter)), "_unsharded_param", parameter)

    def waiting_gradients(self, parameters: Iterable[Tensor]) -> Sequence[object]:
        unsynced = not self._was_syncing and any(map(has_gradient, self.parameters))
        return [unsynced, *super().waiting_gradients(parameters)]

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        unsharded = [vars(each).get("_unsharded_param") for each in self.parameters if not self._is_syncing]
        return super().gradient_stamp([*parameters, *(each for each in unsharded if each is not None)])

    def check_reset(self, training: bool) -> None:
        require(self.states[0], "_state_ctx _comm_ctx _training_state _modules_to_run_forward")
        for group in self.groups[:1]:
            require(group, f"{_LEFTOVERS} _to_sharded _post_forward_indices _partial_reduce_output")

    def prepare(self, training: bool) -> None:
        if training and self.groups:
            self._was_syncing, self._is_syncing = self._is_syncing, self.groups[-1].reduce_grads
        roots, self._unprepared = self._unprepared, []
        for root in roots:
            inside = (group for module in root.modules() for group in _groups(module))
            # A model whose outermost unit is never called has made roots of the inner ones.
            if root._get_fsdp_state()._is_root is None and all(g._module_fqn is None for g in inside):
                root._get_fsdp_state()._lazy_init()

    def root_states(self) -> list[Any]:
        return [state for state in self.states if state._is_root]

    def reset(self, training: bool) -> None:
        self.prepare(training=False)  # this rank may not have reached the model's first forward pass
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


def _groups(module: Any) -> list[Any]:
    """The parameter groups that `fully_shard(module)` made, if it was called."""
    if not FSDP2.is_unit(module):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    require(state, "_fsdp_param_group")
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def has_gradient(parameter: Any) -> bool:
    """Whether one waits on the unsharded parameter, to be reduced."""
    whole = vars(parameter).get("_unsharded_param")
    return whole is not None and (whole.grad is not None or parameter.unsharded_accumulated_grad is not None)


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
        for group in _groups(state._modules[0]):
            vars(group).update(dict.fromkeys(_LEFTOVERS.split()))
            group._post_forward_indices.clear()
            group._training_state = idle
            group._to_sharded()
