"""Tells the frozen modules that the user means to be in eval mode from those that were left there."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple
from weakref import WeakSet

from torch import Tensor, nn

from keepstep._errors import ConfigurationError
from keepstep._report import suggestion
from keepstep._tree import children, named_paths, unwrapped

_TEACHER_NAME = re.compile(r"teacher|(^|_)(ema|ref|reference)(_|$)", re.IGNORECASE)


class _Weights:
    """Where a model's weights are. `owned` has each module's own, and `learning` those that are updated."""

    def __init__(
        self, root: nn.Module, owned: Mapping[nn.Module, Sequence[Tensor]], learning: set[Tensor]
    ) -> None:
        self.paths = list(named_paths(root))
        self.owned = owned
        self.learning = learning
        # These modules contain, at any depth, a weight that learns, or any weight at all.
        self.trainable: set[nn.Module] = set()
        self.weighted: set[nn.Module] = set()
        # In reverse, children come before their parents.
        for _, module in reversed(self.paths):
            inside = [child for _, child in children(module)]
            if not learning.isdisjoint(owned[module]) or not self.trainable.isdisjoint(inside):
                self.trainable.add(module)
            if owned[module] or not self.weighted.isdisjoint(inside):
                self.weighted.add(module)


class _Place(NamedTuple):
    """What a module's ancestors say about it."""

    name: str = ""
    # An ancestor that trains is in eval, so this module's own mode may only have been handed down.
    inherits_eval: bool = False
    # It lies beside the model that trains, as a teacher does, and is no part of that model.
    is_beside_model: bool = False
    is_in_pretrained: bool = False


class Intent(NamedTuple):
    held: set[nn.Module]
    trainable: set[nn.Module]


class EvalIntent:
    """A frozen module in eval is held there if the user singled it out, or if it is a model of its own.

    An `eval()` on a module that trains, as from `from_pretrained` or before `generate()`, says nothing of the
    frozen modules below it. Under LoRA those are most of the model, and their dropout should be on.
    """

    def __init__(self, keep_eval: Sequence[str]) -> None:
        self._patterns = keep_eval
        self._seen: WeakSet[nn.Module] = WeakSet()
        self._held: WeakSet[nn.Module] = WeakSet()
        self._teachers: WeakSet[nn.Module] = WeakSet()

    def release(self, modules: Iterable[nn.Module]) -> None:
        """Stops holding modules that the user has put in train mode on purpose."""
        for module in modules:
            self._held.discard(module)
            self._teachers.discard(module)

    def check_patterns(self, root: nn.Module) -> None:
        names = list(dict.fromkeys(name for name, _ in named_paths(root) if name))
        for pattern in self._patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                problem = f"{pattern!r} matches no module of {type(unwrapped(root)).__name__}"
                raise ConfigurationError(f"keep_eval: {problem}. {suggestion(pattern, names)}")

    def read(
        self, root: nn.Module, owned: Mapping[nn.Module, Sequence[Tensor]], learning: set[Tensor]
    ) -> Intent:
        """Returns the modules to hold in eval, and the modules that contain something to train."""
        weights = _Weights(root, owned, learning)
        by_name = self._matching_patterns(weights) | self._tied_teachers(weights)
        self._visit(unwrapped(root), _Place(), weights, visited=set(by_name))
        self._seen.update(owned)
        held = by_name | set(self._held)
        # A wrapper is held if what it wraps is.
        return Intent({module for module in owned if unwrapped(module) in held}, weights.trainable)

    def _matching_patterns(self, weights: _Weights) -> set[nn.Module]:
        matching: set[nn.Module] = set()
        for name, module in weights.paths:
            if name and any(fnmatchcase(name, pattern) for pattern in self._patterns):
                matching.update(module.modules())
        return matching

    def _tied_teachers(self, weights: _Weights) -> set[nn.Module]:
        """Returns the unshared modules of each teacher in eval whose only learning weights are the student's.

        Such a teacher seems to train, so the walk from the root would not hold it.
        """
        held: set[nn.Module] = set()
        for name, teacher in weights.paths:
            if teacher not in weights.trainable or not _TEACHER_NAME.search(name.rpartition(".")[2]):
                continue
            outside = {module for path, module in weights.paths if not f"{path}.".startswith(f"{name}.")}
            unshared = set(teacher.modules()) - outside
            students_weights = {weight for module in outside for weight in weights.owned[module]}
            teachers_weights = {weight for module in unshared for weight in weights.owned[module]}
            is_tied = teachers_weights & weights.learning <= students_weights
            if is_tied and unshared and (not teacher.training or teacher in self._teachers):
                self._teachers.add(teacher)
                held |= unshared
        return held

    def _visit(self, module: nn.Module, place: _Place, weights: _Weights, visited: set[nn.Module]) -> None:
        """Walks down through what trains, and judges each frozen part that it meets as a whole."""
        if module in visited:
            return
        visited.add(module)
        if module not in weights.trainable:
            self._judge_frozen(module, place, weights)
            return
        self._held.discard(module)
        for name, child in children(module):
            self._visit(unwrapped(child), _place_of_child(module, place, name), weights, visited)

    def _judge_frozen(self, module: nn.Module, place: _Place, weights: _Weights) -> None:
        if module not in weights.weighted and not any(map(keeps_statistics, module.modules())):
            # It has nothing to freeze, so it follows its parent, as the dropout of a thawed block must.
            for inner in module.modules():
                self._held.discard(inner)
            return
        is_own_pretrained = is_pretrained(module) and not place.is_in_pretrained
        is_model = place.is_beside_model or is_own_pretrained or bool(_TEACHER_NAME.search(place.name))
        for inner in module.modules():
            if inner.training:
                continue
            is_frozen_norm = keeps_statistics(inner) and inner in weights.weighted
            # One that was seen before and not held then has since got its mode from above.
            stands_alone = inner not in self._seen and (is_model or is_frozen_norm)
            if stands_alone or not place.inherits_eval:
                self._held.add(inner)


def _place_of_child(parent: nn.Module, place: _Place, name: str) -> _Place:
    """`parent` is a module that trains, and `place` is its own."""
    # PEFT's shell starts in train mode, whatever the mode of the model inside it.
    is_in_shell = name == "base_model" and hasattr(type(parent), "get_base_model")
    is_in_pretrained = place.is_in_pretrained or is_pretrained(parent)
    is_root = place.name == ""
    is_group_of_models = place.is_beside_model and isinstance(parent, nn.ModuleDict | nn.ModuleList)
    return _Place(
        name,
        inherits_eval=place.inherits_eval or not parent.training or is_in_shell,
        is_beside_model=(is_root or is_group_of_models) and not is_in_pretrained,
        is_in_pretrained=is_in_pretrained,
    )


def is_pretrained(module: nn.Module) -> bool:
    """Torch's embeddings have a `from_pretrained` too, but it leaves them in train mode."""
    return hasattr(type(module), "from_pretrained") and not isinstance(module, nn.Embedding | nn.EmbeddingBag)


def keeps_statistics(module: nn.Module) -> bool:
    """Tells whether a forward in train mode changes the module even if it is frozen, as with BatchNorm."""
    return bool(vars(module).get("track_running_stats"))
