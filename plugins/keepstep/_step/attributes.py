"""The numbers and tensors that modules hold as plain attributes, such as a counter or an LSTM's state."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from keepstep._step.replaced_tensors import Replaceable, ReplacedTensors
from keepstep._tensors import are_equal, is_plain, overwrite

Key = tuple[int, str]  # a module's id, because the hash of a torchmetrics Metric changes, and a name
SMALL = 4095  # elements of a tensor that is cheap to copy

_KINDS = (int, float, Tensor, tuple, type(None))
WITH_FLAGS = (bool, int, float, Tensor, tuple)  # all the kinds that `changed` can report
_LONGEST_TUPLE = 64
_ABSENT, _NOT_HELD = object(), object()


def is_metric(module: nn.Module) -> bool:
    return "_defaults" in vars(module) and "_reductions" in vars(module)


def is_engines(name: str) -> bool:
    """ZeRO-3 keeps its own counts on each module."""
    return name.startswith(("ds_", "applied_pre", "applied_post"))


def _read(module: nn.Module) -> dict[str, Any]:
    found = {} if is_metric(module) else {k: v for k, v in vars(module).items() if isinstance(v, _KINDS)}
    return {k: _held(v) for k, v in found.items() if k != "training" and not is_engines(k)}


def _held(value: Any) -> Any:
    """Activations must not outlive their step, and a view of a weight is FSDP1's."""
    if isinstance(value, tuple):
        if type(value) is not tuple or len(value) > _LONGEST_TUPLE:
            return _NOT_HELD
        is_held = all(isinstance(each, _KINDS) and _held(each) is not _NOT_HELD for each in value)
        return value if is_held else _NOT_HELD
    if not isinstance(value, Tensor):
        return value
    is_passing = (value.requires_grad and value.ndim > 0) or isinstance(value._base, nn.Parameter)
    return _NOT_HELD if is_passing else value


def _is_setting(value: Any) -> bool:
    """A tuple with no tensor in it, such as a shape."""
    return type(value) is tuple and all(
        _is_setting(each) for each in value if isinstance(each, Tensor | tuple)
    )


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
    if type(saved) is tuple and type(value) is tuple:
        return len(saved) == len(value) and all(map(_is_same, saved, value))
    return saved is value or (isinstance(saved, Replaceable) and saved.stands_for(value))


class Attributes:
    def __init__(
        self, modules: Iterable[nn.Module], copies: bool = True, replaced: ReplacedTensors | None = None
    ) -> None:
        """With `replaced`, it can be kept for long, since it keeps no large tensor alive on a device."""
        self.modules = {id(module): module for module in modules}
        self._values = {(i, k): v for i, module in self.modules.items() for k, v in _read(module).items()}
        held = [(key, value) for key, value in self._values.items() if copies and isinstance(value, Tensor)]
        self._copies = {
            key: each.detach().clone() for key, each in held if is_plain(each) and each.numel() <= SMALL
        }
        if replaced:
            self._values = {key: _with_stand_ins(value, key, replaced) for key, value in self._values.items()}

    def _value(self, key: Key) -> Any:
        return _with_tensors(self._values.get(key, _ABSENT))

    def saved(self, key: Key) -> Any:
        """None if it is not known."""
        value = self._copies.get(key, self._value(key))
        return None if value is _NOT_HELD or value is _ABSENT else value

    def label(self, key: Key) -> str:
        return f"{type(self.modules[key[0]]).__name__}.{key[1]}"

    def changed(self, kinds: Container[type] = (int, float, Tensor, tuple)) -> dict[Key, Any]:
        """The new values. A flag is left out: it mostly notes that something has been done once."""
        now = {(i, k): v for i, module in self.modules.items() for k, v in _read(module).items()}
        found = {key: value for key, value in now.items() if type(value) in kinds and not _is_setting(value)}
        return {key: value for key, value in found.items() if self._differs(key, value)}

    def _differs(self, key: Key, value: Any) -> bool:
        saved = self._values.get(key)
        if isinstance(saved, Replaceable | tuple) or isinstance(value, tuple):
            return not _is_same(saved, value)
        if isinstance(value, Tensor) or isinstance(saved, Tensor):
            is_same = saved is value
            return not is_same or (key in self._copies and not are_equal(value, self._copies[key]))
        return bool(self._values.get(key, _ABSENT) != value)

    def set(self, values: Mapping[Key, Any]) -> None:
        for (module, name), value in values.items():
            vars(self.modules[module])[name] = value

    def restore(self, keys: Iterable[Key]) -> None:
        for key in (key for key in keys if key[0] in self.modules):
            if (value := self._value(key)) is _ABSENT:
                vars(self.modules[key[0]]).pop(key[1], None)
            elif value is not _NOT_HELD:
                self.set({key: value})
            if key in self._copies and value.shape == self._copies[key].shape:
                overwrite(value, self._copies[key])

    def redo(self, earlier: "Attributes") -> None:
        """Sets again what was set between an earlier state and this one."""
        values = self._values.items()
        self.restore([key for key, value in values if not _is_same(earlier._values.get(key, value), value)])
