"""Walks over module trees, with the names that the user wrote.

Torch's own walks put a wrapper's attribute into every name (`module._orig_mod.encoder`). These leave it out,
so that a name in a message, an option or a checkpoint is the same under every engine.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from keepstep._patching import EagerHook

# Each wrapper keeps what it wraps under this name. The keys are class names, so that no engine is imported.
_INNER_MODULE = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
}
# Removing a child calls no hook, so a ModuleTree reads all of its modules once in so many checks.
_LOOK_EVERY = 16


@functools.lru_cache(maxsize=1024)
def _inner_name(cls: type) -> str | None:
    for base in cls.__mro__:
        if base.__name__ in _INNER_MODULE:
            return _INNER_MODULE[base.__name__]
    return None


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Returns the module inside an engine's, compiler's or checkpointing wrapper, and None for any other."""
    cls: type = type(module)
    name = _inner_name(cls)
    if name is None:
        return None
    return module._modules.get(name)


def own_parameters(module: nn.Module) -> list[tuple[str, Any]]:
    """Returns the parameters that a module holds itself, which may have an engine's own attributes."""
    registry = module._parameters
    # ZeRO-3's subclass of dict gathers what is read from it. A scripted module's registry is no dict at all.
    if isinstance(registry, dict):
        items = dict.items(registry)
    else:
        items = registry.items()
    return [(name, parameter) for name, parameter in items if parameter is not None]


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Lists a child once for each name that it has, which `named_children` does not."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def unwrapping(module: nn.Module | None) -> Iterator[nn.Module]:
    """Yields a wrapper, what it wraps, and so on down to the bare model."""
    while module is not None:
        yield module
        module = wrapped_by(module)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def join(prefix: str, name: str) -> str:
    """Returns the dotted name of `name` within the module `prefix`, which is empty for the root."""
    if not prefix:
        return name
    return f"{prefix}.{name}"


def named_paths(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields every path through the tree, parents first. A wrapper has the name of what it wraps.

    A shared module comes once for each path to it. A link back to an ancestor is not followed.
    """
    ancestors: set[nn.Module] = set()

    def walk(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
        yield name, module
        ancestors.add(module)
        inner = wrapped_by(module)
        for key, child in children(module):
            if child in ancestors:
                continue
            if child is inner:
                yield from walk(child, name)
            else:
                yield from walk(child, join(name, key))
        ancestors.remove(module)

    return walk(module, name)


def inside_compiled(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Returns the modules whose hooks `torch.compile` is known to trace. Hooking one would recompile it."""
    found: set[nn.Module] = set()
    for module in modules:
        # A scripted container has no forward.
        forward = getattr(module, "forward", None)
        if module._compiled_call_impl is not None:
            found.update(module.modules())
        elif hasattr(forward, "_torchdynamo_orig_callable") and not hasattr(forward, "_torchdynamo_disable"):
            # Only the forward is compiled, so this module's own hooks run outside of it.
            found.update(inner for inner in module.modules() if inner is not module)
    return found


def merge_counts(counts: Mapping[str, int], names: Mapping[nn.Module, str]) -> dict[str, int]:
    """Shortens a report of counts by module name. A module replaces its contents if all of them are counted.

    The count of such a module is the largest among its contents.
    """
    kept_apart: set[str] = set()
    for module, name in names.items():
        has_uncounted_weights = bool(module._parameters) and counts.keys().isdisjoint(_lineage(name))
        # The layers of a list are skipped one by one, so each keeps its own count.
        if has_uncounted_weights or isinstance(module, nn.ModuleList):
            kept_apart.update(_lineage(name))

    merged: dict[str, int] = {}
    for name, count in counts.items():
        outer = next((outer for outer in _lineage(name) if outer not in kept_apart), name)
        merged[outer] = max(count, merged.get(outer, 0))
    return merged


def _lineage(name: str) -> list[str]:
    """Returns "a", "a.b" and "a.b.c" for "a.b.c"."""
    words = name.split(".")
    return [".".join(words[:length]) for length in range(1, len(words) + 1)]


def read_all(owners: Iterable[object], attribute: str) -> list[Any]:
    """Reads an attribute of each owner in a loop that runs in C, for what is read on every step."""
    return list(map(attrgetter(attribute), owners))


@dataclass
class _Registrations:
    """Counts the children that any module of the process takes, while there is a watcher."""

    count: int = 0
    watchers: int = 0

    def notice(self, *_: object) -> None:
        self.count += 1


_registrations = _Registrations()


@contextmanager
def watching_registrations() -> Iterator[None]:
    """Saves each ModuleTree from reading every module on every step."""
    # Whatever has happened while nobody watched counts as one registration.
    _registrations.notice()
    with register_module_module_registration_hook(EagerHook(_registrations.notice)):
        _registrations.watchers += 1
        try:
            yield
        finally:
            _registrations.watchers -= 1


class ModuleTree:
    """A model's modules with their names, read once. It can tell cheaply whether it is out of date."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.names: dict[nn.Module, str] = {}
        for name, module in named_paths(root):
            self.names.setdefault(module, name)
        self.modules = list(self.names)

        self._registries = [
            module._modules for module in self.modules if not isinstance(module, torch.jit.ScriptModule)
        ]
        self._children = self._read_children()
        # `insert` and `del` on a list of modules call no registration hook, but they change its length.
        self._lists = [
            module._modules for module in self.modules if isinstance(module, nn.ModuleList | nn.Sequential)
        ]
        self._lengths = list(map(len, self._lists))
        self._checks = 0
        self._registrations_seen = _registrations.count

    def _read_children(self) -> list[nn.Module | None]:
        """Returns the children of all modules in one list. The loops run in C, and skip the many leaves."""
        parents = filter(None, self._registries)
        return list(chain.from_iterable(map(dict.values, parents)))

    def is_stale(self) -> bool:
        """Tells whether a module has been added, replaced or removed. A removal may show a few calls late."""
        self._checks += 1
        if list(map(len, self._lists)) != self._lengths:
            return True
        is_quiet = _registrations.watchers > 0 and _registrations.count == self._registrations_seen
        if is_quiet and self._checks % _LOOK_EVERY != 0:
            return False
        self._registrations_seen = _registrations.count
        return self._read_children() != self._children

    def label(self, module: nn.Module) -> str:
        """Returns a module's name for a message. The root has none, and goes by its class."""
        name = self.names.get(module)
        if name:
            return name
        return type(unwrapped(module)).__name__
