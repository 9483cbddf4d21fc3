"""Frozen tables that hide the parameter of their name, which stays registered and with the engine.

An instance attribute comes before `nn.Module.__getattr__`, so the module reads the new table. The engine
goes on gathering the old one, alike on all ranks, whichever of them have regrown theirs.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines import Slot
from keepstep._patching import ModuleHook, after_forward, before_forward


class _DropsOneWrite(dict[str, Any]):
    """torch's registration hook cannot veto, so it is made to register into this."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._parameters)
        self._module, self._real = module, module._parameters

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self._module)["_parameters"] = self._real


class Shadows(ExitStack):
    """If it `reapplies`, a table is in place only during its module's forward, as FSDP1 needs."""

    def __init__(self, reapplies: bool = False) -> None:
        super().__init__()
        self.tables: dict[Slot, Tensor] = {}
        self._reapplies = reapplies
        self._hidden: dict[Slot, Any] = {}
        self._device: torch.device | None = None

    def adopt(self, slots: Mapping[Slot, tuple[Any, Any]]) -> None:
        """Takes on the tables of an earlier run or of a checkpoint, which `to()` has passed by."""
        for (module, name), (parameter, _) in slots.items():
            self._device = parameter.device
            if isinstance(table := vars(module).get(name), nn.Parameter) and table is not parameter:
                self.restore(module, name, table)

    def forget_unless_regrown(self, slots: Mapping[Slot, tuple[Any, Any]]) -> None:
        """Before a load, whose values a table of the original's shape would hide."""
        for (module, name), table in list(self.tables.items()):
            if table.shape == slots.get((module, name), (None, None))[1]:
                del self.tables[module, name]
                vars(module).pop(name, None)

    def put(self, module: nn.Module, name: str, table: Tensor) -> bool:
        """From the registration hook. True the first time for a slot."""
        vars(module)["_parameters"] = _DropsOneWrite(module)
        vars(module)[name] = table
        return self._note((module, name), table)

    def restore(self, module: nn.Module, name: str, table: Tensor) -> None:
        table.data = table.data.to(self._device or table.device)
        self._note((module, name), table)
        if not self._reapplies:
            vars(module)[name] = table

    def _note(self, slot: Slot, table: Tensor) -> bool:
        is_new = slot not in self.tables
        self.tables[slot] = table
        if is_new and self._reapplies:
            self.enter_context(before_forward(slot[0], ModuleHook(lambda *_: self._show(slot))))
            self.enter_context(after_forward(slot[0], ModuleHook(lambda *_: self._hide(slot))))
        return is_new

    def _show(self, slot: Slot) -> None:
        self._hidden[slot] = vars(slot[0]).get(slot[1])
        if slot in self.tables:
            vars(slot[0])[slot[1]] = self.tables[slot]

    def _hide(self, slot: Slot) -> None:
        vars(slot[0]).pop(slot[1], None)
        if (hidden := self._hidden.pop(slot, None)) is not None:
            vars(slot[0])[slot[1]] = hidden
