"""ParameterGuard: notices parameters that change hands after the engine has taken the model."""

import itertools
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registration

from keepstep._engines import DDP, FSDP1, Engine, Slot, Zero3, find_engine, optimized_parameters
from keepstep._errors import ConfigurationError, ParameterError
from keepstep._frames import calling_line, is_in_forward, outwards
from keepstep._guards.base import Checkpoint, Guard
from keepstep._guards.parameter_guard.shadows import Shadows
from keepstep._patching import EagerHook
from keepstep._report import listing, say, suggestion, warn
from keepstep._tree import ModuleTree, children, join, own_parameters, read_all

_ENGINES = ("torch.distributed.", "deepspeed.")
_FIX = (
    "Create it before training starts, in __init__ or configure_model, and change its values in place. "
    "If it is not meant to train, make it a buffer, or freeze it before training starts."
)


class Thaws:
    """DDP and ZeRO ignore for good a parameter that was frozen when they took the model."""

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


class ParameterGuard(Guard):
    part = "tables"
    _tree: ModuleTree | None
    _thaws: Thaws | None

    def set_up(self) -> None:
        self._watching = self.cleanup.enter_context(ExitStack())
        self._hooks = ExitStack()
        self._engine = Engine(self.host.model)
        self._names: dict[nn.Module, str] = {}
        self._slots: dict[Slot, tuple[Any, Any]] = {}
        self._known: set[int] = set()
        self._shadows = Shadows()
        self._unsettled: list[tuple[Tensor, str]] = []  # new tables that their module has yet to freeze
        self._has_moved = False
        self.release_model()

    def engine_ready(self) -> None:
        self.release_model()
        self._engine = engine = find_engine(self.host.wrapped())
        tree = ModuleTree(self.host.model)
        self._names = tree.names
        self._slots = engine.slots(self._names)
        kept = self._kept()
        if type(engine) is Engine:
            return
        if kept and isinstance(engine, Zero3):
            self._watching.enter_context(engine.keeping_whole(kept))
        self._known = {id(parameter) for parameter, _ in self._slots.values()}
        self._shadows = self._watching.enter_context(Shadows(reapplies=isinstance(engine, FSDP1)))
        self._shadows.adopt(self._slots)
        self._tree = tree
        if not engine.swaps_parameters:  # one that does restores what was deleted
            self._registries = self._read_registries()
        if self.host.spec.world_size > 1 or not isinstance(engine, DDP):
            self._thaws = Thaws(engine, self._by_name(), self.host.optimizers)
        self._count = self._count_parameters()
        watch = self._watching.push(self._hooks).enter_context
        watch(registration.register_module_parameter_registration_hook(EagerHook(self._on_parameter)))
        watch(registration.register_module_module_registration_hook(EagerHook(self._on_module)))

    def training_ended(self) -> None:
        self._hooks.close()

    def release_model(self) -> None:
        self._watching.close()
        self._registries, self._count, self._tree, self._thaws = list[Any](), 0, None, None

    def _by_name(self) -> dict[str, Any]:
        return {join(self._names.get(module, ""), name): p for (module, name), (p, _) in self._slots.items()}

    def _kept(self) -> list[Any]:
        named, kept = self._by_name(), {}
        for pattern in self.options.keep_unsharded:
            found = [p for n, p in named.items() if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
            if not found:
                hint = suggestion(pattern, named)
                raise ConfigurationError(f"keep_unsharded: {pattern!r} matches no parameter. {hint}")
            kept.update({id(parameter): parameter for parameter in found})
        return list(kept.values())

    def _on_parameter(self, module: nn.Module, name: str, new: nn.Parameter) -> None:
        """Runs before any module in the process registers a parameter."""
        old, shape = self._slots.get((module, name), (None, None))
        if new is old or module not in self._names or _is_the_engines_doing():
            return
        if id(new) in self._known:
            self._has_moved = True
            return
        path = join(self._names[module], name)
        message = (
            f"{type(module).__name__} {'adds' if old is None else 'replaces'} the trainable parameter {path} "
            f"at {calling_line()}, after {self._engine.name} has taken the model. The new one would be "
            f"unknown to the optimizer and to the other ranks. {_FIX}"
        )
        if new.requires_grad if old is None else old.requires_grad:
            raise ParameterError(message)
        self._unsettled.append((new, message))
        if old is not None and name not in module._parameters and not self._engine.swaps_parameters:
            module._parameters[name] = old  # it was deleted to make room
        if new.shape == shape and not self._engine.gathers:
            self._engine.replace_parameter(old, new)
            self._shadows.tables.pop((module, name), None)
            self._slots[module, name] = new, shape
            self._known = self._known - {id(old)} | {id(new)}
            return
        if new.shape == shape and (module, name) not in self._shadows.tables:
            warn(f"{self._engine.name} goes on saving the first values of {path}. Make it a buffer.")
        if self._shadows.put(module, name, new):
            say(f"ParameterGuard: {path} was set at {calling_line()}. Each rank keeps its own.")

    def _on_module(self, holder: nn.Module, name: str, added: nn.Module | None) -> None:
        if added is None or added in self._names or holder not in self._names or _is_the_engines_doing():
            return
        self._admit(holder, name, added, f"at {calling_line()}")

    def _find_inserted(self) -> None:
        """A list's `insert` calls no registration hook."""
        if self._tree is None or not self._tree.is_stale():
            return
        before, self._tree = self._tree.names, ModuleTree(self.host.model)
        for holder in self._names:
            for name, added in children(holder):
                if added not in before and added not in self._names:
                    self._admit(holder, name, added, "by insertion")

    def _admit(self, holder: nn.Module, name: str, added: nn.Module, where: str) -> None:
        owners = [module for module in added.modules() if module not in self._names]
        new = [(m, key, p) for m in owners for key, p in own_parameters(m) if id(p) not in self._known]
        message = (
            f"{type(holder).__name__} adds {join(self._names[holder], name)}, with trainable parameters, "
            f"{where}, after {self._engine.name} has taken the model. They would never train. {_FIX}"
        )
        is_zero3 = isinstance(self._engine, Zero3)
        is_called = is_in_forward()
        for module, key, parameter in new:
            if parameter.requires_grad and (is_called or is_zero3 or parameter.grad is not None):
                raise ParameterError(message)
            if parameter.requires_grad:  # an average or a teacher may never be asked for a gradient
                self._watching.enter_context(parameter.register_hook(lambda _: _raise(message)))
            elif is_zero3 and not hasattr(parameter, "ds_id"):  # it takes every parameter for one of its own
                del module._parameters[key]
                module.register_buffer(key, parameter.data)

    def _read_registries(self) -> list[Any]:
        """A scripted module's registry is no dict, and cannot change."""
        return [m._parameters for m in self._names if isinstance(m._parameters, dict) and m._parameters]

    def _count_parameters(self) -> int:
        values = itertools.chain.from_iterable(map(dict.values, self._registries))
        return len([None for value in values if value is not None])

    def before_forward(self) -> None:
        self._find_inserted()

    def after_backward(self) -> None:
        self._find_inserted()
        if self._thaws:
            self._thaws.check()
        unsettled, self._unsettled = self._unsettled, []
        for table, message in unsettled:
            if table.requires_grad:
                raise ParameterError(message)
        if self._has_moved or self._count_parameters() != self._count:
            self._has_moved = False
            self._report_moves()

    def _report_moves(self) -> None:
        before, self._slots = self._slots, self._engine.slots(self._names)
        now = {id(parameter): path for path, parameter in reversed(self._by_name().items())}
        for (module, name), (parameter, _) in before.items():
            path = join(self._names.get(module, ""), name)
            if id(parameter) not in now:
                warn(f"ParameterGuard: {path} was removed from the model, and no longer trains.")
                self._engine.replace_parameter(parameter, None)
            elif self._slots.get((module, name), (None,))[0] is not parameter:
                warn(f"ParameterGuard: {path} is now {now[id(parameter)]}, and is saved under that name.")
                self._engine.replace_parameter(parameter, parameter, now[id(parameter)])
        if self._registries:
            self._registries = self._read_registries()
        self._count = self._count_parameters()

    def save(self, checkpoint: Checkpoint | None) -> dict[str, Tensor]:
        """The tables that have regrown or were added. The engine saves only what it was first given."""
        tables = self._shadows.tables.items()
        return {join(self._names[module], name): table.detach().cpu() for (module, name), table in tables}

    def is_whole(self, state: Any, checkpoint: Checkpoint) -> bool:
        return isinstance(state, dict) and all(type(n) is str and isinstance(state[n], Tensor) for n in state)

    def load(self, state: Any, checkpoint: Checkpoint | None) -> None:
        """Also before the engine is ready."""
        modules = {name: m for m, name in ModuleTree(self.host.model).names.items()} if state else {}
        self._shadows.forget_unless_regrown(self._slots)
        for path, table in (state or {}).items():
            owner, _, name = path.rpartition(".")
            if owner in modules:
                self._shadows.restore(modules[owner], name, nn.Parameter(table.clone(), requires_grad=False))


def _is_the_engines_doing() -> bool:
    """Whether the code that assigns, past torch.nn and keepstep, belongs to an engine."""
    callers = (str(frame.f_globals.get("__name__")) for frame in outwards(sys._getframe(2)))
    return next((c for c in callers if not c.startswith(("torch.nn.", "keepstep."))), "").startswith(_ENGINES)


def _raise(message: str) -> None:
    raise ParameterError(message)
