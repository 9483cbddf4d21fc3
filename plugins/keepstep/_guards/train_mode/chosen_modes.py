"""The modules that the user has put in eval mode on purpose, although they are not frozen.

What leaves a mode by accident, such as `from_pretrained` or an `eval()` before `generate()`, acts on a whole
model. So a part that is in eval inside a model that is in train mode has been singled out.
"""

from collections.abc import Container, Iterable
from weakref import WeakValueDictionary

from torch import nn

from keepstep._guards.train_mode.eval_intent import is_pretrained, keeps_statistics
from keepstep._tree import children, unwrapped

_LIBRARIES = ("transformers.", "diffusers.")  # whose loaders return models in eval


class _Modules(WeakValueDictionary[int, nn.Module]):
    """By id, because the hash of a torchmetrics Metric changes."""

    def include(self, modules: Iterable[nn.Module]) -> None:
        self.update({id(module): module for module in modules})


class ChosenModes:
    """A choice lasts until anyone but keepstep puts the module in train mode."""

    def __init__(self) -> None:
        self._chosen = _Modules()
        self._at_start = _Modules()
        self._were_awake = _Modules()

    def __contains__(self, module: nn.Module) -> bool:
        return id(unwrapped(module)) in self._chosen

    def add(self, modules: Iterable[nn.Module]) -> None:
        self._chosen.include(module for module in modules if not module.training)

    def read(self, root: nn.Module, trainable: set[nn.Module], were_held: Container[nn.Module]) -> None:
        """`trainable` are the modules that contain something to train. `were_held` were frozen, or are."""
        for key, module in list(self._chosen.items()):
            if module.training:
                del self._chosen[key]
        root = unwrapped(root)
        if not self._at_start:
            self._at_start.include(root.modules())
        self._add_those_around_woken_norms(root)
        pending = [(root, False)] if root.training else []
        # A module that two parents share may have got its mode from the other one.
        asleep = [module for module in root.modules() if not module.training]
        visited = {id(root), *(id(child) for module in asleep for _, child in children(module))}
        while pending:
            parent, is_in_pretrained = pending.pop()
            is_in_pretrained |= is_pretrained(parent)
            parts = [unwrapped(child) for _, child in children(parent)]
            learners = [part for part in parts if part in trainable]
            for part in (part for part in parts if id(part) not in visited):
                visited.add(id(part))
                is_all_that_trains = parent is root and learners == [part]
                if part.training:
                    pending.append((part, is_in_pretrained))
                elif keeps_statistics(part):
                    self.add([part])
                elif not (part in were_held or is_all_that_trains or self._is_model(part, is_in_pretrained)):
                    self.add(part.modules())
        self.note_awake(root)

    def _add_those_around_woken_norms(self, root: nn.Module) -> None:
        """No accident leaves a model in eval but for its BatchNorm. It is how one adapts the statistics."""
        parts = [child for module in root.modules() if module.training for _, child in children(module)]
        for model in (each for each in (root, *map(unwrapped, parts)) if not each.training):
            awake = [module for module in model.modules() if module.training]
            if awake and all("track_running_stats" in vars(module) for module in awake):
                self.add(model.modules())

    def note_awake(self, root: nn.Module) -> None:
        self._were_awake.include(module for module in root.modules() if module.training)

    def _is_model(self, part: nn.Module, is_in_pretrained: bool) -> bool:
        """Whether it may have been left in eval by the code that has loaded it, or has generated with it."""
        if hasattr(type(part), "generate") or hasattr(type(part), "get_base_model"):
            return True
        if is_pretrained(part) and not is_in_pretrained:
            return True
        if id(part) in self._were_awake:
            return False
        has_joined_late = id(part) not in self._at_start
        is_taken_out = type(part).__module__.startswith(_LIBRARIES) and not is_in_pretrained
        return has_joined_late or is_taken_out or is_pretrained(part)
