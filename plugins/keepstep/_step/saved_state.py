"""What an attempt may change, saved so that it can be redone from the same start and leaves no trace."""

import copy
import math
import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keepstep._errors import BatchError
from keepstep._step.batches import tensors
from keepstep._tensors import are_equal, overwrite, version
from keepstep._tree import ModuleTree, read_all

_COLLECTIONS = frozenset({list, dict, defaultdict})
_Key = tuple[int, str]  # a module's id, because the hash of a torchmetrics Metric changes, and a name


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._python, self._torch, self._device = random.getstate(), torch.get_rng_state(), device
        self._numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._accelerator: Any = self._module and self._module.get_rng_state(device)

    def restore(self, other: "RandomState | None") -> None:
        """Each generator whose state differs from that in `other`."""
        if other is None or self._python != other._python:
            random.setstate(self._python)
        if other is None or not torch.equal(self._torch, other._torch):
            torch.set_rng_state(self._torch)
        if self._numpy and (other is None or repr(self._numpy) != repr(other._numpy)):
            sys.modules["numpy.random"].set_state(self._numpy)
        if self._module and (other is None or not torch.equal(self._accelerator, other._accelerator)):
            self._module.set_rng_state(self._accelerator, self._device)


class _Copy(NamedTuple):
    owner: Any
    buffer: Tensor
    values: Tensor
    version: int
    is_certain: bool = True  # False for an older copy of a buffer that is taken for constant


class SavedState(NamedTuple):
    random: RandomState
    copies: dict[_Key, _Copy]
    unset: list[tuple[nn.Module, str]]  # the buffers that were None
    attributes: dict[_Key, tuple[nn.Module, Any]]  # plain ones, such as a loss weight that a schedule sets

    def restore(self, unless_equal_to: "SavedState | None" = None, with_random: bool = True) -> None:
        """With `unless_equal_to`, it redoes only what was changed from that state to this one."""
        other = unless_equal_to
        if with_random:
            self.random.restore(other and other.random)
        if other:
            self.restore_attributes(other)
        for owner, name in () if other else self.unset:
            owner._buffers[name] = None
        for key, (owner, buffer, values, saved_version, is_certain) in self.copies.items():
            current = dict(owner._buffers.items()).get(key[1])  # a scripted module's registry has no `get`
            # A cache that has regrown keeps its size, because the module may have noted that size elsewhere.
            has_regrown = current is not None and current.shape != values.shape
            if has_regrown or (other and key in other.copies and are_equal(other.copies[key].values, values)):
                continue
            owner._buffers[key[1]] = buffer
            if is_certain or version(buffer) != saved_version:
                overwrite(buffer, values)

    def restore_attributes(self, unless_equal_to: "SavedState") -> None:
        for key, (module, value) in self.attributes.items():
            if unless_equal_to.attributes.get(key, (module, value))[1] is not value:
                vars(module)[key[1]] = value

    def verify(self) -> None:
        """After `restore`. A write that has left the version as it was could have come from any batch."""
        for (_, name), saved in self.copies.items():
            if not (saved.is_certain or are_equal(saved.values, saved.buffer.cpu())):
                raise BatchError(
                    f"Cannot undo the step: the buffer {type(saved.owner).__name__}.{name} was constant, and "
                    "has since been changed through .data or a kernel. Change it directly, under no_grad()."
                )


class SideEffects:
    """The states of torchmetrics, collected outputs, and train or eval modes."""

    def __init__(self, modules: Sequence[nn.Module], metrics: Sequence[Any]) -> None:
        self._modules, self._modes = modules, read_all(modules, "training")
        own = [v for name, v in vars(modules[0]).items() if type(v) in _COLLECTIONS and name[:2] != "__"]
        own += [item for value in own if type(value) is not list for item in value.values()]
        self._lists = [(value, len(value)) for value in own if type(value) is list]
        self._metrics = [(metric, dict(vars(metric)), _states(metric)) for metric in metrics]

    def restore(self) -> None:
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                module.training = mode
        for outputs, length in self._lists:
            if next(tensors(outputs[length:]), None):  # notes that hold no tensor are the user's own
                del outputs[length:]
        for metric, attributes, states in self._metrics:
            vars(metric).update(attributes)
            for name, saved in states.items():  # in place, because a MetricCollection shares states
                if isinstance(saved, Tensor):
                    with torch.inference_mode(attributes[name].is_inference()), torch.no_grad():
                        attributes[name].copy_(saved)
                else:
                    attributes[name][:] = saved

    def batch_value(self, metric: Any) -> Any:
        """What a torchmetrics Metric computes from its updates since. None if its states do not tell."""
        before = next((states for known, _, states in self._metrics if known is metric), {})
        twin = copy.copy(metric)
        for name, saved in before.items():
            if isinstance(now := getattr(metric, name), list):
                vars(twin)[name] = now[len(saved) :]
            elif getattr(metric._reductions[name], "__name__", "") == "dim_zero_sum":
                vars(twin)[name] = now - saved
            else:
                return None
        value = type(metric).compute(twin) if before else None  # the class's method does not sync
        return value.squeeze() if isinstance(value, Tensor) else None


def is_metric(module: nn.Module) -> bool:
    return "_defaults" in vars(module) and "_reductions" in vars(module)


def _states(metric: Any) -> dict[str, Any]:
    states = {name: getattr(metric, name) for name in metric._defaults}
    return {name: s.detach().clone() if isinstance(s, Tensor) else list(s) for name, s in states.items()}


class StateSaver:
    """Copies every buffer for every batch. A large one is copied once, to the host, until it changes."""

    SMALL = 4095  # elements

    def __init__(self, device: torch.device, model: nn.Module, others: Sequence[nn.Module]) -> None:
        self._device, self._model, self._others = device, model, others
        self._constants: dict[_Key, _Copy | None] = {}  # None for one that has changed
        self._tree: ModuleTree | None = None

    def refresh(self) -> None:
        if self._tree and not self._tree.is_stale():
            return
        self._tree = ModuleTree(self._model)
        self._modules = self._tree.modules + [module for each in self._others for module in each.modules()]
        self._registries = [module._buffers for module in self._modules]
        self._metrics = list(filter(is_metric, self._modules))

    def side_effects(self, other_metrics: Sequence[Any]) -> SideEffects:
        return SideEffects(self._modules, [*self._metrics, *other_metrics])

    def save(self, checks: bool = False, attributes: bool = False, largest: float = math.inf) -> SavedState:
        """`checks` compares the constant buffers with their copies, which syncs the device."""
        state = SavedState(RandomState(self._device), {}, [], {})
        for owner in compress(self._modules, self._registries):
            for name, buffer in owner._buffers.items():
                if buffer is None:
                    state.unset.append((owner, name))
                elif not (buffer.is_meta or nn.parameter.is_lazy(buffer)) and buffer.numel() <= largest:
                    state.copies[id(owner), name] = self._copy(owner, name, buffer, checks)
        for module in (self._model, *self._model.children()) if attributes else ():
            for name, value in () if is_metric(module) else vars(module).items():
                if isinstance(value, int | float | Tensor) and name != "training":
                    state.attributes[id(module), name] = module, value
        return state

    def _copy(self, owner: nn.Module, name: str, buffer: Tensor, checks: bool) -> _Copy:
        if buffer.numel() > self.SMALL and (key := (id(owner), name)) not in self._constants:
            first = _Copy(owner, buffer, buffer.detach().to("cpu", copy=True), version(buffer))
            self._constants[key] = first
            return first
        if known := self._constants.get((id(owner), name)):
            is_same = known.buffer is buffer and known.version == version(buffer)
            if is_same and (not checks or are_equal(known.values, buffer.cpu())):
                return known._replace(is_certain=checks)
            self._constants[id(owner), name] = None
        return _Copy(owner, buffer, buffer.detach().clone(), version(buffer))
