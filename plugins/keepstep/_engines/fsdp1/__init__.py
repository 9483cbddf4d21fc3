"""FSDP1, which is torch's `FullyShardedDataParallel`.

Each unit joins its parameters into one *flat parameter*, which its *handle* gathers and reshards. In a
forward pass, the unit's modules hold views of the gathered flat parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FullyShardedDataParallel, _flat_param, _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from keepstep._engines.base import Engine, Replica, Slot, ViewHook
from keepstep._errors import UnsupportedError
from keepstep._patching import never_compiled, require, require_used, wrapped
from keepstep._tree import join

if TYPE_CHECKING:
    from keepstep._engines.fsdp1.upstream import Handle, Unit


class FSDP1(Engine):
    """An abandoned attempt leaves units gathered, hooks registered, and an order of units half learnt."""

    name = "FSDP1"
    gathers = True
    swaps_parameters = True
    roots: Sequence[Unit]

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.units: list[Unit] = FullyShardedDataParallel.fsdp_modules(model)  # type: ignore[assignment]
        if self.units:
            require(self.units[0], "_handle _exec_order_data")
        # A unit has no handle if the units inside it have taken all of its parameters.
        self.units_with_handle = [unit for unit in self.units if unit._handle is not None]
        self.handles = [unit._handle for unit in self.units_with_handle]
        if self.handles:
            require(self.handles[0], "_get_unflat_views")
            require(self.handles[0].flat_param, "_param_infos _shared_param_infos _shapes _params")
            require_used(_flat_param, "_local_shard")

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        return isinstance(module, FullyShardedDataParallel)

    @staticmethod
    def is_flat(parameter: object) -> TypeGuard[_flat_param.FlatParameter]:
        return hasattr(parameter, "_param_infos")

    @staticmethod
    def parameters_taken_by(module: nn.Module) -> list[tuple[nn.Module, Tensor]]:
        """Returns the flat parameters of a module, with each module whose own they have replaced."""
        found: list[tuple[nn.Module, Tensor]] = []
        for parameter in module._parameters.values():
            if FSDP1.is_flat(parameter):
                found += [(info.module, parameter) for info in parameter._param_infos]
                found += [(tied.module, parameter) for tied in parameter._shared_param_infos]
        return found

    def averaging_groups(self) -> list[list[ProcessGroup]]:
        found = []
        for unit in self.units_with_handle:
            groups = (unit.process_group, replica_group(unit))
            found.append([group for group in groups if group is not None])
        return found

    def slots(self, modules: Iterable[nn.Module]) -> dict[Slot, tuple[Tensor, torch.Size]]:
        found = super().slots(modules)
        for handle in self.handles:
            found.update(_slots_of(handle))
        return found

    def own_weights(self, names: Mapping[nn.Module, str]) -> dict[str, Tensor]:
        weights = super().own_weights(names)
        found = {name: weight for name, weight in weights.items() if not _is_flattened(weight)}
        for unit in self.units_with_handle:
            flat = unit._handle.flat_param
            # Until FSDP's lazy set-up gives the shard a name, the flat parameter is nothing but the shard.
            found[join(names.get(unit, ""), "_flat_param")] = getattr(flat, "_local_shard", flat)
        return found

    def gradient_leaf(self, parameter: Tensor) -> Tensor | None:
        if _is_flattened(parameter):
            return None
        return parameter

    @contextmanager
    def watching_views(self, notice: ViewHook) -> Iterator[None]:
        with ExitStack() as patches:
            for handle in self.handles:
                report = partial(_report_views, notice, handle)
                patches.enter_context(wrapped(handle, "_get_unflat_views", report))
            yield

    def replicas(self, names: Mapping[nn.Module, str]) -> Iterator[Replica]:
        for unit in self.units_with_handle:
            handle = unit._handle
            if not handle.flat_param.requires_grad:
                continue
            name = f"the flat parameter of {names.get(unit) or 'the model'}"
            if not handle.uses_sharded_strategy:
                yield Replica(name, handle.flat_param._local_shard)
            elif replica_group(unit) is not None:
                yield Replica(name, handle.flat_param._local_shard, (handle.rank,))

    def sharded_parameters(self) -> dict[int, tuple[ProcessGroup, torch.device]]:
        """Returns, by id, the parameters of which this rank now holds only a shard.

        Each comes with the group that holds the rest, and with the device on which that group communicates.
        """
        found = {}
        for unit in self.units_with_handle:
            is_summoned = unit.training_state is TrainingState.SUMMON_FULL_PARAMS
            if unit._handle.uses_sharded_strategy and not is_summoned:
                for parameter in _optimized(unit._handle):
                    found[id(parameter)] = (unit.process_group, unit.compute_device)
        return found

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        """It counts backward passes, because FSDP makes new views of the gradients in any forward pass."""
        return [root._exec_order_data._iter for root in self.roots]

    def gathered_parameters(self) -> set[Tensor]:
        gathered = [each for each in self.handles if each.uses_sharded_strategy and not each.needs_unshard()]
        return {parameter for handle in gathered for parameter in _optimized(handle)}

    def has_hidden_gradients(self) -> bool:
        return any(map(_has_hidden_gradient, self.handles))

    def check_reset(self, training: bool) -> None:
        require(self.units[0]._exec_order_data, "_iter")
        require_used(_runtime_utils, "_post_backward_hook_state _post_backward_called _ran_pre_backward_hook")
        require_used(_runtime_utils, "_post_backward_callback_queued _saved_grad_shard _unshard_event")
        if self.handles:
            handle = self.handles[0]
            require(handle, "_training_state _needs_pre_backward_unshard _needs_pre_forward_unshard")
            require(handle, "_prefetched _post_forward_index _pre_forward_order_index")
            require(handle, "_uses_param_mixed_precision")
            require_used(_flat_param, "_mp_shard _full_param_padded _full_prec_full_param_padded")
        if training and any(unit.cpu_offload.offload_params for unit in self.units):
            raise UnsupportedError("FSDP1 cannot accumulate gradients with cpu_offload. FSDP2 can.")

    def prepare(self, training: bool) -> None:
        for root in self.roots:
            root.check_is_root()  # This is the public way to run the lazy set-up.

    def reset(self, training: bool) -> None:
        self.prepare(training)  # This rank may not have reached the model's first forward pass.
        for unit in self.units:
            unit.training_state = TrainingState.IDLE
            unit._post_backward_callback_queued = False
            unit._unshard_event = None  # A forward pass would wait for it, and not for its own gather.
            # The order of units is learnt in the first step, which only some ranks may have finished.
            order = unit._exec_order_data
            order.handles_post_forward_order.clear()
            order.handles_pre_forward_order.clear()
            order._iter = 0
            order.current_order_index = 0
        for handle in self.handles:
            if training:
                vars(handle.flat_param).pop("_saved_grad_shard", None)
                handle.flat_param.grad = None
            handle._pre_forward_order_index = None
            handle._needs_pre_forward_unshard = False
            _reset_handle(handle)
        super().reset(training)

    def reshard_leftovers(self) -> None:
        """Resets the units that have had a forward pass and no backward. It keeps all gradients."""
        for unit in self.units:
            unit.training_state = TrainingState.IDLE
            unit._exec_order_data.handles_post_forward_order.clear()
        for handle in self.handles:
            is_gathered = handle.uses_sharded_strategy and not handle.needs_unshard()
            is_hooked = hasattr(handle.flat_param, "_post_backward_hook_state")
            if is_gathered or is_hooked or handle._post_forward_index is not None:
                _reset_handle(handle)

    @contextmanager
    def before_each_reduction(self, call: Callable[[], None]) -> Iterator[None]:
        """Calls `call` when a unit's gradient is complete, and before FSDP reduces it."""
        with ExitStack() as hooks:
            for handle in self.handles:
                if handle.flat_param.requires_grad:
                    hooks.enter_context(handle.flat_param.register_hook(lambda _: call()))
            yield


def replica_group(unit: Unit) -> ProcessGroup | None:
    """Returns the ranks that hold the same shard as this one. Only a hybrid strategy has any."""
    return getattr(unit, "_inter_node_pg", None)


def _is_flattened(parameter: Tensor) -> bool:
    """Whether it is a flat parameter or, with `use_orig_params`, a part of one."""
    return FSDP1.is_flat(parameter) or hasattr(parameter, "_fsdp_flattened")


def _has_hidden_gradient(handle: Handle) -> bool:
    """The whole gradient waits after `no_sync`. Its shard does if backward ran inside the root's forward."""
    flat = handle.flat_param
    if hasattr(flat, "_saved_grad_shard"):
        return True
    return flat.grad is not None and flat.grad.shape != flat.shape


def _optimized(handle: Handle) -> Sequence[Tensor]:
    """The optimizer has the original parameters with `use_orig_params`, and otherwise the flat one."""
    if handle.flat_param._params:
        return handle.flat_param._params
    return [handle.flat_param]


def _slots_of(handle: Handle) -> dict[Slot, tuple[Tensor, torch.Size]]:
    """Returns the slots in the order in which they lie in the flat parameter."""
    flat = handle.flat_param
    found = {}
    for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        parameter: Tensor = flat
        if flat._params:
            parameter = flat._params[index]
        found[info.module, info.param_name] = (parameter, shape)
    return found


@never_compiled
def _report_views(
    notice: ViewHook,
    handle: Handle,
    unflatten: Callable[..., Iterable[Tensor]],
    *args: object,
    **kwargs: object,
) -> list[Tensor]:
    views = list(unflatten(*args, **kwargs))
    for (slot, (parameter, _)), view in zip(_slots_of(handle).items(), views, strict=True):
        notice(slot, parameter, view)
    return views


def _reset_handle(handle: Handle) -> None:
    """Does what the end of a backward pass would have done to the handle, and reduces nothing."""
    flat = handle.flat_param
    hook_state = vars(flat).pop("_post_backward_hook_state", None)
    if hook_state:
        hook_state[-1].remove()
    flat._post_backward_called = False  # type: ignore[attr-defined]
    handle._training_state = HandleTrainingState.IDLE
    handle._ran_pre_backward_hook = False
    handle._needs_pre_backward_unshard = False
    handle._prefetched = False
    handle._post_forward_index = None
    # FSDP takes an allocated buffer for gathered weights, even if the gather never ran. So all are freed.
    handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
    handle.post_reshard()
    if handle._uses_param_mixed_precision:
        _free(flat._mp_shard)
        _free(getattr(flat, "_full_param_padded", None))
        _free(getattr(flat, "_full_prec_full_param_padded", None))


def _free(buffer: Tensor | None) -> None:
    if buffer is not None and buffer.untyped_storage().size():
        buffer.untyped_storage().resize_(0)
