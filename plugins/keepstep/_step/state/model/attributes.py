"""What modules hold as plain attributes, such as a counter, a flag or an LSTM's state."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from keepstep._step.state.model.modules import OF_EVERY_MODULE, Namespace, is_engine_attribute
from keepstep._step.state.rng.own_generators import generator_restorer, is_generator
from keepstep._step.state.values.collections import PLAIN_COLLECTIONS
from keepstep._step.state.values.held import HeldValue, ReplacedTensors
from keepstep._step.state.values.variables import UNSET, Variable, variable_in
from keepstep._step.state.values.watcher import Watcher

# The id of a namespace, and a name in it.
Key = tuple[int, Any]

_SCALARS = frozenset({bool, int, float, str, type(None)})
_REGISTRIES = ("_modules", "_parameters", "_buffers")
_LONGEST_TUPLE = 64
# This stands for an attribute that is left alone, whatever it is set to.
_IGNORED = object()


@functools.lru_cache(maxsize=1024)
def _may_be_state(cls: type) -> bool:
    """A healthy batch asks this for every attribute, and most are configurations, functions and lists."""
    return issubclass(cls, Tensor | tuple | int | float) or is_generator(cls)


def _can_hold(value: object) -> bool:
    if type(value) in _SCALARS:
        return True
    if type(value) is tuple and len(value) <= _LONGEST_TUPLE:
        return all(map(_can_hold, value))
    if isinstance(value, Tensor):
        # An activation must not outlive its step, and a view of a weight is FSDP1's to manage.
        is_activation = value.requires_grad and value.ndim > 0
        return not (is_activation or isinstance(value._base, nn.Parameter))
    return isinstance(value, int | float)


class Attributes(Watcher[Key]):
    """The numbers, flags, strings, tensors and random generators in some namespaces, as they were."""

    def __init__(
        self,
        namespaces: Mapping[int, Namespace],
        copied: Container[int] | None = None,
        replaced: ReplacedTensors | None = None,
    ) -> None:
        """Small tensors are copied in the `copied` namespaces, or by default in all.

        With `replaced` the snapshot can be kept for long, since it keeps no large tensor alive on a device.
        """
        self._namespaces = namespaces
        self._replaced = replaced
        # Each batch saves thousands of scalars, so they lie here bare until `_saved_for` is asked for them.
        self._values: dict[int, dict[object, object]] = {}
        self._held: dict[Key, HeldValue] = {}
        self._generator_restorers: list[Callable[[], object]] = []
        for namespace_id, (_, items) in namespaces.items():
            values = {}
            for name in items.keys() - OF_EVERY_MODULE:
                value = items[name]
                cls: type = type(value)
                if cls in _SCALARS:
                    values[name] = value
                elif _may_be_state(cls):
                    copies = copied is None or namespace_id in copied
                    values[name] = self._hold((namespace_id, name), value, copies)
                else:
                    values[name] = _IGNORED
            self._values[namespace_id] = values

    def entries(self) -> Iterator[tuple[Key, HeldValue, Variable]]:
        for namespace_id, (_, items) in self._namespaces.items():
            names = dict.fromkeys(items) | dict.fromkeys(self._values[namespace_id])
            for name in names:
                key = (namespace_id, name)
                saved = self._saved_for(key)
                if saved is None:
                    continue
                variable = variable_in(items, name)
                if self._existed(key) or _is_new_state(variable.get()):
                    yield key, saved, variable

    def changed(self) -> dict[Key, Any]:
        """Returns the new values of the attributes that have been set. It may sync the device."""
        values = {key: variable.get() for key, _, variable in self.changes()}
        return {key: value for key, value in values.items() if value is not UNSET}

    def saved(self, key: Key) -> Any:
        """Returns an attribute's earlier value, or None if that is not known."""
        saved = self._saved_for(key)
        if saved is None or not self._existed(key):
            return None
        return saved.earlier_value()

    def current(self, keys: Iterable[Key]) -> dict[Key, Any]:
        """Returns the present values of those of the attributes that exist."""
        values = {}
        for namespace_id, name in keys:
            namespace = self._namespaces.get(namespace_id)
            if namespace and name in namespace.items:
                values[namespace_id, name] = namespace.items[name]
        return values

    def label(self, key: Key) -> str:
        namespace_id, name = key
        owner = self._namespaces[namespace_id].label
        if not owner:
            return str(name)
        return f"{owner}.{name}"

    def written_without_copy(self) -> list[Key]:
        """Returns the tensors that have been changed in place, and that `restore` cannot put back."""
        return [key for key, held in self._held.items() if held.is_written_without_copy()]

    def set(self, values: Mapping[Key, object]) -> None:
        """New names come to lie in this order. A tensor that is written to in place stays the same tensor."""
        for key, value in values.items():
            namespace_id, name = key
            items = self._namespaces[namespace_id].items
            if not self._existed(key):
                items.pop(name, None)
            held = self._held.get(key)
            if not (held and held.write_in_place(items.get(name), value)):
                items[name] = value

    def restore(self) -> None:
        """It compares nothing, since writing a small tensor costs less than a device sync."""
        for key, saved, variable in self.entries():
            if not self._is_registered(key):
                saved.restore(variable)
        for restore in self._generator_restorers:
            restore()

    def redo(self, earlier: "Attributes") -> None:
        """Sets again what was set between an earlier snapshot and this one."""
        for key, saved, variable in self.entries():
            if key[0] not in earlier._values or not self._existed(key) or self._is_registered(key):
                continue
            before = earlier._saved_for(key)
            if before is None or not saved.is_like(before):
                saved.restore(variable)

    def _hold(self, key: Key, value: object, copies: bool) -> object:
        if is_generator(type(value)):
            self._generator_restorers.append(generator_restorer(value))
        if is_engine_attribute(key[1]) or not _can_hold(value):
            return _IGNORED
        if self._replaced:
            value = self._replaced.to_hold(key, value)
        self._held[key] = HeldValue(value, copies)
        return value

    def _existed(self, key: Key) -> bool:
        namespace_id, name = key
        return name in self._values[namespace_id]

    def _saved_for(self, key: Key) -> HeldValue | None:
        """Returns None for an attribute that is left alone."""
        namespace_id, name = key
        value = self._values[namespace_id].get(name, UNSET)
        if value is _IGNORED or name in OF_EVERY_MODULE or is_engine_attribute(name):
            return None
        if key in self._held:
            return self._held[key]
        return HeldValue(value)

    def _is_registered(self, key: Key) -> bool:
        """A layer that has since been registered under the name would be hidden by the old value."""
        namespace_id, name = key
        items: Mapping[str, Any] = self._namespaces[namespace_id].items
        return self._existed(key) and any(name in items.get(registry, ()) for registry in _REGISTRIES)


def _is_new_state(value: object) -> bool:
    """Any other new attribute may be a patch that is in place just now, or an engine's."""
    return _can_hold(value) or type(value) in PLAIN_COLLECTIONS
