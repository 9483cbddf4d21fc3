"""What modules hold as plain attributes, such as a counter, a flag or an LSTM's state."""

import functools
from collections.abc import Container, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from keepstep._step.state.model.collections import COLLECTIONS
from keepstep._step.state.model.modules import OF_EVERY_MODULE, is_engines
from keepstep._step.state.rng.own_generators import generator_restorer, is_generator
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.held import Replaceable, ReplacedTensors
from keepstep._tensors import are_equal, is_plain, overwrite, version

Key = tuple[int, Any]  # the id of a module's dict of attributes, or of another dict, and a key in it

_SCALARS = frozenset({bool, int, float, str, type(None)})
_LONGEST_TUPLE = 64
_ABSENT = object()
_NOT_HELD = object()


@functools.lru_cache(maxsize=1024)
def _may_be_state(kind: type) -> bool:
    """A healthy batch asks this for every attribute, and most are configurations, functions and lists."""
    return issubclass(kind, Tensor | tuple | int | float) or is_generator(kind)


def _held(value: Any) -> Any:
    """Activations must not outlive their step, and a view of a weight is FSDP1's."""
    if type(value) in _SCALARS:
        return value
    if type(value) is tuple and len(value) <= _LONGEST_TUPLE:
        return _NOT_HELD if any(_held(each) is _NOT_HELD for each in value) else value
    if isinstance(value, Tensor):
        is_passing = (value.requires_grad and value.ndim > 0) or isinstance(value._base, nn.Parameter)
        return _NOT_HELD if is_passing else value
    return value if isinstance(value, int | float) else _NOT_HELD


def _with_stand_ins(value: Any, key: object, replaced: ReplacedTensors) -> Any:
    if type(value) is tuple:
        return tuple(_with_stand_ins(each, (key, index), replaced) for index, each in enumerate(value))
    if not (isinstance(value, Tensor) and is_plain(value) and value.numel() > SMALL):
        return value
    # An engine frees the memory of a tensor that it has gathered, and leaves its shape.
    if value.requires_grad or not value.untyped_storage().nbytes():
        return value
    return replaced.hold(key, value)


def _with_tensors(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_with_tensors, value))
    if isinstance(value, Replaceable):
        return value.tensor()
    return value


def _is_same(saved: Any, value: Any) -> bool:
    if saved is value:
        return True
    if isinstance(saved, Replaceable):
        return saved.stands_for(value)
    if type(saved) is tuple and type(value) is tuple:
        return len(saved) == len(value) and all(map(_is_same, saved, value))
    return type(saved) is type(value) and type(saved) in _SCALARS and bool(saved == value)


class Attributes:
    """The numbers, flags, strings, tensors and random generators in some dicts, as they were."""

    def __init__(
        self,
        holders: Mapping[int, tuple[str, MutableMapping[Any, Any]]],
        copied: Container[int] | None = None,
        replaced: ReplacedTensors | None = None,
    ) -> None:
        """`holders` has each dict with its owner's name, by its id.

        Small tensors are copied, in all dicts or in the `copied` ones. With `replaced` it can be kept for
        long, since it keeps no large tensor alive on a device.
        """
        self._holders = holders
        self._values: dict[int, dict[Any, Any]] = {}
        self._copies: dict[Key, Tensor] = {}
        self._versions: dict[Key, int] = {}  # of the tensors that have no copy
        self._generators: list[Any] = []
        for number, (_, items) in holders.items():
            values = self._values[number] = {}
            for name in items.keys() - OF_EVERY_MODULE:
                value = items[name]
                kind: type = type(value)
                if kind in _SCALARS:
                    values[name] = value
                elif _may_be_state(kind):
                    copies = copied is None or number in copied
                    values[name] = self._hold((number, name), value, copies, replaced)
                else:
                    values[name] = _NOT_HELD

    def _hold(self, key: Key, value: Any, copies: bool, replaced: ReplacedTensors | None) -> Any:
        if is_generator(type(value)):
            self._generators.append(generator_restorer(value))
        if is_engines(key[1]) or _held(value) is _NOT_HELD:
            return _NOT_HELD
        if replaced:
            value = _with_stand_ins(value, key, replaced)
        if isinstance(value, Tensor):
            if copies and is_plain(value) and value.numel() <= SMALL:
                self._copies[key] = value.detach().clone()
            else:
                self._versions[key] = version(value)
        return value

    def saved(self, key: Key) -> Any:
        """None if it is not known."""
        value = self._copies.get(key, self._values[key[0]].get(key[1]))
        return None if value is _NOT_HELD else _with_tensors(value)

    def current(self, keys: Iterable[Key]) -> dict[Key, Any]:
        holders = self._holders
        return {(n, name): holders[n][1][name] for n, name in keys if n in holders and name in holders[n][1]}

    def label(self, key: Key) -> str:
        owner = self._holders[key[0]][0]
        return f"{owner}.{key[1]}" if owner else str(key[1])

    def changed(self) -> dict[Key, Any]:
        """The new values of those that `restore` would put back. It compares tensors, and so may sync."""
        found = {}
        for number, (_, items) in self._holders.items():
            for name, value in items.items():
                if not (name in OF_EVERY_MODULE or is_engines(name)) and self._differs((number, name), value):
                    found[number, name] = value
        return found

    def _differs(self, key: Key, value: Any) -> bool:
        saved = self._values[key[0]].get(key[1], _ABSENT)
        if saved is _NOT_HELD:
            return False
        if saved is _ABSENT:
            # Any other new object may be a patch that is in place just now, or an engine's.
            return _held(value) is not _NOT_HELD or type(value) in COLLECTIONS
        if not _is_same(saved, value):
            return True
        return key in self._copies and not are_equal(value, self._copies[key])

    def written_without_copy(self) -> list[Key]:
        """The tensors that have been changed in place, and that `restore` cannot put back."""
        return [key for key, old in self._versions.items() if version(self._values[key[0]][key[1]]) != old]

    def set(self, values: Mapping[Key, Any]) -> None:
        """New keys come to lie in this order. A tensor that is written to in place stays the same tensor."""
        for (number, name), value in values.items():
            items = self._holders[number][1]
            saved = self._values[number].get(name, _ABSENT)
            if saved is _ABSENT:
                items.pop(name, None)
            is_in_place = (number, name) in self._copies and items.get(name) is saved
            if is_in_place and isinstance(value, Tensor) and value.shape == saved.shape:
                overwrite(saved, value)
            else:
                items[name] = value

    def restore(self) -> None:
        for key in self.changed():
            if key[1] not in self._values[key[0]]:
                del self._holders[key[0]][1][key[1]]
        for number, values in self._values.items():
            for name in values:
                self._put_back((number, name))
        for restore in self._generators:
            restore()

    def _put_back(self, key: Key) -> None:
        number, name = key
        items = self._holders[number][1]
        saved = self._values[number][name]
        # A layer that has since been registered under the name would be hidden by the old value.
        is_registered = any(name in items.get(each, ()) for each in ("_modules", "_parameters", "_buffers"))
        if saved is _NOT_HELD or is_engines(name) or is_registered:
            return
        value = items[name] = _with_tensors(saved)
        if key in self._copies and value.shape == self._copies[key].shape:
            overwrite(value, self._copies[key])

    def redo(self, earlier: "Attributes") -> None:
        """Sets again what was set between an earlier state and this one."""
        for number in self._values.keys() & earlier._values.keys():
            for name, value in self._values[number].items():
                key = number, name
                was_written_to = key in self._copies and key in earlier._copies
                was_written_to = was_written_to and not are_equal(self._copies[key], earlier._copies[key])
                if was_written_to or not _is_same(earlier._values[number].get(name, _ABSENT), value):
                    self._put_back(key)


def holders_of(owners: Iterable[object]) -> dict[int, tuple[str, dict[Any, Any]]]:
    """For `Attributes`."""
    return {id(vars(each)): (type(each).__name__, vars(each)) for each in owners}
