"""Walks over module trees, with the names that the user wrote."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from keepstep._patching import EagerHook

_LOOK_EVERY = 16
_registrations = [0]
_watchers: list[object] = []
# By class name, so that asking does not import an engine.
_INNER_MODULE = dict.fromkeys(["DataParallel", "DeepSpeedEngine", "DistributedDataParallel"], "module")
_INNER_MODULE |= {"FullyShardedDataParallel": "_fsdp_wrapped_module", "OptimizedModule": "_orig_mod"}
_INNER_MODULE |= {"ActivationWrapper": "_checkpoint_wrapped_module", "_FabricModule": "_forward_module"}


@functools.lru_cache(maxsize=1024)
def _inner_name(kind: Any) -> str | None:
    return next((_INNER_MODULE[c.__name__] for c in kind.__mro__ if c.__name__ in _INNER_MODULE), None)


def wrapped_by(module: Any) -> nn.Module | None:
    """The module inside an engine's, compiler's or checkpointing wrapper. None for other modules."""
    name = _inner_name(cast(type, type(module)))
    return None if name is None else module._modules.get(name)


def own_parameters(module: Any) -> list[tuple[str, Any]]:
    """Past ZeRO-3's dict, which gathers what is read from it. A scripted module's registry is no dict."""
    registry = module._parameters
    items = dict.items(registry) if isinstance(registry, dict) else registry.items()
    return [(name, parameter) for name, parameter in items if parameter is not None]


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, lists a module once for each name that it has."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def unwrapping(module: nn.Module | None) -> Iterator[nn.Module]:
    """A wrapper, what it wraps, and so on down to the bare model."""
    while module is not None:
        yield module
        module = wrapped_by(module)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def named_paths(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every path through the tree, parents first. A wrapper has the name of what it wraps."""
    ancestors: set[nn.Module] = set()

    def walk(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
        yield name, module
        ancestors.add(module)
        inner = wrapped_by(module)
        for key, child in children(module):
            if child not in ancestors:
                yield from walk(child, name if child is inner else join(name, key))
        ancestors.remove(module)

    return walk(module, name)


def inside_compiled(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The modules whose hooks `torch.compile` is known to trace. A change of their hooks recompiles."""
    found: set[nn.Module] = set()
    for module in modules:
        forward = getattr(module, "forward", None)  # a scripted container has none
        if module._compiled_call_impl is not None:
            found.update(module.modules())
        elif hasattr(forward, "_torchdynamo_orig_callable") and not hasattr(forward, "_torchdynamo_disable"):
            found.update(inner for inner in module.modules() if inner is not module)
    return found


def outermost(counts: Mapping[str, int], names: Mapping[nn.Module, str]) -> dict[str, int]:
    """Counts by module name, with a module in place of its contents if all of its weights are counted."""

    def lineage(name: str) -> list[str]:
        return [name.rsplit(".", depth)[0] for depth in range(name.count("."), -1, -1)]

    owners = [name for module, name in names.items() if module._parameters]
    partial = {outer for name in owners if counts.keys().isdisjoint(lineage(name)) for outer in lineage(name)}
    lists = [name for module, name in names.items() if isinstance(module, nn.ModuleList)]
    partial |= {outer for name in lists for outer in lineage(name)}  # layers are skipped one by one
    merged: dict[str, int] = {}
    for name, count in counts.items():
        outer = next((outer for outer in lineage(name) if outer not in partial), name)
        merged[outer] = max(count, merged.get(outer, 0))
    return merged


def read_all(owners: Iterable[Any], attribute: str) -> list[Any]:
    """For what is read from every module or parameter on each step: the loop runs in C."""
    return list(map(attrgetter(attribute), owners))


@contextmanager
def watching_registrations() -> Iterator[None]:
    """Saves each ModuleTree from reading every module on every step."""

    def count(*_: object) -> None:
        _registrations[0] += 1

    count()
    with register_module_module_registration_hook(EagerHook(count)) as handle:
        _watchers.append(handle)
        try:
            yield
        finally:
            _watchers.remove(handle)


class ModuleTree:
    """A snapshot of a model's modules that can tell cheaply whether it is out of date."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.names: dict[nn.Module, str] = {}
        for name, module in named_paths(root):
            self.names.setdefault(module, name)
        self.modules = list(self.names)
        self._registries = [m._modules for m in self.modules if not isinstance(m, torch.jit.ScriptModule)]
        self._links = self._read_links()
        # `insert` and `del` call no registration hook.
        self._lists = [m._modules for m in self.modules if isinstance(m, nn.ModuleList | nn.Sequential)]
        self._lengths = list(map(len, self._lists))
        self._calls, self._registrations = 0, _registrations[0]

    def _read_links(self) -> list[nn.Module | None]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._registries))))

    def is_stale(self) -> bool:
        """Looks only after some module has taken a child, and now and then for one that was taken away."""
        self._calls += 1
        if list(map(len, self._lists)) != self._lengths:
            return True
        if _watchers and self._registrations == _registrations[0] and self._calls % _LOOK_EVERY:
            return False
        self._registrations = _registrations[0]
        return self._read_links() != self._links

    def label(self, module: nn.Module) -> str:
        return self.names.get(module) or type(unwrapped(module)).__name__
