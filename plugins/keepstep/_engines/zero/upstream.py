"""All in which DeepSpeed's releases differ, and the names of its classes for the type checker.

It goes by what a release has, and never by its number. The comments give the numbers. DeepSpeed itself is
not imported here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from keepstep._patching import replaced, require, require_used, wrapped
from keepstep._report import say

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
    from torch.distributed import ProcessGroup

__all__ = ["DeepSpeedEngine", "ZeroOptimizer", "ZeroParameter"]

# DeepSpeed has one class of optimizer for stages 1 and 2, and one for stage 3. Neither has annotations.
ZeroOptimizer = Any

# From 0.19 on, more and more sets tell which parameters have had a gradient in this window.
_SETS_OF_A_WINDOW = (
    "_offload_accumulated_param_ids",
    "_offload_partition_only_param_ids",
    "_offload_unpublished_param_ids",
    "_offload_grad_written_ids",
)


class ZeroParameter(nn.Parameter):
    """A parameter with the attributes that ZeRO-3 sets on it. It is empty unless it is gathered."""

    ds_tensor: ZeroParameter  # this rank's padded partition, which has only `ds_numel` of these
    ds_numel: int
    ds_id: int
    ds_shape: torch.Size
    ds_process_group: ProcessGroup
    ds_status: ZeroParamStatus
    ds_persist: bool  # whether it is small enough to stay gathered
    ds_active_sub_modules: set[int]  # It cannot be partitioned while any module is using it.

    def all_gather(self, param_list: Sequence[Tensor]) -> None: ...

    def partition(self) -> None: ...


def is_zero_optimizer(optimizer: object) -> bool:
    """An engine that only evaluates has no ZeRO optimizer, nor has stage 0. This holds for any release."""
    return hasattr(optimizer, "overlapping_partition_gradients_reduce_epilogue")


def require_buckets(zero: ZeroOptimizer, stage: int) -> None:
    """Requires the reductions as DeepSpeed has had them since 0.18, with a bucket for each dtype."""
    require(zero, "ipg_buckets micro_step_id params_already_reduced averaged_gradients")
    if stage == 3:
        require(zero, "partition_grads grad_partitions_flat_buffer _pre_step offload_optimizer fp16_groups")
    else:
        require(zero, "all_grad_tensors independent_gradient_partition_epilogue ready_for_gradients")
        require(zero, _bucket_allocator(zero))
        require(zero, "cpu_offload copy_grads_in_partition get_param_gradient_attribute reset_cpu_buffers")
        require(zero, "set_norm_for_param_grad_in_gpu update_offload_overflow_tracker_for_param_grad")
        require(zero, "async_inplace_copy_grad_to_fp32_buffer_from_gpu")
        require_used(zero, "grad_position")
    if _hooks_outputs(zero):
        require(zero, "_backward_active_depth _remaining_grad_acc_hooks")
    if hasattr(zero, "_backward_hook_state"):
        require(
            zero._backward_hook_state, "reset_for_new_step backward_active_depth remaining_grad_acc_hooks"
        )


def leaves_accumulation_to_user(engine: DeepSpeedEngine) -> bool:
    return hasattr(engine, "managed_gradient_accumulation") and not engine.managed_gradient_accumulation()


# Backward


def _hooks_outputs(zero: ZeroOptimizer) -> bool:
    """From 0.18.3, hooks on the model's outputs and on its parameters tell when backward begins and ends."""
    return hasattr(zero, "enter_backward")


def require_backward(engine: DeepSpeedEngine) -> None:
    if _hooks_outputs(engine.optimizer):
        require(engine, "_backward_prologue")


def enter_backward_without_outputs(engine: DeepSpeedEngine) -> None:
    """Does what the hook on the model's outputs would. Before there was one, `engine.backward` does it."""
    if _hooks_outputs(engine.optimizer):
        engine._backward_prologue()


def set_boundary(zero: ZeroOptimizer, is_boundary: bool) -> None:
    """Tells the optimizer whether this backward is the last before its step."""
    if hasattr(zero, "set_gradient_accumulation_boundary"):
        zero.set_gradient_accumulation_boundary(is_boundary)
    else:
        zero.is_gradient_accumulation_boundary = is_boundary


def has_uncounted_backward(zero: ZeroOptimizer) -> bool:
    """From 0.18.5, stage 3 counts a backward pass only at the next forward, and until then keeps a flag."""
    return bool(getattr(zero, "_epilogue_ran_this_backward", False))


def forget_backward(engine: DeepSpeedEngine) -> None:
    """Has DeepSpeed believe that no backward is running."""
    zero = engine.optimizer
    if hasattr(zero, "_backward_hook_state"):
        hooks = zero._backward_hook_state
        hooks.reset_for_new_step()
        hooks.backward_active_depth = 0
        hooks.remaining_grad_acc_hooks = 0
    elif _hooks_outputs(zero):
        zero._backward_active_depth = 0
        zero._remaining_grad_acc_hooks = 0
    # Before 0.18.3 every backward adds to this sum for the monitor, whether or not there is one.
    engine.losses = None
    # In 0.18, `engine.backward` leaves this set if it fails.
    if getattr(engine, "_running_engine_backward", False):
        engine._running_engine_backward = False


# Buckets


def _bucket_allocator(zero: ZeroOptimizer) -> str:
    if _hooks_outputs(zero):
        return "setup_buckets"
    return "backward_prologue"


def allocate_buckets(zero: ZeroOptimizer) -> None:
    """Stages 1 and 2 do so at the first gradient after each flush. A second call does nothing."""
    getattr(zero, _bucket_allocator(zero))()


def empty_stage3_bucket(bucket: Any) -> None:
    """Its `clear` would drop the buffer too."""
    if hasattr(bucket, "clear_params"):
        bucket.clear_params()
    else:
        bucket.params.clear()
        bucket.elements = 0


def forget_reduced(zero: ZeroOptimizer) -> None:
    """Drops those records of the window's gradients that only newer releases keep."""
    if hasattr(zero, "_release_preflattened_grad_buffers"):
        zero._release_preflattened_grad_buffers()
    for name in _SETS_OF_A_WINDOW:
        if hasattr(zero, name):
            setattr(zero, name, set())


@contextmanager
def adding_to_last_flush(zero: ZeroOptimizer) -> Iterator[None]:
    """Surrounds a flush of stage 2 that follows another in the same backward.

    Older releases give up the window's sum once they have flushed at the boundary, and would start anew.
    """
    closed = {
        group: gradients
        for group, gradients in zero.averaged_gradients.items()
        if gradients is not None and zero.all_grad_tensors.get(group) is None
    }
    yield
    for group, earlier in closed.items():
        later = zero.averaged_gradients[group]
        if later is not earlier:
            for total, gradient in zip(later, earlier, strict=True):
                total.add_(gradient)


# Adding gradients up


def mend_accumulation(engine: DeepSpeedEngine, stage: int, cleanup: ExitStack) -> None:
    """Has an older release step on the sum of the window's gradients, and on nothing else.

    A split batch and a rank that stands in both rely on that.
    """
    zero = engine.optimizer
    if stage == 3 and not hasattr(zero, "_fill_missing_grad_partitions"):
        _Stage3Sum(engine, cleanup)
    elif stage == 2 and zero.cpu_offload:
        if not (hasattr(zero, "_offload_unpublished_param_ids") or _sums_on_device(zero)):
            _OffloadedSum(engine, cleanup)
    elif stage == 2 and not _hooks_outputs(zero):
        cleanup.enter_context(wrapped(zero, "independent_gradient_partition_epilogue", _stage2_flush(zero)))
        if engine.gradient_accumulation_steps() > 1:
            say("This DeepSpeed's ZeRO-2 would step on a window's last batch alone. All are added up now.")


def _stage2_flush(zero: ZeroOptimizer) -> Callable[[Callable[[], None]], None]:
    """Before 0.18.3, a flush adds to the sum in `all_grad_tensors` only if there are `averaged_gradients`.

    There are none until the boundary, so each batch of a window would replace the one before.
    """

    def flush(original: Callable[[], None]) -> None:
        before = dict(zero.averaged_gradients)
        shown = {group: zero.all_grad_tensors.get(group) for group in range(len(zero.bit16_groups))}
        zero.averaged_gradients.update(shown)
        try:
            original()
        finally:
            for group, stand_in in shown.items():
                if zero.averaged_gradients[group] is stand_in:
                    zero.averaged_gradients[group] = before.get(group)

    return flush


def _sums_on_device(zero: ZeroOptimizer) -> bool:
    """From 0.19.7, float32 sums of half-precision gradients have a buffer of their own on the device."""
    is_compact = getattr(zero, "_use_compact_grad_partition_buffer", None)
    return is_compact is not None and any(map(is_compact, range(len(zero.bit16_groups))))


class _OffloadedSum:
    """Takes the place of the sum that an older stage 2 keeps on the host, when it offloads the optimizer.

    That one is not kept unless the config accumulates, loses a long window's middle batches, and reaches the
    optimizer only with a gradient of the last batch. This one lies in the optimizer's own gradients.
    """

    def __init__(self, engine: DeepSpeedEngine, cleanup: ExitStack) -> None:
        self._engine = engine
        self._zero = zero = engine.optimizer
        # The parameters that have had a gradient in this window. None if it had begun before we came.
        self._written: set[int] | None = None
        if zero.micro_step_id < 0:
            self._written = set()
        cleanup.enter_context(wrapped(zero, "copy_grads_in_partition", self._add))
        cleanup.enter_context(wrapped(zero, "reset_cpu_buffers", self._end_window))
        cleanup.enter_context(wrapped(zero, "step", self._step))

    def _end_window(self, reset: Callable[[], None]) -> None:
        self._written = set()
        reset()

    def _sum_of(self, number: int) -> Tensor:
        group, _, start, length = self._zero.grad_position[number]
        gradients: Tensor = self._zero.single_partition_of_fp32_groups[group].grad
        return gradients.view(-1).narrow(0, start, length)

    def _add(self, add: Callable[..., None], parameter: Tensor, *args: object) -> None:
        zero = self._zero
        if self._written is None:
            add(parameter, *args)
            return
        number = zero.get_param_id(parameter)
        if number in self._written:
            if hasattr(zero, "_wait_for_offload_copies"):
                zero._wait_for_offload_copies()
            _, start, _, length = zero.grad_position[number]
            own = zero.get_param_gradient_attribute(parameter).data.view(-1).narrow(0, start, length)
            own.add_(self._sum_of(number).to(own.device, non_blocking=True).to(own.dtype))
        self._written.add(number)
        zero.set_norm_for_param_grad_in_gpu(parameter)
        if self._engine.is_gradient_accumulation_boundary():
            # This waits for the device, and what is not finite stays so in the sum.
            zero.update_offload_overflow_tracker_for_param_grad(parameter)
        zero.async_inplace_copy_grad_to_fp32_buffer_from_gpu(parameter)

    def _step(self, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._written is not None:
            for number in self._zero.grad_position.keys() - self._written:
                self._sum_of(number).zero_()
        return step(*args, **kwargs)


class _Stage3Sum:
    """Older releases overwrite a gradient in the window's first backward, and add to it in any later one.

    So a parameter with no gradient in the first would keep that of the last step, or of a failed attempt,
    and one with two gradients in the first would lose one. An offloaded optimizer gets a sum only along with
    a gradient of the last backward.
    """

    def __init__(self, engine: DeepSpeedEngine, cleanup: ExitStack) -> None:
        self._engine = engine
        self._zero = zero = engine.optimizer
        self._in_last_backward: set[int] = set()
        # The parameters that have had a gradient in this window. None if it had begun before we came.
        self._written: set[int] | None = None
        if zero.micro_step_id == 0 and not has_uncounted_backward(zero):
            self._written = set()
        cleanup.enter_context(wrapped(zero, "partition_grads", self._add))
        cleanup.enter_context(wrapped(zero, "zero_grad", self._end_window))
        cleanup.enter_context(wrapped(zero, "_pre_step", self._before_step))

    def _end_window(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._written = set()
        self._in_last_backward = set()
        original(*args, **kwargs)

    def _before_step(self, original: Callable[[], None]) -> None:
        zero = self._zero
        if self._written is not None and zero.offload_optimizer:
            set_boundary(zero, True)
            device = self._engine.device
            for group in zero.fp16_groups:
                for parameter in group:
                    if parameter.ds_id not in self._in_last_backward:
                        zeros = torch.zeros_like(parameter.ds_tensor, device=device)
                        zero.partition_grads([parameter], [zeros])
        self._end_window(original)

    def _add(self, add: Callable[..., object], parameters: Sequence[ZeroParameter], *args: object) -> object:
        zero = self._zero
        written = self._written
        if written is None:
            return add(parameters, *args)
        if not written:
            zero.grad_partitions_flat_buffer.zero_()
        ids = {parameter.ds_id for parameter in parameters}
        are_all_new = written.isdisjoint(ids)
        written.update(ids)
        if self._engine.is_gradient_accumulation_boundary():
            self._in_last_backward.update(ids)
        if are_all_new:
            return add(parameters, *args)
        with replaced(zero, "micro_step_id", max(1, zero.micro_step_id)):
            return add(parameters, *args)


# ZeRO-3's record of modules


def require_module_hooks(offload: object) -> None:
    require_used(offload, "ds_grads_remaining applied_pre_backward_ref_cnt")
    require_used(offload, "_external_params _in_forward FWD_MODULE_STACK")


def forget_modules_in_backward(coordinator: object, modules: Sequence[nn.Module]) -> None:
    """Newer releases note which modules are in backward, and what a recomputation has gathered for each."""
    running = getattr(coordinator, "_PartitionedParameterCoordinator__active_backward_submodules", None)
    if running is not None:
        running.clear()
    for module in modules:
        if "ds_recompute_parameters" in vars(module):
            vars(module)["ds_recompute_parameters"] = set()


# Loading the optimizer


def require_loading(zero: ZeroOptimizer, stage: int) -> None:
    if stage == 3:
        require(zero, "_set_fp32_optimizer_param_groups _clear_fp32_optimizer_param_groups")
        require(zero, "fp32_partitioned_groups_flat sub_group_to_group_id")
    else:
        require(zero, "_link_all_hp_params _lazy_init_hp_params_optimizer_state _hp_optimizer_states_linked")
        require(zero, "round_robin_bit16_groups single_partition_of_fp32_groups")


def offsets_in_group(zero: ZeroOptimizer, group: int) -> list[int]:
    """Returns where each parameter begins in its flat group. Only newer releases pad between them."""
    if hasattr(zero, "round_robin_bit16_offsets"):
        return list(zero.round_robin_bit16_offsets[group])
    sizes = [parameter.numel() for parameter in zero.round_robin_bit16_groups[group]]
    return list(accumulate(sizes, initial=0))[:-1]


def after_loading_states(zero: ZeroOptimizer, stage: int) -> None:
    """Brings whatever refers to the states of the user's optimizer up to date."""
    if stage == 3:
        if hasattr(zero, "_move_state_to_backup_optimizer"):
            zero._move_state_to_backup_optimizer()
        return
    # Each parameter has views of its optimizer states, which loading has replaced.
    zero._link_all_hp_params()
    zero._hp_optimizer_states_linked = False
    if any(zero.optimizer.state.values()):
        zero._lazy_init_hp_params_optimizer_state()
