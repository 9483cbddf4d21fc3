"""Tells which modules a step may change, and which of their attributes hold the user's state."""

from collections.abc import Iterable, MutableMapping, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from keepstep._tree import ModuleTree, wrapped_by

# Every module has these attributes. Its registries and its mode are saved by other means.
OF_EVERY_MODULE = frozenset(vars(nn.Module()))

_ZERO3_PREFIXES = ("ds_", "applied_pre", "applied_post", "_external_params")
# A step may keep state on so many of the model's children, whatever their class.
_CHILDREN = 64


def is_metric(module: nn.Module) -> bool:
    """Tells a torchmetrics Metric by the private attributes that keepstep reads, without importing it."""
    return "_defaults" in vars(module) and "_reductions" in vars(module)


def keeps_own_state(module: nn.Module) -> bool:
    """An engine resets its wrapper, a metric has its own states, and a lazy layer must stay made."""
    return wrapped_by(module) is not None or is_metric(module) or isinstance(module, LazyModuleMixin)


def is_engine_attribute(name: object) -> bool:
    """Returns whether an attribute is one of the counts that ZeRO-3 keeps on each module."""
    return isinstance(name, str) and name.startswith(_ZERO3_PREFIXES)


def _is_torchs(module: nn.Module) -> bool:
    """All bases are asked, since FSDP2 gives a module a class of its own on top of the user's."""
    return all(cls.__module__.startswith("torch.") for cls in type(module).__mro__[:-1])


class Namespace(NamedTuple):
    """An object's attributes or a dict's items, with the name by which a message calls their owner."""

    label: str
    items: MutableMapping[Any, object]


def _namespaces_of(owners: Iterable[object]) -> dict[int, Namespace]:
    return {id(vars(owner)): Namespace(type(owner).__name__, vars(owner)) for owner in owners}


class StepModules:
    """The modules that a step may change. It is empty until `refresh`.

    Walking a large model for each batch would be slow, so the lists are kept until the model changes.
    """

    def __init__(
        self, model: nn.Module, others: Sequence[nn.Module], trainer_objects: Sequence[object]
    ) -> None:
        """The `others` lie outside the model. The attributes of the `trainer_objects` are saved too."""
        self.others = list(others)
        self.all: list[nn.Module] = []
        self.metrics: list[nn.Module] = []
        # The collections of these are saved too. The model comes first.
        self.top_level = [model, *trainer_objects]
        self.with_attributes: list[object] = []
        # The next three go by the ids of the dicts of attributes.
        self.namespaces: dict[int, Namespace] = {}
        # Torch's own layers set no attribute in forward, and are most of a model, so these leave them out.
        self.usual_namespaces: dict[int, Namespace] = {}
        # The small tensors in these are copied for each batch.
        self.copied: set[int] = set()
        self._model = model
        self._trainer_objects = trainer_objects
        self._tree: ModuleTree | None = None
        self._by_id: dict[int, nn.Module] = {}
        self._buffer_registries: list[object] = []
        self._seen_to_change: set[int] = set()

    def refresh(self) -> bool:
        """Makes the lists anew if the model has changed, and returns whether it has."""
        if self._tree and not self._tree.is_stale():
            return False
        self._tree = ModuleTree(self._model)
        self._by_id = {id(module): module for module in self._tree.modules}
        for other in self.others:
            self._by_id |= {id(module): module for module in other.modules()}
        self.all = list(self._by_id.values())
        self.metrics = [module for module in self.all if is_metric(module)]
        self.with_attributes = [*self.all, *self._trainer_objects]
        self._buffer_registries = [module._buffers for module in self.all]

        modules = [module for module in self.all if not keeps_own_state(module)]
        self.namespaces = _namespaces_of([*modules, *self._trainer_objects])
        near_the_top = [*self.top_level, *islice(self._model.children(), _CHILDREN), *self.others]
        self.copied = self._seen_to_change | _namespaces_of(near_the_top).keys()
        usual = self.copied | {id(vars(module)) for module in modules if not _is_torchs(module)}
        self.usual_namespaces = {key: each for key, each in self.namespaces.items() if key in usual}
        return True

    def include(self, modules: Sequence[nn.Module]) -> None:
        """Adds modules outside the model that a step calls, such as a teacher, from the next `refresh` on."""
        unknown = [module for module in modules if id(module) not in self._by_id]
        new = [module for module in unknown if self._model not in module.children()]
        if new:
            self.others = self.others + new
            self._tree = None

    def with_buffers(self) -> Iterable[nn.Module]:
        """The loop runs in C, since most modules have none."""
        return compress(self.all, self._buffer_registries)

    def note_changes(self, namespaces: set[int]) -> None:
        """These namespaces are saved in full from now on."""
        for key in namespaces & self.namespaces.keys():
            self._seen_to_change.add(key)
            self.copied.add(key)
            # Earlier snapshots hold the old dict, and have saved nothing for the new key.
            self.usual_namespaces = self.usual_namespaces | {key: self.namespaces[key]}
