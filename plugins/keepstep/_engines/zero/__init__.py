"""DeepSpeed's ZeRO.

Stage 1 partitions the optimizer's state over the ranks, stage 2 the gradients too, and stage 3 also the
parameters. The reductions are the work of DeepSpeed's own optimizer, which wraps the user's.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from keepstep._engines.base import Engine, optimized_parameters
from keepstep._engines.zero import upstream
from keepstep._errors import UnsupportedError
from keepstep._patching import require, wrapped

if TYPE_CHECKING:
    from keepstep._engines.zero.upstream import DeepSpeedEngine, ZeroParameter


def is_zero3_parameter(parameter: Tensor) -> TypeGuard[ZeroParameter]:
    return hasattr(parameter, "ds_status")


class Zero(Engine):
    """Stage 2, and what the stages share.

    An abandoned attempt leaves gradients in half-filled buckets, and DeepSpeed's counts of running backward
    passes too high.
    """

    wraps_all = True
    stages = range(4)
    model: DeepSpeedEngine

    def __init__(self, model: DeepSpeedEngine) -> None:
        super().__init__(model)
        self.optimizer = model.optimizer
        self.stage = int(model.zero_optimization_stage())
        self.name = f"ZeRO-{self.stage}"
        self.trains = upstream.is_zero_optimizer(self.optimizer)

    @classmethod
    def is_unit(cls, module: nn.Module) -> bool:
        # It asks the class, because wrappers pass on the attributes of the engine inside them.
        stage_of = getattr(type(module), "zero_optimization_stage", None)
        return stage_of is not None and stage_of(module) in cls.stages

    def averaging_groups(self) -> list[list[ProcessGroup]]:
        return [[self.model.data_parallel_group]]

    def is_replicated(self, parameter: Tensor) -> bool:
        # DeepSpeed marks the parameters of experts with `allreduce = False`.
        return self.stage < 3 and self.model.mp_world_size == 1 and getattr(parameter, "allreduce", True)

    def frozen_for_good(self) -> set[Tensor]:
        """DeepSpeed has partitioned only the parameters that required a gradient when it started."""
        frozen = {parameter for parameter in self.model.parameters() if not parameter.requires_grad}
        return frozen - optimized_parameters([self.optimizer])

    def replace_parameter(self, old: Tensor, new: Tensor | None, name: str | None = None) -> None:
        """DeepSpeed saves parameters under the names that it saw at the start, and knows no new one."""
        if new is None:
            return
        for owner in (self.model, self.optimizer):
            names = getattr(owner, "param_names", {})
            if old not in names:
                continue
            if name:
                names[new] = name
            else:
                names[new] = names.pop(old)

    def waiting_gradients(self, parameters: Iterable[Tensor]) -> Sequence[object]:
        return [self.gradient_stamp(parameters)]

    def gradients(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """They include the partitions in DeepSpeed's optimizer, to which `safe_set_full_grad` writes."""
        partitions = [getattr(self.optimizer, "grad_partitions_flat_buffer", None)]
        for name in ("all_grad_tensors", "averaged_gradients"):
            for group in getattr(self.optimizer, name, {}).values():
                if group is not None:
                    partitions.extend(group)
        return super().gradients(self.model.parameters()) + [each for each in partitions if each is not None]

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        """It counts the backward passes since the last optimizer step. DeepSpeed's count starts at -1."""
        if not self.trains:
            return 0
        return self.optimizer.micro_step_id + 1

    def check_reset(self, training: bool) -> None:
        if not training:
            return
        if not self.trains:
            raise UnsupportedError(f"DeepSpeed's {type(self.optimizer).__name__} is not a ZeRO optimizer.")
        upstream.require_buckets(self.optimizer, self.stage)
        require(self.model, "_is_gradient_accumulation_boundary zenflow")
        require(self.optimizer, "reset_cpu_buffers")
        self._require_reductions()
        if self.model.zenflow or upstream.leaves_accumulation_to_user(self.model):
            raise UnsupportedError("ZenFlow and unmanaged gradient accumulation count backward passes.")

    def mend(self, cleanup: ExitStack) -> None:
        if not self.trains:
            return
        # On a release that lacks these names, no guard splits a batch or stands in.
        with suppress(UnsupportedError):
            upstream.require_buckets(self.optimizer, self.stage)
            upstream.mend_accumulation(self.model, self.stage, cleanup)

    def skip_step(self) -> None:
        """DeepSpeed's `step` would clear the gradients and count the batch, which decides its boundaries."""
        self.reset(training=True)
        self.model.micro_steps += 1

    def inner_optimizers(self, optimizers: Iterable[object]) -> list[Optimizer]:
        return super().inner_optimizers([self.optimizer])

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
            # None lets DeepSpeed count the batches itself, and the public setter is only meant for a bool.
            self.model._is_gradient_accumulation_boundary = before

    def reset(self, training: bool) -> None:
        # A timer that is still running would refuse to start again.
        for timer in getattr(self.model.timers, "timers", {}).values():
            timer.started_ = False
        if not training:
            return
        upstream.forget_backward(self.model)
        self._drop_reductions()
        upstream.forget_reduced(self.optimizer)
        # The model comes first. On a CPU, the `zero_grad` of stage 3 fails on a leftover gradient.
        self.model.zero_grad()
        self.optimizer.zero_grad()

    def drop_gradients(self, optimized: Iterable[Tensor]) -> None:
        """The reset has covered the optimizer's parameters, and its partitions must keep their buffers."""

    def _require_reductions(self) -> None:
        """Requires the names that `_drop_reductions` uses."""
        zero = self.optimizer
        require(zero, "_release_ipg_buffers previous_reduced_grads extra_large_param_to_reduce cpu_offload")

    def _drop_reductions(self) -> None:
        """Forgets the gradients that wait in buckets, and those that the window has already reduced."""
        zero = self.optimizer
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero._release_ipg_buffers()
        zero.params_already_reduced[:] = [False] * len(zero.params_already_reduced)
        zero.extra_large_param_to_reduce.clear()
        zero.all_grad_tensors.clear()
        zero.averaged_gradients.clear()
        zero.previous_reduced_grads.clear()
        zero.micro_step_id = -1
        if zero.cpu_offload:
            zero.reset_cpu_buffers()


class Zero1(Zero):
    """Stage 1 is reset as stage 2 is. It has a class so that it can have a stand-in of its own."""

    stages = range(1, 2)


class Zero3(Zero):
    """Stage 3, whose *coordinator* gathers each module's parameters and releases them again.

    The coordinator records the order of modules in a *trace*, and prefetches by it in later steps.
    """

    gathers = True
    stages = range(3, 4)

    def __init__(self, model: DeepSpeedEngine) -> None:
        super().__init__(model)
        # This object hooks the modules. An engine that only evaluates has it in place of an optimizer.
        self.offload = getattr(self.optimizer, "parameter_offload", self.optimizer)
        require(self.offload, "get_param_coordinator persistent_parameters")
        self.coordinator = self.offload.get_param_coordinator()
        require(self.coordinator, "_PartitionedParameterCoordinator__inflight_param_registry")
        require(self.coordinator, "_PartitionedParameterCoordinator__release_param _invalidate_trace")
        self.status = sys.modules["deepspeed.runtime.zero.partition_parameters"].ZeroParamStatus
        # For each parameter whose gather has not been waited for, this has the handle.
        self.in_flight = self.coordinator._PartitionedParameterCoordinator__inflight_param_registry
        # A module's external parameters are those of other modules that are gathered along with its own.
        modules = [module for module in model.module.modules() if hasattr(module, "_external_params")]
        self._external_at_start = [(module, dict(module._external_params)) for module in modules]

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        if not self.trains:
            return 0
        return self.optimizer.micro_step_id + upstream.has_uncounted_backward(self.optimizer)

    def check_reset(self, training: bool) -> None:
        super().check_reset(training)
        upstream.require_module_hooks(self.offload)

    def forget_trace(self) -> None:
        """Stops the coordinator's prefetching, until it has recorded a new trace."""
        if not self.coordinator.is_invalid_trace():
            self.coordinator._invalidate_trace()

    def replace_parameter(self, old: Tensor, new: Tensor | None, name: str | None = None) -> None:
        super().replace_parameter(old, new, name)
        if new is None and is_zero3_parameter(old):
            self._stop_gathering(old)

    def _stop_gathering(self, removed: ZeroParameter) -> None:
        """DeepSpeed releases only the model's parameters, so it would gather this one and never let it go."""
        self.forget_trace()
        removed.ds_active_sub_modules.clear()
        removed.partition()
        removed.ds_persist = False
        persistent = self.offload.persistent_parameters
        persistent[:] = [other for other in persistent if other is not removed]
        for module in self.model.module.modules():
            getattr(module, "_external_params", {}).pop(id(removed), None)

    def reset(self, training: bool) -> None:
        super().reset(training)
        self.in_flight.clear()
        upstream.forget_modules_in_backward(self.coordinator, list(self.model.module.modules()))
        self.forget_trace()  # A half-recorded trace differs between ranks.
        # Persistent parameters are partitioned too, since a failed rank has answered gathers with zeros.
        for parameter in self.model.module.parameters():
            if is_zero3_parameter(parameter):
                parameter.ds_active_sub_modules.clear()
                parameter.ds_status = self.status.AVAILABLE  # DeepSpeed will not partition one in flight.
                parameter.partition()
        for module, external in self._external_at_start:
            # DeepSpeed finds more of them in forward, and the ranks have not come equally far.
            module._external_params = dict(external)
            module.applied_pre_backward_ref_cnt = 0
            module.ds_grads_remaining = 0
            module._parameters._in_forward = False
        self._unwind_module_stack()

    def _unwind_module_stack(self) -> None:
        """Takes the modules whose forward was cut short off DeepSpeed's stack of running modules.

        All engines share that stack, and each leaves its top module on it for good.
        """
        stack = sys.modules[type(self.offload).__module__].FWD_MODULE_STACK
        own = set(self.model.modules())
        for index, module in enumerate(stack):
            if module is self.model.module:
                stack[index + 1 :] = [above for above in stack[index + 1 :] if above not in own]
                return

    @contextmanager
    def keeping_whole(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Keeps some parameters gathered, as DeepSpeed does its persistent ones. Collective."""
        wanted = [parameter for parameter in parameters if is_zero3_parameter(parameter)]
        kept = set(wanted)
        added = [parameter for parameter in wanted if not parameter.ds_persist]
        persistent = self.offload.persistent_parameters

        def release(original: Callable[..., None], parameter: ZeroParameter, *args: object) -> None:
            # Until its trace is complete, DeepSpeed ignores `ds_persist`.
            if parameter not in kept:
                original(parameter, *args)

        def release_all(original: Callable[..., None], *args: object) -> None:
            # DeepSpeed insists on releasing everything here. The optimizer's step gathers them anew.
            kept.clear()
            try:
                original(*args)
            finally:
                kept.update(wanted)

        for parameter in added:
            parameter.ds_persist = True
        persistent.extend(added)
        try:
            with (
                wrapped(self.coordinator, "_PartitionedParameterCoordinator__release_param", release),
                wrapped(self.coordinator, "release_and_reset_all", release_all),
            ):
                wanted[0].all_gather(wanted)
                yield
        finally:
            for parameter in added:
                parameter.ds_persist = False
            persistent[:] = [parameter for parameter in persistent if parameter.ds_persist]

    def _require_reductions(self) -> None:
        require(self.optimizer, "offload_optimizer")

    def _drop_reductions(self) -> None:
        zero = self.optimizer
        for bucket in zero.ipg_buckets.values():
            upstream.empty_stage3_bucket(bucket)
        zero.params_already_reduced.update(dict.fromkeys(zero.params_already_reduced, False))
        if zero.offload_optimizer:
            zero.reset_cpu_buffers()
