"""DeepSpeed ZeRO, stages 1 to 3."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from keepstep._engines.base import Engine, optimized_parameters
from keepstep._errors import UnsupportedError
from keepstep._patching import require, require_used, wrapped

PRIVATE = "_PartitionedParameterCoordinator__"
_OFFLOAD_IDS = [f"_offload_{kind}_param_ids" for kind in ("accumulated", "partition_only", "unpublished")]


class Zero(Engine):
    """Stage 2, and what the stages share. An engine that only evaluates has no ZeRO optimizer."""

    wraps_all, stages = True, range(4)

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.optimizer, self.stage = model.optimizer, int(model.zero_optimization_stage())
        self.name, self.trains = f"ZeRO-{self.stage}", hasattr(self.optimizer, "ipg_buckets")

    @classmethod
    def is_unit(cls, module: Any) -> bool:
        stage_of = getattr(type(module), "zero_optimization_stage", None)
        return stage_of is not None and stage_of(module) in cls.stages

    def averaging_groups(self) -> list[list[Any]]:
        return [[self.model.data_parallel_group]]

    def is_replicated(self, parameter: Tensor) -> bool:
        return self.stage < 3 and self.model.mp_world_size == 1 and getattr(parameter, "allreduce", True)

    def frozen_for_good(self) -> set[Tensor]:
        frozen: set[Tensor] = {p for p in self.model.parameters() if not p.requires_grad}
        return frozen - optimized_parameters([self.optimizer])

    def replace_parameter(self, old: Any, new: Any | None, name: str | None = None) -> None:
        """DeepSpeed saves under the names that it saw at the start."""
        for names in (getattr(owner, "param_names", {}) for owner in (self.model, self.optimizer)):
            if new is not None and old in names:
                names[new] = name or names.pop(old)

    def waiting_gradients(self, parameters: Iterable[Tensor]) -> Sequence[object]:
        return [self.gradient_stamp(parameters)]

    def gradients(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """With the partitions that `safe_set_full_grad` writes to."""
        partitions = [getattr(self.optimizer, "grad_partitions_flat_buffer", None)]
        for name in ("all_grad_tensors", "averaged_gradients"):
            partitions += [
                each for group in getattr(self.optimizer, name, {}).values() for each in group or ()
            ]
        return super().gradients(self.model.parameters()) + [each for each in partitions if each is not None]

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        """The number of backward passes since the last optimizer step."""
        return self.trains and self.optimizer.micro_step_id + 1

    def check_reset(self, training: bool) -> None:
        if not training:
            return
        if not self.trains:
            raise UnsupportedError(f"DeepSpeed's {type(self.optimizer).__name__} is not a ZeRO optimizer.")
        require(self.model, "_is_gradient_accumulation_boundary managed_gradient_accumulation zenflow")
        require(self.optimizer, "_backward_hook_state micro_step_id params_already_reduced reset_cpu_buffers")
        hooks = self.optimizer._backward_hook_state
        require(hooks, "reset_for_new_step backward_active_depth remaining_grad_acc_hooks")
        self._probe_reductions(self.optimizer)
        if self.model.zenflow or not self.model.managed_gradient_accumulation():
            raise UnsupportedError("ZenFlow and unmanaged gradient accumulation count backward passes.")

    def _probe_reductions(self, zero: Any) -> None:
        require(zero, "_release_ipg_buffers _release_preflattened_grad_buffers previous_reduced_grads")
        require(zero, "extra_large_param_to_reduce all_grad_tensors averaged_gradients cpu_offload")
        require(zero, " ".join(_OFFLOAD_IDS) * bool(zero.cpu_offload))

    def skip_step(self) -> None:
        self.reset(training=True)
        self.model.micro_steps += 1

    def stepping(self, optimizers: Iterable[Any]) -> list[Any]:
        return super().stepping([self.optimizer])

    def skips_overflows(self) -> bool:
        return bool(self.model.fp16_enabled() or getattr(self.optimizer, "check_grad_overflow", False))

    def scales_loss(self) -> bool:
        return bool(self.model.fp16_enabled())

    def dropped_updates(self) -> int:
        return int(self.model.skipped_steps)

    def closes_window(self) -> bool:
        return bool(self.model.is_gradient_accumulation_boundary())

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        before = self.model._is_gradient_accumulation_boundary
        self.model.set_gradient_accumulation_boundary(False)
        try:
            yield
        finally:
            self.model._is_gradient_accumulation_boundary = before  # None cannot be set in public

    def reset(self, training: bool) -> None:
        for timer in getattr(self.model.timers, "timers", {}).values():
            timer.started_ = False
        if not training:
            return
        zero, hooks = self.optimizer, self.optimizer._backward_hook_state
        hooks.reset_for_new_step()
        hooks.backward_active_depth = hooks.remaining_grad_acc_hooks = 0
        self._drop_reductions()
        self.model.zero_grad()  # first: on a CPU, stage 3's own zero_grad fails on a leftover gradient
        zero.zero_grad()

    def drop_gradients(self, optimized: Iterable[Tensor]) -> None:
        """The reset has covered the optimizer's, and its partitions keep their buffers."""

    def _drop_reductions(self) -> None:
        zero = self.optimizer
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero._release_ipg_buffers()
        zero._release_preflattened_grad_buffers()
        zero.params_already_reduced[:] = [False] * len(zero.params_already_reduced)
        for leftovers in (zero.extra_large_param_to_reduce, zero.all_grad_tensors, zero.averaged_gradients):
            leftovers.clear()
        zero.previous_reduced_grads.clear()
        zero.micro_step_id = -1
        if zero.cpu_offload:
            vars(zero).update({name: set() for name in _OFFLOAD_IDS})
            zero.reset_cpu_buffers()


class Zero1(Zero):
    stages = range(1, 2)


class Zero3(Zero):
    gathers, stages = True, range(3, 4)

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.offload = getattr(self.optimizer, "parameter_offload", self.optimizer)
        require(self.offload, "get_param_coordinator persistent_parameters")
        self.coordinator = self.offload.get_param_coordinator()
        require(self.coordinator, f"{PRIVATE}inflight_param_registry {PRIVATE}release_param")
        require(self.coordinator, "_invalidate_trace")
        self.status = sys.modules["deepspeed.runtime.zero.partition_parameters"].ZeroParamStatus
        self.in_flight = getattr(self.coordinator, f"{PRIVATE}inflight_param_registry")
        modules = [module for module in model.module.modules() if hasattr(module, "_external_params")]
        self._external = [(module, dict(module._external_params)) for module in modules]

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        return self.trains and self.optimizer.micro_step_id + self.optimizer._epilogue_ran_this_backward

    def check_reset(self, training: bool) -> None:
        super().check_reset(training)
        require(self.coordinator, f"{PRIVATE}active_backward_submodules")
        require_used(self.offload, "ds_grads_remaining applied_pre_backward_ref_cnt ds_recompute_parameters")
        require_used(self.offload, "_external_params _in_forward FWD_MODULE_STACK")

    def _probe_reductions(self, zero: Any) -> None:
        require(zero, "_offload_grad_written_ids _epilogue_ran_this_backward offload_optimizer")

    def forget_trace(self) -> None:
        if not self.coordinator.is_invalid_trace():
            self.coordinator._invalidate_trace()

    def replace_parameter(self, old: Any, new: Any | None, name: str | None = None) -> None:
        super().replace_parameter(old, new, name)
        if new is None and hasattr(old, "ds_status"):
            self.forget_trace()  # which would go on prefetching it
            old.ds_active_sub_modules.clear()
            old.partition()
            old.ds_persist = False
            persistent = self.offload.persistent_parameters
            persistent[:] = [other for other in persistent if other is not old]
            for module in self.model.module.modules():
                getattr(module, "_external_params", {}).pop(id(old), None)

    def reset(self, training: bool) -> None:
        super().reset(training)
        self.in_flight.clear()
        getattr(self.coordinator, f"{PRIVATE}active_backward_submodules").clear()
        self.forget_trace()  # a half-recorded trace differs between ranks
        for parameter in self.model.module.parameters():  # persistent ones too: they may hold zeros
            if hasattr(parameter, "ds_status"):
                parameter.ds_active_sub_modules.clear()
                parameter.ds_status = self.status.AVAILABLE
                parameter.partition()
        for module, external in self._external:
            module._external_params = dict(external)  # learnt in forward, so ranks differ in how much
            module.applied_pre_backward_ref_cnt = module.ds_grads_remaining = 0
            module.ds_recompute_parameters = set()
            module._parameters._in_forward = False
        # All engines share this stack, and each leaves its top module on it for good.
        stack, own = sys.modules[type(self.offload).__module__].FWD_MODULE_STACK, set(self.model.modules())
        start = next((i + 1 for i, module in enumerate(stack) if module is self.model.module), len(stack))
        stack[start:] = [module for module in stack[start:] if module not in own]

    @contextmanager
    def keeping_whole(self, parameters: list[Any]) -> Iterator[None]:
        """Collective."""
        persistent, kept = self.offload.persistent_parameters, set(parameters)
        added = [parameter for parameter in parameters if not parameter.ds_persist]

        def release(original: Callable[..., None], parameter: Any, *args: Any) -> None:
            if parameter not in kept:  # until its trace is complete, DeepSpeed ignores `ds_persist`
                original(parameter, *args)

        def release_all(original: Callable[..., None], *args: Any) -> None:
            kept.clear()  # the optimizer's step gathers them anew
            try:
                original(*args)
            finally:
                kept.update(parameters)

        for parameter in added:
            parameter.ds_persist = True
        persistent.extend(added)
        try:
            with (
                wrapped(self.coordinator, f"{PRIVATE}release_param", release),
                wrapped(self.coordinator, "release_and_reset_all", release_all),
            ):
                parameters[0].all_gather(parameters)
                yield
        finally:
            for parameter in added:
                parameter.ds_persist = False
            persistent[:] = [parameter for parameter in persistent if parameter.ds_persist]

    def _drop_reductions(self) -> None:
        zero = self.optimizer
        for bucket in zero.ipg_buckets.values():
            bucket.clear_params()
        zero.params_already_reduced.update(dict.fromkeys(zero.params_already_reduced, False))
        zero._offload_grad_written_ids = set()
        if zero.offload_optimizer:
            zero.reset_cpu_buffers()
