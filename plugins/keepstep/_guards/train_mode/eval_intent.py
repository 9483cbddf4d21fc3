"""Tells the modules that the user means to be in eval mode from those that were left there."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from keepstep._errors import ConfigurationError
from keepstep._report import suggestion
from keepstep._tree import children, named_paths, unwrapped

_TEACHER_NAME = re.compile(r"teacher|(^|_)(ema|ref|reference)(_|$)", re.IGNORECASE)
_Owned = Mapping[nn.Module, Sequence[Tensor]]


class EvalIntent:
    """A frozen module in eval is held there if the user singled it out, or if it is a model of its own.

    `eval()` on a module that trains, as from `from_pretrained` or before `generate()`, is a *blanket*:
    it says nothing of the frozen modules below it, which under LoRA are most of the model.
    """

    def __init__(self, keep_eval: Sequence[str]) -> None:
        self._patterns = keep_eval
        self._seen: WeakSet[nn.Module] = WeakSet()
        self._held: WeakSet[nn.Module] = WeakSet()
        self._teachers: WeakSet[nn.Module] = WeakSet()

    def release(self, modules: Iterable[nn.Module]) -> None:
        """The user has put them in train mode on purpose."""
        for module in modules:
            self._held.discard(module)
            self._teachers.discard(module)

    def check_patterns(self, root: nn.Module) -> None:
        names = list(dict.fromkeys(name for name, _ in named_paths(root) if name))
        for pattern in self._patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                problem = f"{pattern!r} matches no module of {type(unwrapped(root)).__name__}"
                raise ConfigurationError(f"keep_eval: {problem}. {suggestion(pattern, names)}")

    def read(self, root: nn.Module, owned: _Owned, learning: set[Tensor]) -> tuple[set[Any], set[Any]]:
        """Returns the modules to hold in eval, and the modules that contain something to train."""
        paths = list(named_paths(root))
        trainable: set[nn.Module] = set()
        weighted: set[nn.Module] = set()
        for _, module in reversed(paths):
            inside = [child for _, child in children(module)]
            if not learning.isdisjoint(owned[module]) or not trainable.isdisjoint(inside):
                trainable.add(module)
            if owned[module] or not weighted.isdisjoint(inside):
                weighted.add(module)
        matching = [m for name, m in paths if name and any(fnmatchcase(name, p) for p in self._patterns)]
        named = {inner for module in matching for inner in module.modules()}
        named |= self._tied_teachers(paths, owned, learning, trainable)
        visited: set[nn.Module] = set()

        def visit(name: str, module: nn.Module, blanket: bool, is_beside: bool, in_pretrained: bool) -> None:
            if module in visited or module in named:
                return
            visited.add(module)
            if module in trainable:
                self._held.discard(module)
                blanket |= not module.training
                in_pretrained |= is_pretrained(module)
                is_top = not name or (is_beside and isinstance(module, nn.ModuleDict | nn.ModuleList))
                are_beside = is_top and not in_pretrained  # its children lie beside the model that trains
                for key, child in children(module):
                    # PEFT's shell starts in train mode, whatever the mode of the model inside it.
                    in_shell = key == "base_model" and hasattr(type(module), "get_base_model")
                    visit(key, unwrapped(child), blanket or in_shell, are_beside, in_pretrained)
                return
            if module not in weighted and not any(map(keeps_statistics, module.modules())):
                for inner in module.modules():  # such as the dropout of a block that was unfrozen
                    self._held.discard(inner)
                return
            is_own_pretrained = is_pretrained(module) and not in_pretrained
            is_model = is_beside or is_own_pretrained or _TEACHER_NAME.search(name)
            for inner in module.modules():
                is_frozen_norm = keeps_statistics(inner) and inner in weighted
                stands_alone = inner not in self._seen and (is_model or is_frozen_norm)
                if not inner.training and (stands_alone or not blanket):
                    self._held.add(inner)

        visit("", unwrapped(root), False, False, False)
        self._seen.update(owned)
        held = named | set(self._held)
        return {module for module in owned if unwrapped(module) in held}, trainable

    def _tied_teachers(
        self, paths: list[Any], owned: _Owned, learning: set[Tensor], trainable: set[nn.Module]
    ) -> set[nn.Module]:
        """The unshared modules of a teacher in eval whose only learning weights are the student's."""
        held: set[nn.Module] = set()
        for name, teacher in paths:
            if teacher not in trainable or not _TEACHER_NAME.search(name.rpartition(".")[2]):
                continue
            outside = {module for path, module in paths if not f"{path}.".startswith(f"{name}.")}
            own = set(teacher.modules()) - outside
            shared = {parameter for module in outside for parameter in owned[module]}
            is_tied = all(p in shared or p not in learning for module in own for p in owned[module])
            if is_tied and own and (not teacher.training or teacher in self._teachers):
                self._teachers.add(teacher)
                held |= own
        return held


def is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "from_pretrained") and not isinstance(module, nn.Embedding | nn.EmbeddingBag)


def keeps_statistics(module: nn.Module) -> bool:
    return bool(vars(module).get("track_running_stats"))
