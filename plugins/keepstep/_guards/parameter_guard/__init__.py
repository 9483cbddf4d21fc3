"""ParameterGuard: notices parameters that change hands after the engine has taken the model.

An engine and its optimizer know only the parameters that they were given. One that is added or replaced later
would never train, or would differ between the ranks, so that is an error. A frozen one, such as a table of
positions that regrows for a longer input, is harmless, and is kept working and in the checkpoint.
"""

import itertools
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from keepstep._engines import DDP, FSDP1, Engine, Slot, Zero3, find_engine
from keepstep._errors import ConfigurationError, ParameterError
from keepstep._frames import calling_line, is_in_forward, outwards
from keepstep._guards.base import Checkpoint, Guard
from keepstep._guards.parameter_guard.shadows import Shadows
from keepstep._guards.parameter_guard.thaws import Thaws
from keepstep._patching import EagerHook
from keepstep._report import say, suggestion, warn
from keepstep._tree import ModuleTree, children, join, own_parameters

_ENGINE_PACKAGES = ("torch.distributed.", "deepspeed.")
_FIX = (
    "Create it before training starts, in __init__ or configure_model, and change its values in place. "
    "If it is not meant to train, make it a buffer, or freeze it before training starts."
)


class _NewTable(NamedTuple):
    """A parameter that must be frozen by the end of the pass. Modules often freeze one after they set it."""

    table: Tensor
    error_if_trainable: str


class _ParameterCount:
    """Notices that a parameter has been deleted or set to None, for which torch calls no hook."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # A scripted module's registry is no dict, and cannot change.
        registries = [module._parameters for module in modules]
        self._registries = [registry for registry in registries if isinstance(registry, dict) and registry]
        self._count = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._count

    def _read(self) -> int:
        # `dict.values` runs in C, and goes past ZeRO-3's subclass, which gathers what is read from it.
        parameters = itertools.chain.from_iterable(map(dict.values, self._registries))
        return len([None for parameter in parameters if parameter is not None])


class ParameterGuard(Guard):
    """Watches torch's registration hooks, and looks after each pass for the changes that call none."""

    part = "tables"

    def set_up(self) -> None:
        # These describe the model as the engine took it. They outlast a release, because a save may follow.
        self._engine = Engine(self.host.model)
        self._names: dict[nn.Module, str] = {}
        self._slots: dict[Slot, tuple[Tensor, torch.Size]] = {}
        self._known_ids: set[int] = set()
        self._shadows = Shadows()
        # A checkpoint's tables wait here until the engine is known, since that decides how they are shown.
        self._loaded: dict[str, Tensor] = {}
        self._is_engine_ready = False

        # These exist only while an engine has the model.
        self._watching = self.cleanup.enter_context(ExitStack())
        self._registration_hooks = ExitStack()
        self._tree: ModuleTree | None = None
        self._count: _ParameterCount | None = None
        self._thaws: Thaws | None = None

        # The hooks leave these to be judged after backward.
        self._new_tables: list[_NewTable] = []
        self._has_moved = False

    def engine_ready(self) -> None:
        self.release_model()
        self._watch_engine()
        self._is_engine_ready = True
        self._restore_loaded()

    def _watch_engine(self) -> None:
        engine = find_engine(self.host.wrapped())
        tree = ModuleTree(self.host.model)
        self._engine = engine
        self._names = tree.names
        self._slots = engine.slots(self._names)
        # A wrong pattern is an error under any engine, so that it does not wait for a run under ZeRO-3.
        unsharded = self._kept_unsharded()
        if type(engine) is Engine:
            return
        if unsharded and isinstance(engine, Zero3):
            self._watching.enter_context(engine.keeping_whole(unsharded))

        self._known_ids = {id(parameter) for parameter, _ in self._slots.values()}
        self._shadows = self._watching.enter_context(Shadows(reapplies=isinstance(engine, FSDP1)))
        self._shadows.adopt(self._slots)
        self._tree = tree
        # An engine that swaps parameters in and out puts back one that was deleted.
        if not engine.swaps_parameters:
            self._count = _ParameterCount(self._names)
        # Under DDP, a single rank has no other to differ from.
        if self.host.spec.world_size > 1 or not isinstance(engine, DDP):
            self._thaws = Thaws(engine, self._by_name(), self.host.optimizers)

        hooks = self._watching.enter_context(self._registration_hooks)
        hooks.enter_context(register_module_parameter_registration_hook(EagerHook(self._on_parameter)))
        hooks.enter_context(register_module_module_registration_hook(EagerHook(self._on_module)))

    def before_forward(self) -> None:
        self._find_inserted_modules()

    def after_backward(self) -> None:
        self._find_inserted_modules()
        if self._thaws is not None:
            self._thaws.check()
        new_tables = self._new_tables
        self._new_tables = []
        for table, error in new_tables:
            if table.requires_grad:
                raise ParameterError(error)
        if self._has_moved or (self._count is not None and self._count.has_changed()):
            self._has_moved = False
            self._report_moves()

    def training_ended(self) -> None:
        self._registration_hooks.close()

    def release_model(self) -> None:
        self._watching.close()
        self._is_engine_ready = False
        self._tree = None
        self._count = None
        self._thaws = None

    def save(self, checkpoint: Checkpoint | None) -> dict[str, Tensor]:
        """Returns the tables that have regrown or were added, which the engine does not save."""
        tables = self._shadows.tables.items()
        regrown = {join(self._names[module], name): table.detach().cpu() for (module, name), table in tables}
        return regrown | self._loaded

    def is_whole(self, state: object, checkpoint: Checkpoint) -> bool:
        if not isinstance(state, dict):
            return False
        return all(type(path) is str and isinstance(table, Tensor) for path, table in state.items())

    def load(self, state: dict[str, Tensor] | None, checkpoint: Checkpoint | None) -> None:
        self._shadows.forget_unless_regrown(self._slots)
        self._loaded = dict(state or {})
        if self._is_engine_ready:
            self._restore_loaded()

    def _restore_loaded(self) -> None:
        modules = {name: module for module, name in self._names.items()}
        for path, table in self._loaded.items():
            owner, _, name = path.rpartition(".")
            if owner in modules:
                own = nn.Parameter(table.to(self.host.device(), copy=True), requires_grad=False)
                self._shadows.restore(modules[owner], name, own)
        self._loaded = {}

    def _path(self, module: nn.Module, name: str) -> str:
        return join(self._names.get(module, ""), name)

    def _parameter_in(self, slot: Slot) -> Tensor | None:
        if slot not in self._slots:
            return None
        parameter, _ = self._slots[slot]
        return parameter

    def _by_name(self) -> dict[str, Tensor]:
        return {self._path(*slot): parameter for slot, (parameter, _) in self._slots.items()}

    def _kept_unsharded(self) -> list[Tensor]:
        """Returns the parameters that `keep_unsharded` names, each once."""
        named = self._by_name()
        kept: dict[int, Tensor] = {}
        for pattern in self.options.keep_unsharded:
            paths = [
                path for path in named if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")
            ]
            if not paths:
                hint = suggestion(pattern, named)
                raise ConfigurationError(f"keep_unsharded: {pattern!r} matches no parameter. {hint}")
            kept.update({id(named[path]): named[path] for path in paths})
        return list(kept.values())

    # A parameter is set.

    def _on_parameter(self, module: nn.Module, name: str, new: nn.Parameter) -> None:
        """Runs before any module in the process registers a parameter."""
        old = self._parameter_in((module, name))
        if new is old or module not in self._names or _is_the_engines_doing():
            return
        if id(new) in self._known_ids:
            self._has_moved = True
            return
        if old is None:
            self._require_frozen(module, name, new, "adds", is_trainable=new.requires_grad)
            self._shadow(module, name, new)
        else:
            self._require_frozen(module, name, new, "replaces", is_trainable=old.requires_grad)
            self._replace_frozen(module, name, new)

    def _require_frozen(
        self, module: nn.Module, name: str, new: Tensor, action: str, is_trainable: bool
    ) -> None:
        error = (
            f"{type(module).__name__} {action} the trainable parameter {self._path(module, name)} "
            f"at {calling_line()}, after {self._engine.name} has taken the model. The new one would be "
            f"unknown to the optimizer and to the other ranks. {_FIX}"
        )
        if is_trainable:
            raise ParameterError(error)
        self._new_tables.append(_NewTable(new, error))

    def _replace_frozen(self, module: nn.Module, name: str, new: Tensor) -> None:
        old, shape = self._slots[module, name]
        if name not in module._parameters and not self._engine.swaps_parameters:
            # The module has deleted the old one to make room, but the engine still needs it.
            vars(module)["_parameters"][name] = old
        if new.shape == shape and not self._engine.gathers:
            # The engine holds no shard of the old one, so the new one can really take its place.
            self._engine.replace_parameter(old, new)
            self._shadows.tables.pop((module, name), None)
            self._slots[module, name] = (new, shape)
            self._known_ids.discard(id(old))
            self._known_ids.add(id(new))
            return
        if new.shape == shape and (module, name) not in self._shadows.tables:
            path = self._path(module, name)
            warn(f"{self._engine.name} goes on saving the first values of {path}. Make it a buffer.")
        self._shadow(module, name, new)

    def _shadow(self, module: nn.Module, name: str, table: Tensor) -> None:
        is_first = self._shadows.put(module, name, table)
        if is_first:
            path = self._path(module, name)
            say(f"ParameterGuard: {path} was set at {calling_line()}. Each rank keeps its own.")

    # A module is added.

    def _on_module(self, holder: nn.Module, name: str, added: nn.Module | None) -> None:
        """Runs before any module in the process takes a child."""
        if added is None or added in self._names or holder not in self._names or _is_the_engines_doing():
            return
        self._admit(holder, name, added, f"at {calling_line()}")

    def _find_inserted_modules(self) -> None:
        """A list's `insert` calls no registration hook, so its module is found afterwards."""
        if self._tree is None or not self._tree.is_stale():
            return
        seen = self._tree.names
        self._tree = ModuleTree(self.host.model)
        for holder in self._names:
            for name, child in children(holder):
                if child not in seen and child not in self._names:
                    self._admit(holder, name, child, "by insertion")

    def _admit(self, holder: nn.Module, name: str, added: nn.Module, where: str) -> None:
        """Raises if a new module has parameters that are meant to train, or else makes them safe to keep."""
        error = (
            f"{type(holder).__name__} adds {self._path(holder, name)}, with trainable parameters, "
            f"{where}, after {self._engine.name} has taken the model. They would never train. {_FIX}"
        )
        is_zero3 = isinstance(self._engine, Zero3)
        is_called = is_in_forward()
        for module, key, parameter in self._unknown_parameters(added):
            if parameter.requires_grad:
                if is_called or is_zero3 or parameter.grad is not None:
                    raise ParameterError(error)
                # An average of the weights or a teacher may never get a gradient, so the error waits for one.
                self._watching.enter_context(parameter.register_hook(partial(_refuse_gradient, error)))
            elif is_zero3 and not hasattr(parameter, "ds_id"):
                # ZeRO-3 would take the parameter for one of its own, and try to gather it.
                del module._parameters[key]
                module.register_buffer(key, parameter.data)

    def _unknown_parameters(self, added: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
        unknown = []
        for module in added.modules():
            if module in self._names:
                continue
            for name, parameter in own_parameters(module):
                if id(parameter) not in self._known_ids:
                    unknown.append((module, name, parameter))
        return unknown

    # A parameter is removed or renamed, as by pruning or a parametrization.

    def _report_moves(self) -> None:
        before = self._slots
        self._slots = self._engine.slots(self._names)
        paths_now: dict[int, str] = {}
        for path, parameter in self._by_name().items():
            paths_now.setdefault(id(parameter), path)

        for slot, (parameter, _) in before.items():
            path = self._path(*slot)
            if id(parameter) not in paths_now:
                warn(f"ParameterGuard: {path} was removed from the model, and no longer trains.")
                self._engine.replace_parameter(parameter, None)
            elif self._parameter_in(slot) is not parameter:
                new_path = paths_now[id(parameter)]
                warn(f"ParameterGuard: {path} is now {new_path}, and is saved under that name.")
                self._engine.replace_parameter(parameter, parameter, new_path)
        if self._count is not None:
            self._count = _ParameterCount(self._names)


def _is_the_engines_doing() -> bool:
    """Tells whether the code that assigns, past torch.nn and keepstep, belongs to an engine."""
    for frame in outwards(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("torch.nn.", "keepstep.")):
            return module.startswith(_ENGINE_PACKAGES)
    return False


def _refuse_gradient(error: str, gradient: Tensor) -> NoReturn:
    raise ParameterError(error)
