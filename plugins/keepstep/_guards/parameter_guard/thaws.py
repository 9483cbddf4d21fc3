"""Notices parameters that thaw too late. DDP and ZeRO ignore those that were frozen at their start."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor

from keepstep._engines import DDP, Engine, optimized_parameters
from keepstep._errors import ParameterError
from keepstep._report import listing, warn
from keepstep._tree import read_all


class Thaws:
    """Watches the parameters that the engine will never train. It must be made before the first step."""

    def __init__(
        self, engine: Engine, named: Mapping[str, Tensor], optimizers: Callable[[], Iterable[object]]
    ) -> None:
        self._engine = engine
        self._optimizers = optimizers
        frozen = engine.frozen_for_good()
        self._frozen = {name: parameter for name, parameter in named.items() if parameter in frozen}

    def check(self) -> None:
        """Call it after backward, so that no rank has yet stepped on a gradient of its own."""
        if not any(read_all(self._frozen.values(), "requires_grad")):
            return
        thawed = {name: parameter for name, parameter in self._frozen.items() if parameter.requires_grad}
        if isinstance(self._engine, DDP):
            self._refuse_local_updates(thawed)
            return
        warn(self._message(list(thawed), "they do not train"))
        for name in thawed:
            del self._frozen[name]

    def _refuse_local_updates(self, thawed: Mapping[str, Tensor]) -> None:
        """DDP does not average these gradients, which does harm only if an optimizer steps on them."""
        optimized = optimized_parameters(self._optimizers())
        names = [name for name, each in thawed.items() if each.grad is not None and each in optimized]
        if names:
            raise ParameterError(self._message(names, "each rank would train its own copy"))

    def _message(self, names: Sequence[str], outcome: str) -> str:
        return (
            f"Parameters that were frozen when {self._engine.name} took the model have been unfrozen, so "
            f"{outcome}: {listing(names)}. Freeze them later, when training starts."
        )
