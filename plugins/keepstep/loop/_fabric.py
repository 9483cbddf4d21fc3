"""A loop whose model comes from `fabric.setup`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from keepstep import ConfigurationError, UnsupportedError
from keepstep._patching import replaced, require, wrapped
from keepstep._session import unwrapping
from keepstep.loop._fabric_state import FabricEntries
from keepstep.loop._framework import Framework, Turn, is_named
from keepstep.loop._state import LoopState

_SET_UP = "model, optimizer = fabric.setup(model, optimizer)"


def fabric_module_in(model: nn.Module) -> Any:
    """Returns Fabric's wrapper, which `torch.compile` may have wrapped in turn, or else None."""
    return next((each for each in unwrapping(model) if is_named(each, "_FabricModule")), None)


class SetUp(Framework):
    """Fabric's wrappers know their strategy, so backward and the step need no `Fabric` object."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        super().__init__(model, optimizers)
        self._module = fabric_module_in(model)
        if self._module is None:
            raise ConfigurationError(f"Guarded takes the model that Fabric has set up: {_SET_UP}.")
        self._wrappers = sys.modules[type(self._module).__module__]
        require(self._module, "_strategy _forward_module")
        require(self._wrappers, "_in_fabric_backward")
        self._strategy = self._module._strategy
        if is_named(self._strategy, "XLAStrategy") or is_named(self._strategy, "XLAFSDPStrategy"):
            raise UnsupportedError("XLA runs the step and its collectives itself.")
        self.wraps_optimizers = all(is_named(each, "_FabricOptimizer") for each in optimizers)
        if not self.wraps_optimizers and self._scaler() is not None:
            raise ConfigurationError(f"Only Fabric's optimizer unscales the gradients of fp16: {_SET_UP}.")

    @contextmanager
    def batch(self, accumulate: bool | None) -> Iterator[Turn]:
        self._tell_deepspeed(bool(accumulate))
        with super().batch(accumulate) as turn:
            yield turn

    def backward(self, loss: Tensor) -> None:
        module = self.deepspeed
        if module is None:
            module = self._module._forward_module
        # Without the flag, the hooks on the model's outputs raise under mixed precision.
        with replaced(self._wrappers, "_in_fabric_backward", True):
            self._strategy.backward(loss, module)

    def step(self, optimizers: Sequence[Any]) -> None:
        """Fabric's optimizer passes DeepSpeed's engine by, so it does not count a step's batches."""
        engine = self.deepspeed
        if engine is None or not (optimizers and self.wraps_optimizers):
            super().step(optimizers)
        elif engine.gradient_accumulation_steps() == 1 and engine.is_gradient_accumulation_boundary():
            optimizers[0].step()
        else:
            engine.step()

    def _scaler(self) -> Any:
        return getattr(self._strategy.precision, "scaler", None)

    def _unscale(self, optimizers: Sequence[Any]) -> None:
        for optimizer in optimizers:
            self._strategy.precision.unscale_gradients(getattr(optimizer, "optimizer", optimizer))


class WithFabric(SetUp):
    """With the `Fabric` object, it also follows `no_backward_sync`, `save` and `load`."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], fabric: Any) -> None:
        if not is_named(fabric, "Fabric"):
            raise ConfigurationError(f"fabric= takes a Fabric, not a {type(fabric).__name__}.")
        super().__init__(model, optimizers)
        self._fabric = fabric
        # The `enabled` of each `no_backward_sync` block that the loop is in, for this model.
        self._blocks: list[bool] = []

    def install(self, cleanup: ExitStack, state: LoopState) -> None:
        cleanup.enter_context(wrapped(self._fabric, "no_backward_sync", self._no_backward_sync))
        cleanup.enter_context(FabricEntries(self._fabric, state).following())

    def _no_backward_sync(
        self, original: Callable[..., AbstractContextManager[object]], module: nn.Module, enabled: bool = True
    ) -> AbstractContextManager[object]:
        block = original(module, enabled)
        if fabric_module_in(module) is not self._module:
            return block
        return self._noting(block, bool(enabled))

    @contextmanager
    def _noting(self, block: AbstractContextManager[object], enabled: bool) -> Iterator[None]:
        self._blocks.append(enabled)
        try:
            with block:
                yield
        finally:
            self._blocks.pop()

    def gathers(self) -> list[tuple[object, str]]:
        if self._fabric.world_size == 1:
            return []
        return [(self._fabric, "all_gather"), (self._fabric, "all_reduce")]

    @contextmanager
    def batch(self, accumulate: bool | None) -> Iterator[Turn]:
        if any(self._blocks):
            if accumulate is False:
                raise ConfigurationError(
                    "accumulate=False contradicts the no_backward_sync around it. Leave it out."
                )
            accumulate = True
        with super().batch(accumulate) as turn:
            yield turn._replace(skips_sync=turn.skips_sync and not self._blocks)

    def backward(self, loss: Tensor) -> None:
        self._fabric.backward(loss, model=self._module)
