"""DeepSpeed ZeRO, stages 1 to 3."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from keepstep._engines.base import Engine, require
from keepstep._engines.inspection import optimized_parameters
from keepstep._errors import UnsupportedError
from keepstep._patching import wrapped

PRIVATE = "_PartitionedParameterCoordinator__"


def engine_for(model: Any) -> "Zero":
    return Zero3(model) if model.zero_optimization_stage() == 3 else Zero(model)


class Zero(Engine):
    """Stages 1 and 2. An engine that only evaluates has no ZeRO optimizer."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.engine, self.optimizer = model, model.optimizer
        self.stage = int(model.zero_optimization_stage())
        self.name = f"ZeRO-{self.stage}"
        self.library = f"DeepSpeed {sys.modules['deepspeed'].__version__}"

    def frozen_for_good(self) -> set[Tensor]:
        frozen: set[Tensor] = {p for p in self.model.parameters() if not p.requires_grad}
        return frozen - optimized_parameters([self.optimizer])

    def check_splitting(self) -> None:
        if not hasattr(self.optimizer, "ipg_buckets"):
            raise UnsupportedError(f"DeepSpeed's {type(self.optimizer).__name__} is not a ZeRO optimizer.")
        require(
            self.optimizer,
            [
                "_backward_hook_state",
                "_offload_boundary_param_ids" if self.stage == 3 else "all_grad_tensors",
            ],
            self.library,
        )
        require(
            self.engine, ["_is_gradient_accumulation_boundary", "managed_gradient_accumulation"], self.library
        )
        if self.engine.zenflow or not self.engine.managed_gradient_accumulation():
            raise UnsupportedError("ZenFlow and unmanaged gradient accumulation count backward passes.")

    def skip_step(self) -> None:
        self.reset(training=True)
        self.engine.micro_steps += 1

    def is_mid_window(self) -> bool:
        return bool(self.engine.micro_steps % self.engine.gradient_accumulation_steps())

    def closes_window(self) -> bool:
        return bool(self.engine.is_gradient_accumulation_boundary())

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        before = self.engine._is_gradient_accumulation_boundary
        self.engine.set_gradient_accumulation_boundary(False)
        try:
            yield
        finally:
            self.engine._is_gradient_accumulation_boundary = before  # None cannot be set in public

    def reset(self, training: bool) -> None:
        for timer in getattr(self.engine.timers, "timers", {}).values():
            timer.started_ = False
        if not training:
            return
        zero, hooks = self.optimizer, self.optimizer._backward_hook_state
        hooks.reset_for_new_step()
        hooks.backward_active_depth = hooks.remaining_grad_acc_hooks = 0
        self._drop_reductions()
        self.engine.zero_grad()  # first: on a CPU, stage 3's own zero_grad fails on a leftover gradient
        zero.zero_grad()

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
            for name in ("accumulated", "partition_only", "unpublished"):
                setattr(zero, f"_offload_{name}_param_ids", set())
            zero.reset_cpu_buffers()


class Zero3(Zero):
    gathers = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.offload = getattr(self.optimizer, "parameter_offload", self.optimizer)
        require(self.offload, ["get_param_coordinator"], self.library)
        self.coordinator = self.offload.get_param_coordinator()
        names = [
            f"{PRIVATE}inflight_param_registry",
            f"{PRIVATE}active_backward_submodules",
            "_invalidate_trace",
        ]
        require(self.coordinator, names, self.library)
        self.status = sys.modules["deepspeed.runtime.zero.partition_parameters"].ZeroParamStatus
        self.in_flight = getattr(self.coordinator, names[0])
        self._external = [
            (m, dict(m._external_params)) for m in model.module.modules() if hasattr(m, "_external_params")
        ]

    def reset(self, training: bool) -> None:
        super().reset(training)
        self.in_flight.clear()
        getattr(self.coordinator, f"{PRIVATE}active_backward_submodules").clear()
        if not self.coordinator.is_invalid_trace():
            self.coordinator._invalidate_trace()  # a half-recorded trace differs between ranks
        for parameter in self.engine.module.parameters():  # persistent ones too: they may hold zeros
            if hasattr(parameter, "ds_status"):
                parameter.ds_active_sub_modules.clear()
                parameter.ds_status = self.status.AVAILABLE
                parameter.partition()
        for module, external in self._external:
            module._external_params = dict(external)  # learnt in forward, so ranks differ in how much
            module.applied_pre_backward_ref_cnt = module.ds_grads_remaining = 0
            module.ds_recompute_parameters = set()
            module._parameters._in_forward = False
        stack = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK
        del stack[next(i for i, module in enumerate(stack) if module is self.engine.module) + 1 :]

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
