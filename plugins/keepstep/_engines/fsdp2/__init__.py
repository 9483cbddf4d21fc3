"""FSDP2, which is torch's `fully_shard`.

Each unit has a *state*, which runs its hooks, and *groups* of parameters that are gathered and reduced
together. Each parameter has a sharded DTensor for the optimizer, and an unsharded copy for the passes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from keepstep._engines.base import Engine, Slot
from keepstep._patching import require, require_used

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState


class FSDP2(Engine):
    """An abandoned attempt leaves units gathered, prefetches pending, and states in the wrong phase."""

    name = "FSDP2"
    gathers = True
    swaps_parameters = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        units = [module for module in model.modules() if self.is_unit(module)]
        # Modules that were sharded together, as a list, share their state and its groups.
        self.states = list(dict.fromkeys(map(_state_of, units)))
        self.groups = list(dict.fromkeys(group for unit in units for group in _groups_of(unit)))
        self.parameters = [parameter for group in self.groups for parameter in group.fsdp_params]
        # This is filled on first use, because FSDP2's lazy set-up may replace the sharded parameters.
        self._by_sharded_id: dict[int, FSDPParam] = {}
        self._unprepared = self.roots
        # These tell whether the latest attempt in training reduces its gradients, and whether the one before
        # did. If not, gradients wait on the unsharded copies, where the optimizer does not show them.
        self._is_syncing = True
        self._was_syncing = True
        require(self.states[0], "_is_root _lazy_init")
        if self.parameters:
            require(self.parameters[0], "_module_info")
            require_used(self.parameters[0], "_unsharded_param")
            require(self.groups[0], "_module_fqn _partial_reduce_output")

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        return hasattr(type(module), "_get_fsdp_state")

    @staticmethod
    def parameters_taken_by(module: nn.Module) -> list[tuple[nn.Module, Tensor]]:
        """Returns a unit's sharded parameters, with each module that shows a copy while it is gathered."""
        found: list[tuple[nn.Module, Tensor]] = []
        for group in _groups_of(module):
            for parameter in group.fsdp_params:
                info = parameter._module_info
                found += [(owner, parameter.sharded_param) for owner in (info.module, *info.shared_modules)]
        return found

    def root_states(self) -> list[FSDPState]:
        """A state becomes a root when it is the first to run, so there is none before the lazy set-up."""
        return [state for state in self.states if state._is_root]

    def averaging_groups(self) -> list[list[ProcessGroup]]:
        return [group.mesh_info.mesh.get_all_groups() for group in self.groups]

    def slots(self, modules: Iterable[nn.Module]) -> dict[Slot, tuple[Tensor, torch.Size]]:
        """While a unit is gathered, its modules and those tied to them show copies that it will free."""
        found = super().slots(modules)
        for parameter in self.parameters:
            info = parameter._module_info
            held = (parameter.sharded_param, parameter.sharded_param.shape)
            found[info.module, info.param_name] = held
            for tied in zip(info.shared_modules, info.shared_param_names, strict=True):
                found[tied] = held
        return found

    def gradient_leaf(self, parameter: Tensor) -> Tensor | None:
        if not self._by_sharded_id:
            self._by_sharded_id = {id(each.sharded_param): each for each in self.parameters}
        return getattr(self._by_sharded_id.get(id(parameter)), "_unsharded_param", parameter)

    def waiting_gradients(self, parameters: Iterable[Tensor]) -> Sequence[object]:
        has_unreduced = not self._was_syncing and any(map(has_gradient, self.parameters))
        return [has_unreduced, *super().waiting_gradients(parameters)]

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        if self._is_syncing:
            return super().gradient_stamp(parameters)
        unsharded = [each._unsharded_param for each in self.parameters if hasattr(each, "_unsharded_param")]
        return super().gradient_stamp([*parameters, *unsharded])

    def gathered_parameters(self) -> set[Tensor]:
        gathered = [group for group in self.groups if group.is_unsharded]
        return {parameter.sharded_param for group in gathered for parameter in group.fsdp_params}

    def copies_requiring_grad(self) -> dict[Tensor, bool]:
        gathered = [each for group in self.groups if group.is_unsharded for each in group.fsdp_params]
        return {each.sharded_param: each._unsharded_param.requires_grad for each in gathered}

    def has_hidden_gradients(self) -> bool:
        is_half_reduced = any(group._partial_reduce_output is not None for group in self.groups)
        return is_half_reduced or any(map(has_gradient, self.parameters))

    def save_switches(self) -> Callable[[], None]:
        """These are what `set_requires_gradient_sync` and `set_reshard_after_backward` set."""
        saved = [
            (each.reduce_grads, each.all_reduce_grads, each.reshard_after_backward) for each in self.groups
        ]

        def restore() -> None:
            for group, switches in zip(self.groups, saved, strict=True):
                group.reduce_grads, group.all_reduce_grads, group.reshard_after_backward = switches

        return restore

    def check_reset(self, training: bool) -> None:
        require(self.states[0], "_state_ctx _comm_ctx _training_state _modules_to_run_forward")
        if self.groups:
            group = self.groups[0]
            require(group, "_all_gather_result _post_reduce_event _all_reduce_state _training_state")
            require(group, "_reshard_after_forward_event _to_sharded _post_forward_indices")

    def prepare(self, training: bool) -> None:
        if training and self.groups:
            self._was_syncing = self._is_syncing
            self._is_syncing = self.groups[-1].reduce_grads
        roots = self._unprepared
        self._unprepared = []
        for root in roots:
            state = _state_of(root)
            # If the user calls inner units and never the outermost, those are the roots, and have named their
            # groups. Torch refuses to set up the outermost after that.
            inside = (group for module in root.modules() for group in _groups_of(module))
            if state._is_root is None and all(group._module_fqn is None for group in inside):
                state._lazy_init()

    def reset(self, training: bool) -> None:
        self.prepare(training=False)  # This rank may not have reached the model's first forward pass.
        for state in self.root_states():
            if training and hasattr(state, "_reset_iter_state"):
                state._reset_iter_state()
            else:
                _reset_iteration(state)
        for group in self.groups:
            if training:
                group._partial_reduce_output = None
            for parameter in group.fsdp_params:
                # A group that failed while it was unsharding its parameters still counts as sharded.
                parameter.to_sharded()
                if training:
                    _drop_unreduced_gradient(parameter)
        super().reset(training)


def has_gradient(parameter: FSDPParam) -> bool:
    """Whether a gradient waits on the unsharded copy, to be reduced."""
    unsharded = vars(parameter).get("_unsharded_param")
    if unsharded is None:
        return False
    return unsharded.grad is not None or parameter.unsharded_accumulated_grad is not None


def _drop_unreduced_gradient(parameter: FSDPParam) -> None:
    with suppress(AttributeError):  # Newer versions of torch derive it from the gradient.
        parameter.unsharded_accumulated_grad = None
    if hasattr(parameter, "_unsharded_param"):
        parameter._unsharded_param.grad = None


def _state_of(unit: Any) -> FSDPState:
    state: FSDPState = unit._get_fsdp_state()
    return state


def _groups_of(module: nn.Module) -> list[FSDPParamGroup]:
    """Returns the groups that `fully_shard(module)` has made. Older versions of torch make at most one."""
    if not FSDP2.is_unit(module):
        return []
    state = _state_of(module)
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    require(state, "_fsdp_param_group")
    if state._fsdp_param_group is None:
        return []
    return [state._fsdp_param_group]


def _reset_iteration(root: FSDPState) -> None:
    """Forgets the pass in progress, as torch's `_reset_iter_state` does.

    Older versions lack that method. It also drops partly reduced gradients, which an evaluation in the
    middle of an accumulation window must keep.
    """
    communication = root._comm_ctx
    communication.all_gather_state = None
    communication.post_forward_order.clear()
    if hasattr(communication, "reduce_scatter_states"):
        communication.reduce_scatter_states.clear()
    vars(communication)["reduce_scatter_state"] = None  # Older versions keep a single one.

    context = root._state_ctx
    context.iter_forward_root = None
    context.post_backward_final_callback_queued = False
    idle = type(root._training_state).IDLE
    for state in context.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in _groups_of(state._modules[0]):
            group._all_gather_result = None
            group._post_reduce_event = None
            group._all_reduce_state = None
            group._reshard_after_forward_event = None
            group._post_forward_indices.clear()
            group._training_state = idle
            group._to_sharded()
