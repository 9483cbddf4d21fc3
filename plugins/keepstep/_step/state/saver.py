"""Takes the snapshots of the model and the trainer, and owns what is learnt from one batch to the next."""

import math
import weakref
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep._heap import instances_of_any
from keepstep._step.state.model.attributes import Attributes
from keepstep._step.state.model.buffers import BufferCopier, BufferKey, Check, SavedBuffer
from keepstep._step.state.model.collections import Collections, collections_of, small_dicts
from keepstep._step.state.model.modules import Namespace, StepModules
from keepstep._step.state.model.side_effects import SideEffects
from keepstep._step.state.model.weights import MovingWeights
from keepstep._step.state.optimizer.schedules import Schedules
from keepstep._step.state.outside.reach import Reach
from keepstep._step.state.outside.tracker import OutsideState
from keepstep._step.state.rng.global_state import RandomState
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.held import ReplacedTensors
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.places import Path


class TensorState(NamedTuple):
    """The random state, the buffers, and the weights that are known to move."""

    random: RandomState
    copies: dict[BufferKey, SavedBuffer]
    # These buffers were None.
    unset: list[tuple[nn.Module, str]]
    weights: dict[str, HostCopy]
    all_weights: MovingWeights

    def restore(self, unless_equal_to: "TensorState | None" = None, with_random: bool = True) -> None:
        """With `unless_equal_to`, it redoes only what was changed from that snapshot to this one."""
        if unless_equal_to is not None:
            self._redo(unless_equal_to, with_random)
            return
        if with_random:
            self.random.restore()
        self.all_weights.restore(self.weights, unless_equal_to=None)
        for owner, name in self.unset:
            owner._buffers[name] = None
        for saved in self.copies.values():
            saved.restore()

    def _redo(self, earlier: "TensorState", with_random: bool) -> None:
        if with_random:
            self.random.restore(self.random.differences(earlier.random))
        self.all_weights.restore(self.weights, unless_equal_to=earlier.weights)
        for key, saved in self.copies.items():
            if not (key in earlier.copies and saved.is_same_as(earlier.copies[key])):
                saved.restore()

    def moved(self, by_value: bool = False) -> str:
        """Names a buffer or a weight that has changed since, if any has. This syncs the device."""
        weights = self.all_weights.moved_since(self.weights, by_value)
        for saved in self.copies.values():
            if saved.has_changed():
                return f"the buffer {saved.label}"
        if weights:
            return f"the weight {weights[0]}"
        return ""

    def lost_weights(self) -> list[str]:
        """Names the weights that have moved in this window, and that `restore` cannot put back."""
        return self.all_weights.lost(self.weights)

    def verify(self) -> None:
        """Raises BatchError if `restore` has not brought back every buffer."""
        for saved in self.copies.values():
            saved.verify()


class PythonState(NamedTuple):
    """What the model and the trainer keep outside their parameters and buffers."""

    attributes: Attributes
    collections: Collections

    def restore(self) -> None:
        self.collections.restore()
        self.attributes.restore()

    def lost(self) -> list[str]:
        """Names the tensors that have been changed in place, and that `restore` cannot put back."""
        return [self.attributes.label(key) for key in self.attributes.written_without_copy()]

    def redo(self, earlier: "PythonState") -> None:
        """Changes again what was changed between an earlier snapshot and this one."""
        self.collections.redo(earlier.collections)
        self.attributes.redo(earlier.attributes)


class Snapshot:
    """All that a retry would put back. It is taken before passes that must leave no trace, such as probes."""

    def __init__(self, saver: "StateSaver", metrics: Sequence[nn.Module]) -> None:
        self.state = saver.save()
        self.attributes = saver.attributes_and_items()
        self.collections = saver.save_collections()
        self.effects = saver.side_effects(metrics)
        self.outside = saver.outside.save()
        self._saver = saver

    def restore(self) -> None:
        self.state.restore()
        self.attributes.restore()
        self.collections.restore()
        self.effects.restore()
        self._saver.outside.restore(self.outside)


class StateSaver:
    """Knows the modules that a step may change, and saves their state. Call `refresh` before each batch."""

    def __init__(
        self, device: torch.device, model: nn.Module, others: Sequence[nn.Module], holders: Sequence[object]
    ) -> None:
        """The `others` are modules outside the model. The `holders` are the trainer and objects like it."""
        self.device = device
        self.weights = MovingWeights()
        self.schedules = Schedules()
        self.outside = OutsideState()
        self.has_found_optimizers = False
        self._modules = StepModules(model, others, holders)
        self._buffers = BufferCopier()
        self._replaced = ReplacedTensors()
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()

    @property
    def scalers(self) -> list[GradScaler]:
        """The loss scalers that were found along with the optimizers."""
        return list(self._scalers)

    @property
    def modules(self) -> list[nn.Module]:
        """All modules that a step may change, at any depth."""
        return self._modules.all

    @property
    def other_models(self) -> list[nn.Module]:
        """The models that a step calls besides its own, such as a teacher."""
        return self._modules.others

    @property
    def with_attributes(self) -> list[object]:
        """The modules and the trainer's objects, whose attributes are saved."""
        return self._modules.with_attributes

    def refresh(self) -> None:
        if self._modules.refresh():
            self.weights.is_stale = True

    def include(self, modules: Sequence[nn.Module]) -> None:
        """Adds modules outside the model that a step calls."""
        self.refresh()
        self._modules.include(modules)

    def find_optimizers(self, after_failure: bool) -> list[Optimizer]:
        """Follows the settings of all optimizers and schedulers in the process, and returns the optimizers.

        This searches all objects, once for a training loop and again after each failure. The first search
        cannot wait for a failure, which may come after the step has changed a rate or added to a gradient.
        Nor can keepstep be told: torch has no hook for a new optimizer or scheduler, or for a change of
        `param_groups`, and its global hook for `step` fires only after the first batch.
        """
        found = instances_of_any(Optimizer, LRScheduler, GradScaler)
        self._scalers.update(each for each in found if isinstance(each, GradScaler) and each.is_enabled())
        optimizers = [each for each in found if isinstance(each, Optimizer)]
        schedulers = [each for each in found if isinstance(each, LRScheduler)]
        self.schedules.follow(optimizers, schedulers, after_failure)
        self.has_found_optimizers = True
        return optimizers

    def find_outside_state(self, of_step: Sequence[object], is_training: bool) -> list[Tensor]:
        """Searches the step's code for state that each batch saves from now on. It is slow.

        `of_step` is what the step holds besides the model. This returns the weights that the code can reach.
        """
        reach = Reach(self.with_attributes, of_step, is_training)
        self.outside.places.add(reach)
        return reach.weights()

    def reachable_weights(self, of_step: Sequence[object]) -> list[Tensor]:
        """Returns the weights to which a training step may have added gradients. It is slow."""
        return Reach(self.with_attributes, of_step).weights()

    def watch_unsaved(self, of_step: Sequence[object], is_training: bool) -> None:
        """Begins to watch the state that no batch saves, after a batch's first failure."""
        if not self.outside.watches_unsaved:
            reach = Reach(self.with_attributes, of_step, is_training, enters_frameworks=False)
            self.outside.watch_unsaved(reach, self._ids_of_saved())

    def save(self, check: Check = Check.NONE, largest: float = math.inf) -> TensorState:
        """With `largest`, it leaves out the weights, and the buffers that have more elements."""
        weights = {}
        if largest == math.inf:
            weights = self.weights.save()
        state = TensorState(RandomState(self.device), {}, [], weights, self.weights)
        for owner in self._modules.with_buffers():
            for name, buffer in owner._buffers.items():
                if buffer is None:
                    state.unset.append((owner, name))
                elif not (buffer.is_meta or nn.parameter.is_lazy(buffer)) and buffer.numel() <= largest:
                    state.copies[id(owner), name] = self._buffers.save(owner, name, buffer, check)
        return state

    def may_change(self, owner: nn.Module, name: str) -> bool:
        """Returns False for a large buffer that has been constant so far."""
        return self._buffers.may_change(owner, name)

    def save_python(self, of_all: bool, since: PythonState | None = None) -> PythonState:
        """Unless `of_all`, it leaves out torch's own layers, and copies tensors only where they change."""
        if of_all:
            attributes = Attributes(self._modules.namespaces, None, self._replaced)
        else:
            attributes = Attributes(self._modules.usual_namespaces, self._modules.copied, self._replaced)
        if since is None:
            return PythonState(attributes, self.save_collections())
        return PythonState(attributes, self.save_collections(since.collections))

    def save_collections(self, since: Collections | None = None) -> Collections:
        return Collections(self._modules.top_level, since)

    def note_changes(self, since: PythonState, may_sync: bool) -> None:
        """The modules whose attributes have changed are saved in full from now on.

        Unless it `may_sync`, it notices only a write to a tensor of which there was no copy.
        """
        keys = since.attributes.written_without_copy()
        if may_sync:
            keys += since.attributes.changed()
        self._modules.note_changes({namespace_id for namespace_id, _ in keys})

    def attributes_and_items(self, outside: Container[Path] | None = None) -> Attributes:
        """Saves all attributes, the items of the top-level dicts, and these places `outside`, or all."""
        namespaces = dict(self._modules.namespaces)
        for name, items in small_dicts(collections_of(self._modules.top_level)).items():
            namespaces[id(items)] = Namespace(name, items)
        namespaces[id(self.outside)] = Namespace("", self.outside.as_attributes(outside))
        return Attributes(namespaces)

    def side_effects(self, other_metrics: Sequence[nn.Module]) -> SideEffects:
        metrics = [*self._modules.metrics, *other_metrics, *self.outside.metrics()]
        distinct = {id(metric): metric for metric in metrics}
        return SideEffects(self.modules, self._collections, list(distinct.values()))

    def places_of_lists(self) -> dict[object, Path]:
        """Returns the path of each list that the user's code names, by its name in `side_effects`."""
        paths = {id(items): path for path, items in self.outside.lists().items()}
        return {name: paths[id(each)] for name, each in self._collections().items() if id(each) in paths}

    def _ids_of_saved(self) -> set[object]:
        """Returns the ids of the dicts of attributes and of the tensors whose changes the snapshots see."""
        ids: set[object] = set()
        for owner in self.with_attributes:
            attributes = vars(owner)
            ids.add(id(attributes))
            ids.update(
                id(each) for each in attributes.values() if type(each) is Tensor and each.numel() <= SMALL
            )
        for module in self.modules:
            ids.update(map(id, module._parameters.values()))
            ids.update(map(id, module._buffers.values()))
        return ids

    def _collections(self) -> dict[object, object]:
        """Returns the top-level collections by name, and the other lists of the user's by path."""
        own = collections_of(self._modules.top_level)
        known = set(map(id, own.values()))
        outside = {path: items for path, items in self.outside.lists().items() if id(items) not in known}
        return dict([*own.items(), *outside.items()])
