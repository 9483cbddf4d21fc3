"""What an attempt may change, saved so that it can be redone from the same start and leaves no trace."""

import math
from collections.abc import Container, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keepstep._step.state.model.attributes import Attributes, Key, holders_of
from keepstep._step.state.model.buffers import BufferCopier, Check, SavedBuffer
from keepstep._step.state.model.collections import Collections, collections_of, small_dicts
from keepstep._step.state.model.modules import is_metric, keeps_own_state
from keepstep._step.state.model.side_effects import SideEffects
from keepstep._step.state.model.weights import MovingWeights
from keepstep._step.state.optimizer.schedules import Schedules
from keepstep._step.state.outside.tracker import OutsideState
from keepstep._step.state.rng.global_state import GENERATORS, RandomState
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.held import ReplacedTensors
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.places import Path
from keepstep._tree import ModuleTree

_CHILDREN = 64  # of the model, on which a step may keep state whatever their class


class SavedState(NamedTuple):
    random: RandomState
    copies: dict[Key, SavedBuffer]
    unset: list[tuple[nn.Module, str]]  # the buffers that were None
    weights: dict[str, HostCopy]  # those that are known to move
    all_weights: MovingWeights

    def restore(self, unless_equal_to: "SavedState | None" = None, with_random: bool = True) -> None:
        """With `unless_equal_to`, it redoes only what was changed from that state to this one."""
        other = unless_equal_to
        if with_random:
            self.random.restore(self.random.differences(other.random) if other else GENERATORS)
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

    def verify(self) -> None:
        """After `restore`. Raises if a buffer is not as it was."""
        for saved in self.copies.values():
            saved.verify()


class PythonState(NamedTuple):
    """What the model and the trainer keep outside their parameters and buffers."""

    attributes: Attributes
    collections: Collections

    def restore(self) -> None:
        self.collections.restore()
        self.attributes.restore()

    def redo(self, earlier: "PythonState") -> None:
        """Changes again what was changed between an earlier state and this one."""
        self.collections.redo(earlier.collections)
        self.attributes.redo(earlier.attributes)


class Snapshot:
    """All that a retry would put back, around passes that must leave no trace."""

    def __init__(self, saver: "StateSaver", metrics: Sequence[Any]) -> None:
        self.state = saver.save()
        self.attributes = saver.attributes_and_items()
        self.collections = Collections(saver.keepers)
        self.effects = saver.side_effects(metrics)
        self.outside = saver.outside.save()
        self._saver = saver

    def restore(self) -> None:
        self.state.restore()
        self.attributes.restore()
        self.collections.restore()
        self.effects.restore()
        self._saver.outside.restore(self.outside)


def _is_torchs(module: nn.Module) -> bool:
    """FSDP2 gives a module a class of its own, on top of the user's."""
    return all(kind.__module__.startswith("torch.") for kind in type(module).__mro__[:-1])


class StateSaver:
    """Knows the modules that a step may change, and saves their state."""

    def __init__(
        self, device: torch.device, model: nn.Module, others: Sequence[nn.Module], holders: Sequence[Any]
    ) -> None:
        self.device, self._model, self._others, self._holders = device, model, list(others), holders
        self.keepers = [model, *holders]  # whose lists and dicts are put back too
        self.weights = MovingWeights()
        self.schedules = Schedules()
        self.outside = OutsideState()
        self._stateful: set[int] = set()  # the ids of the dicts of attributes that were seen to change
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
        modules = [each for each in self.modules if not keeps_own_state(each)]
        self._everyones = holders_of([*modules, *self._holders])
        near = [*self.keepers, *islice(self._model.children(), _CHILDREN), *self._others]
        self._copied = self._stateful | holders_of(near).keys()
        # Torch's own layers set no attribute in forward, and they are most of a model's modules.
        usual = self._copied | holders_of(each for each in modules if not _is_torchs(each)).keys()
        self._usual = {number: each for number, each in self._everyones.items() if number in usual}
        self._registries = [module._buffers for module in self.modules]
        self._metrics = list(filter(is_metric, self.modules))

    def side_effects(self, other_metrics: Sequence[Any]) -> SideEffects:
        metrics = {id(each): each for each in (*self._metrics, *other_metrics, *self.outside.metrics())}
        return SideEffects(self.modules, self._collections, list(metrics.values()))

    def _collections(self) -> dict[object, Any]:
        own = collections_of(self.keepers)
        known = set(map(id, own.values()))
        outside = {path: each for path, each in self.outside.lists().items() if id(each) not in known}
        return dict([*own.items(), *outside.items()])

    def places_of_lists(self) -> dict[object, Path]:
        """For each list that the user's code names, also on the model, by its name in `side_effects`."""
        places = {id(each): path for path, each in self.outside.lists().items()}
        return {name: places[id(each)] for name, each in self._collections().items() if id(each) in places}

    def save_python(self, of_all: bool, since: PythonState | None = None) -> PythonState:
        """Unless `of_all`, it leaves out torch's own layers, and copies tensors only where they move."""
        if of_all:
            attributes = Attributes(self._everyones, None, self._replaced)
        else:
            attributes = Attributes(self._usual, self._copied, self._replaced)
        return PythonState(attributes, Collections(self.keepers, since.collections if since else None))

    def note_changes(self, keys: Sequence[Key]) -> None:
        """The modules with these attributes are saved in full from now on."""
        for number in {number for number, _ in keys} & self._everyones.keys():
            self._stateful.add(number)
            self._copied.add(number)
            self._usual = self._usual | {number: self._everyones[number]}

    def attributes_and_items(self, outside: Container[Path] | None = None) -> Attributes:
        """Of all modules, of the model's and the trainer's dicts, and of the places `outside`, or of all."""
        dicts = small_dicts(collections_of(self.keepers)).items()
        holders = self._everyones | {id(items): (name, items) for name, items in dicts}
        return Attributes({**holders, id(self.outside): ("", self.outside.as_attributes(outside))})

    def save(self, check: Check = Check.NONE, largest: float = math.inf) -> SavedState:
        weights = self.weights.save() if largest == math.inf else {}
        state = SavedState(RandomState(self.device), {}, [], weights, self.weights)
        for owner in compress(self.modules, self._registries):
            for name, buffer in owner._buffers.items():
                if buffer is None:
                    state.unset.append((owner, name))
                elif not (buffer.is_meta or nn.parameter.is_lazy(buffer)) and buffer.numel() <= largest:
                    state.copies[id(owner), name] = self._buffers.save(owner, name, buffer, check)
        return state

    def contents(self) -> set[object]:
        """The ids of the dicts of attributes and of the tensors whose changes it sees."""
        found: list[object] = []
        for attributes in map(vars, self.with_attributes):
            found.append(attributes)
            found += (each for each in attributes.values() if type(each) is Tensor and each.numel() <= SMALL)
        for module in self.modules:
            found += (*module._parameters.values(), *module._buffers.values())
        return set(map(id, found))

    def may_change(self, owner: nn.Module, name: str) -> bool:
        """False for a large buffer that has been constant so far."""
        return self._buffers.may_change(owner, name)
