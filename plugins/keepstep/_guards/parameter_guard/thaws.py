"""DDP and ZeRO ignore for good a parameter that was frozen when they took the model."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from keepstep._engines import DDP, Engine, optimized_parameters
from keepstep._errors import ParameterError
from keepstep._report import listing, warn
from keepstep._tree import read_all


class Thaws:
    def __init__(self, engine: Engine, named: Mapping[str, Tensor], optimizers: Callable[[], Any]) -> None:
        self._engine, self._optimizers = engine, optimizers
        frozen = engine.frozen_for_good()
        self._frozen = {name: parameter for name, parameter in named.items() if parameter in frozen}

    def check(self) -> None:
        """After backward, so before any rank has stepped on a gradient of its own."""
        if not any(read_all(self._frozen.values(), "requires_grad")):
            return
        thawed = {name: p for name, p in self._frozen.items() if p.requires_grad}
        if not isinstance(self._engine, DDP):
            warn(self._message(list(thawed), "they do not train"))
            self._frozen = {name: p for name, p in self._frozen.items() if name not in thawed}
            return
        optimized = optimized_parameters(self._optimizers())
        if names := [name for name, p in thawed.items() if p.grad is not None and p in optimized]:
            raise ParameterError(self._message(names, "each rank would train its own copy"))

    def _message(self, names: list[str], outcome: str) -> str:
        return (
            f"Parameters that were frozen when {self._engine.name} took the model have been unfrozen, so "
            f"{outcome}: {listing(names)}. Freeze them later, when training starts."
        )
