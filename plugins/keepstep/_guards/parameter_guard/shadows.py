"""Lets a frozen table, such as one of positions, regrow under an engine that has sharded the old one.

The new table *shadows* the parameter of its name, which stays registered and with the engine. An instance
attribute comes before `nn.Module.__getattr__`, so the module reads the new table. The engine goes on
gathering the old one, alike on all ranks, whichever of them have regrown theirs.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from keepstep._engines import Slot
from keepstep._patching import ModuleHook, after_forward, before_forward

# As `Engine.slots` returns them: the parameter that the engine knows in each slot, and its whole shape.
Slots = Mapping[Slot, tuple[Tensor, torch.Size]]


class _DropsOneWrite(dict[str, Tensor | None]):
    """Stands in for a module's `_parameters` until the next write, which it drops.

    Torch's registration hook cannot veto a registration, so torch is made to register into this.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._parameters)
        self._module = module
        self._real = module._parameters

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        vars(self._module)["_parameters"] = self._real


class Shadows(ExitStack):
    """The tables that shadow a parameter. Closing it removes its hooks, and keeps the tables for a save.

    FSDP1 keeps its own views in the same instance attributes. So if it `reapplies`, a table is in place only
    during its module's forward.
    """

    def __init__(self, reapplies: bool = False) -> None:
        super().__init__()
        self.tables: dict[Slot, Tensor] = {}
        self._reapplies = reapplies
        self._displaced: dict[Slot, object] = {}
        self._device: torch.device | None = None

    def adopt(self, slots: Slots) -> None:
        """Takes on the tables of an earlier run or of a checkpoint, which `to()` has passed by."""
        for (module, name), (parameter, _) in slots.items():
            self._device = parameter.device
            table = vars(module).get(name)
            if isinstance(table, nn.Parameter) and table is not parameter:
                self.restore(module, name, table)

    def forget_unless_regrown(self, slots: Slots) -> None:
        """Drops the tables that have the original's shape, since they would hide the values of a load."""
        for (module, name), table in list(self.tables.items()):
            if (module, name) not in slots:
                continue
            _, original_shape = slots[module, name]
            if table.shape == original_shape:
                del self.tables[module, name]
                vars(module).pop(name, None)

    def put(self, module: nn.Module, name: str, table: Tensor) -> bool:
        """Shadows a slot from inside the registration hook. Returns whether the slot had no table yet."""
        vars(module)["_parameters"] = _DropsOneWrite(module)
        vars(module)[name] = table
        return self._note(module, name, table)

    def restore(self, module: nn.Module, name: str, table: Tensor) -> None:
        """Shadows a slot with a table that was made earlier, perhaps on another device."""
        if self._device is not None:
            table.data = table.data.to(self._device)
        self._note(module, name, table)
        if not self._reapplies:
            vars(module)[name] = table

    def _note(self, module: nn.Module, name: str, table: Tensor) -> bool:
        is_new = (module, name) not in self.tables
        self.tables[module, name] = table
        if is_new and self._reapplies:
            self.enter_context(before_forward(module, ModuleHook(partial(self._show, module, name))))
            self.enter_context(after_forward(module, ModuleHook(partial(self._hide, module, name))))
        return is_new

    def _show(self, module: nn.Module, name: str, *_: object) -> None:
        self._displaced[module, name] = vars(module).get(name)
        if (module, name) in self.tables:
            vars(module)[name] = self.tables[module, name]

    def _hide(self, module: nn.Module, name: str, *_: object) -> None:
        vars(module).pop(name, None)
        displaced = self._displaced.pop((module, name), None)
        if displaced is not None:
            vars(module)[name] = displaced
