"""What an attempt may change, saved so that it can be redone from the same start and leaves no trace."""

import math
from collections.abc import Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import torch
from torch import nn

from keepstep._step.attributes import Attributes, Key, is_metric
from keepstep._step.buffers import BufferCopier, Check, SavedBuffer
from keepstep._step.host_copies import HostCopy
from keepstep._step.random_state import GENERATORS, RandomState
from keepstep._step.replaced_tensors import ReplacedTensors
from keepstep._step.schedules import Schedules
from keepstep._step.side_effects import SideEffects
from keepstep._step.weights import MovingWeights
from keepstep._tree import ModuleTree

_CHILDREN = 64  # of the model, whose attributes are saved for each batch


class SavedState(NamedTuple):
    random: RandomState
    copies: dict[Key, SavedBuffer]
    unset: list[tuple[nn.Module, str]]  # the buffers that were None
    attributes: Attributes
    weights: dict[str, HostCopy]  # those that are known to move
    all_weights: MovingWeights

    def restore(self, unless_equal_to: "SavedState | None" = None, with_random: bool = True) -> None:
        """With `unless_equal_to`, it redoes only what was changed from that state to this one."""
        other = unless_equal_to
        if with_random:
            self.random.restore(self.random.differences(other.random) if other else GENERATORS)
        if other:
            self.attributes.redo(other.attributes)
        self.all_weights.restore(self.weights, other.weights if other else None)
        for owner, name in () if other else self.unset:
            owner._buffers[name] = None
        for key, saved in self.copies.items():
            if not (other and key in other.copies and saved.is_same_as(other.copies[key])):
                saved.restore()

    def moved(self, by_value: bool = False) -> str:
        """Names a buffer or a weight that has changed since, if any has. Syncs the device."""
        weights = self.all_weights.moved_since(self.weights, by_value)
        names = (f"the buffer {saved.label}" for saved in self.copies.values() if saved.has_moved())
        return next(names, f"the weight {weights[0]}" if weights else "")

    def has_moved(self, layer: nn.Module) -> bool:
        """Whether `restore` would change one of the buffers or weights inside it."""
        inside = set(map(id, layer.modules()))
        has_moved = any(i in inside and saved.has_moved() for (i, _), saved in self.copies.items())
        return has_moved or self.all_weights.has_moved(layer.parameters())

    def rebuilt_caches(self) -> set[int]:
        """The ids of the modules in which `restore` would take back a new buffer."""
        found = {id(owner) for owner, name in self.unset if owner._buffers.get(name) is not None}
        replaced = [saved for saved in self.copies.values() if saved.current() is not saved.buffer]
        return found | {id(saved.owner) for saved in replaced if saved.has_moved()}

    def verify(self) -> None:
        """After `restore`. Raises if a buffer is not as it was."""
        for saved in self.copies.values():
            saved.verify()


class StateSaver:
    """Knows the modules that a step may change, and saves their state."""

    def __init__(
        self, device: torch.device, model: nn.Module, others: Sequence[nn.Module], holders: Sequence[Any]
    ) -> None:
        self.device, self._model, self._others, self._holders = device, model, list(others), holders
        self.keepers = [model, *holders]  # whose lists and dicts are put back too
        self.weights = MovingWeights()
        self.schedules = Schedules()
        # The attributes that a pass sets. A carried one steers the next pass, and a total is only added to.
        self.carried: dict[Key, nn.Module] = {}
        self.totals: dict[Key, nn.Module] = {}
        self.flags: set[Key] = set()  # that may note an initialization which a retry has undone
        self.examined: set[Key] = set()
        self.carries_collections = False  # whether the model's own lists and dicts steer the next pass
        self.moved_late = ""  # names state that a pass has changed after backward
        self.stateful: dict[int, nn.Module] = {}  # the modules that were seen to set any
        self._buffers = BufferCopier()
        self._replaced = ReplacedTensors()
        self._tree: ModuleTree | None = None

    def include(self, modules: Sequence[nn.Module]) -> None:
        """Modules outside the model that a step calls, such as a teacher."""
        self.refresh()
        unknown = (each for each in modules if id(each) not in self._by_id)
        if new := [each for each in unknown if self._model not in each.children()]:
            self._others, self._tree = self._others + new, None

    def refresh(self) -> None:
        if self._tree and not self._tree.is_stale():
            return
        self._tree, self.weights.is_stale = ModuleTree(self._model), True
        others = {id(module): module for each in self._others for module in each.modules()}
        self._by_id = {id(module): module for module in self._tree.modules} | others
        self.modules = list(self._by_id.values())
        self.outsiders = self._others
        self.with_attributes = [*self.modules, *self._holders]
        self._near = [*self.keepers, *islice(self._model.children(), _CHILDREN), *self._others]
        # A layer that caches in a buffer notes in an attribute what it has cached.
        self._near += [m for m in self.modules if m._buffers and not type(m).__module__.startswith("torch.")]
        self._registries = [module._buffers for module in self.modules]
        self._metrics = list(filter(is_metric, self.modules))

    def side_effects(self, other_metrics: Sequence[Any]) -> SideEffects:
        return SideEffects(self.modules, self.keepers, [*self._metrics, *other_metrics], self.totals)

    def likely_stateful(self) -> list[nn.Module]:
        """Reading the attributes of every module for every batch would take too long."""
        return [*self._near, *self.stateful.values()]

    def save(
        self, check: Check = Check.NONE, attributes_of: Sequence[nn.Module] = (), largest: float = math.inf
    ) -> SavedState:
        weights = self.weights.save() if largest == math.inf else {}
        # A negative size is for a save that must allocate nothing.
        allocates = largest > 0
        attributes = Attributes(attributes_of, allocates, self._replaced if allocates else None)
        state = SavedState(RandomState(self.device), {}, [], attributes, weights, self.weights)
        for owner in compress(self.modules, self._registries):
            for name, buffer in owner._buffers.items():
                if buffer is None:
                    state.unset.append((owner, name))
                elif not (buffer.is_meta or nn.parameter.is_lazy(buffer)) and buffer.numel() <= largest:
                    state.copies[id(owner), name] = self._buffers.save(owner, name, buffer, check)
        return state

    def may_change(self, owner: nn.Module, name: str) -> bool:
        """False for a large buffer that has been constant so far."""
        return self._buffers.may_change(owner, name)
