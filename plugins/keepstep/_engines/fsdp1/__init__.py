"""FullyShardedDataParallel."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, _flat_param, _runtime_utils
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from keepstep._engines.base import Engine, Replica, Slot
from keepstep._errors import UnsupportedError
from keepstep._patching import never_compiled, require, require_used, wrapped
from keepstep._tree import join


class FSDP1(Engine):
    name = "FSDP1"
    gathers = swaps_parameters = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.units: list[Any] = list(FullyShardedDataParallel.fsdp_modules(model))
        for unit in self.units[:1]:
            require(unit, "_handle _exec_order_data")
        self.handles = [unit._handle for unit in self.units if unit._handle is not None]
        for handle in self.handles[:1]:
            require(handle, "_get_unflat_views")
            require(handle.flat_param, "_param_infos _shared_param_infos _shapes _params")
            require_used(_flat_param, "_local_shard")

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        return isinstance(module, FullyShardedDataParallel)

    @staticmethod
    def is_flat(parameter: object) -> bool:
        return hasattr(parameter, "_param_infos")

    @staticmethod
    def parameters_taken_by(module: Any) -> list[tuple[nn.Module, Tensor]]:
        """The flat parameters that a module holds, with each module whose own they have replaced."""
        flats = filter(FSDP1.is_flat, module._parameters.values())
        return [(info.module, p) for p in flats for info in (*p._param_infos, *p._shared_param_infos)]

    def averaging_groups(self) -> list[list[Any]]:
        groups = [(u.process_group, getattr(u, "_inter_node_pg", None)) for u in self.units if u._handle]
        return [[group for group in unit if group] for unit in groups]

    def slots(self, modules: Iterable[nn.Module]) -> dict[Slot, tuple[Any, torch.Size]]:
        return super().slots(modules) | {k: v for handle in self.handles for k, v in _slots(handle).items()}

    def own_weights(self, names: Mapping[nn.Module, str]) -> dict[str, Tensor]:
        found = {
            name: p for name, p in super().own_weights(names).items() if self.gradient_leaf(p) is not None
        }
        for unit in (unit for unit in self.units if unit._handle):
            flat = unit._handle.flat_param
            # Until FSDP's lazy set-up gives the shard a name, the flat parameter is nothing but the shard.
            found[join(names.get(unit, ""), "_flat_param")] = getattr(flat, "_local_shard", flat)
        return found

    def gradient_leaf(self, parameter: Tensor) -> Tensor | None:
        return None if self.is_flat(parameter) or hasattr(parameter, "_fsdp_flattened") else parameter

    @contextmanager
    def watching_views(self, notice: Callable[[Slot, Any, Tensor], None]) -> Iterator[None]:
        with ExitStack() as patches:
            for handle in self.handles:
                patches.enter_context(wrapped(handle, "_get_unflat_views", partial(_tell, notice, handle)))
            yield

    def replicas(self, names: Mapping[nn.Module, str]) -> Iterator[Replica]:
        for unit in self.units:
            if (handle := unit._handle) and handle.flat_param.requires_grad:
                name = f"the flat parameter of {names.get(unit) or 'the model'}"
                if not handle.uses_sharded_strategy:
                    yield Replica(name, handle.flat_param._local_shard)
                elif getattr(unit, "_inter_node_pg", None):
                    yield Replica(name, handle.flat_param._local_shard, (handle.rank,))

    def sharded_parameters(self) -> dict[int, tuple[Any, torch.device]]:
        """By id, those of which this rank now holds only a shard, with the ranks that hold the rest."""
        units = [
            u for u in self.units if u._handle and u.training_state is not TrainingState.SUMMON_FULL_PARAMS
        ]
        return {
            id(parameter): (unit.process_group, unit.compute_device)
            for unit in units
            if unit._handle.uses_sharded_strategy
            for parameter in unit._handle.flat_param._params or [unit._handle.flat_param]
        }

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        """A count of backward passes, because FSDP makes new views of the gradients in any forward pass."""
        return [root._exec_order_data._iter for root in self.roots]

    def check_reset(self, training: bool) -> None:
        require(self.units[0]._exec_order_data, "_iter")
        require_used(_runtime_utils, "_post_backward_hook_state _post_backward_called _ran_pre_backward_hook")
        require_used(_runtime_utils, "_post_backward_callback_queued _saved_grad_shard _unshard_event")
        for handle in self.handles[:1]:
            require(handle, "_training_state _needs_pre_backward_unshard _needs_pre_forward_unshard")
            require(handle, "_prefetched _post_forward_index _pre_forward_order_index")
            require(handle, "_uses_param_mixed_precision")
            require_used(_flat_param, "_mp_shard _full_param_padded _full_prec_full_param_padded")
        if training and any(unit.cpu_offload.offload_params for unit in self.units):
            raise UnsupportedError("FSDP1 cannot accumulate gradients with cpu_offload. FSDP2 can.")

    def prepare(self, training: bool) -> None:
        for root in self.roots:
            root.check_is_root()

    def reset(self, training: bool) -> None:
        self.prepare(training)  # this rank may not have reached the model's first forward pass
        for unit in self.units:
            unit.training_state = TrainingState.IDLE
            unit._post_backward_callback_queued = False
            unit._unshard_event = None  # forward would wait for it, in place of the stream that gathers
            order = unit._exec_order_data  # learnt in the first step, which only some ranks may have finished
            order.handles_post_forward_order.clear()
            order.handles_pre_forward_order.clear()
            order._iter = order.current_order_index = 0
        for handle in self.handles:
            if training:
                vars(handle.flat_param).pop("_saved_grad_shard", None)
                handle.flat_param.grad = None
            handle._pre_forward_order_index, handle._needs_pre_forward_unshard = None, False
            _reset_handle(handle)
        super().reset(training)

    def settle(self) -> None:
        """Reshards the units that this rank left gathered, as after a forward with no backward."""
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


def _slots(handle: Any) -> dict[Slot, tuple[Any, torch.Size]]:
    flat = handle.flat_param
    found = zip(flat._param_infos, flat._params or [flat] * len(flat._shapes), flat._shapes, strict=True)
    return {(info.module, info.param_name): (parameter, shape) for info, parameter, shape in found}


@never_compiled
def _tell(notice: Callable[..., None], handle: Any, unflatten: Any, *args: Any, **kwargs: Any) -> Any:
    views = list(unflatten(*args, **kwargs))
    for (slot, (parameter, _)), view in zip(_slots(handle).items(), views, strict=True):
        notice(slot, parameter, view)
    return views


def _reset_handle(handle: Any) -> None:
    flat = handle.flat_param
    if hook_state := vars(flat).pop("_post_backward_hook_state", None):
        hook_state[-1].remove()
    flat._post_backward_called = False
    handle._training_state = HandleTrainingState.IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    # FSDP takes an allocated buffer for gathered weights, even if the gather never ran.
    handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
    handle.post_reshard()
    if handle._uses_param_mixed_precision:
        buffers = [flat._mp_shard, getattr(flat, "_full_param_padded", None)]
        for buffer in (*buffers, getattr(flat, "_full_prec_full_param_padded", None)):
            if buffer is not None and buffer.untyped_storage().size():
                buffer.untyped_storage().resize_(0)
