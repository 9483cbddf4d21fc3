"""Finds the modules that the user has put in eval mode on purpose, although they are not frozen.

What leaves a mode by accident, such as `from_pretrained` or an `eval()` before `generate()`, acts on a whole
model. So a part that is in eval inside a model that is in train mode has been singled out.
"""

from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from weakref import WeakValueDictionary

from torch import nn

from keepstep._guards.train_mode.eval_intent import is_pretrained, keeps_statistics
from keepstep._patching import wrapped
from keepstep._tree import children, unwrapped

# The loaders of these libraries return their models in eval mode.
_LIBRARIES = ("transformers.", "diffusers.")


class _Modules(WeakValueDictionary[int, nn.Module]):
    """A weak set of modules. It goes by id, because the hash of a torchmetrics Metric changes."""

    def include(self, modules: Iterable[nn.Module]) -> None:
        self.update({id(module): module for module in modules})


class EvalCalls(ExitStack):
    """Collects the modules that anyone puts in eval mode, from when it is made until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[nn.Module] = []
        self.enter_context(wrapped(nn.Module, "train", self._train))

    def _train(self, train: Callable[..., nn.Module], module: nn.Module, mode: bool = True) -> nn.Module:
        if not mode:
            self.modules.append(module)
        return train(module, mode)


class ChosenModes:
    """The modules that are in eval by the user's choice, until the user puts them in train mode."""

    def __init__(self) -> None:
        self._chosen = _Modules()
        self._present_at_start = _Modules()
        self._seen_in_train_mode = _Modules()

    def __contains__(self, module: nn.Module) -> bool:
        return id(unwrapped(module)) in self._chosen

    def add(self, modules: Iterable[nn.Module]) -> None:
        self._chosen.include(module for module in modules if not module.training)

    def note_train_mode(self, root: nn.Module) -> None:
        """Remembers what is in train mode now. If it is in eval later, no loader has left it there."""
        self._seen_in_train_mode.include(module for module in root.modules() if module.training)

    def read(self, root: nn.Module, trainable: Container[nn.Module], held: Container[nn.Module]) -> None:
        """Brings the choices up to date with the model's modes.

        `trainable` has the modules that contain something to train. `held` has those that are held in eval,
        or were until now: the mode of a module that has just thawed is keepstep's doing, and no choice.
        """
        for key, module in list(self._chosen.items()):
            if module.training:
                del self._chosen[key]
        root = unwrapped(root)
        if not self._present_at_start:
            self._present_at_start.include(root.modules())
        self._add_models_that_adapt_statistics(root)
        if root.training:
            self._add_parts_singled_out(root, trainable, held)
        self.note_train_mode(root)

    def _add_models_that_adapt_statistics(self, root: nn.Module) -> None:
        """No accident leaves a model in eval but for its BatchNorm. It is how one adapts the statistics."""
        models = [root]
        for module in root.modules():
            if module.training:
                models += [unwrapped(child) for _, child in children(module)]
        for model in models:
            if model.training:
                continue
            in_train_mode = [module for module in model.modules() if module.training]
            if in_train_mode and all("track_running_stats" in vars(module) for module in in_train_mode):
                self.add(model.modules())

    def _add_parts_singled_out(
        self, root: nn.Module, trainable: Container[nn.Module], held: Container[nn.Module]
    ) -> None:
        """Walks down through what is in train mode, and judges each child that is in eval."""
        # A module that two parents share may have got its mode from the other one, so it is passed over.
        visited = {id(root)}
        for module in root.modules():
            if not module.training:
                visited.update(id(child) for _, child in children(module))

        pending = [(root, False)]
        while pending:
            parent, is_in_pretrained = pending.pop()
            is_in_pretrained |= is_pretrained(parent)
            parts = [unwrapped(child) for _, child in children(parent)]
            trainable_parts = [part for part in parts if part in trainable]
            for part in parts:
                if id(part) in visited:
                    continue
                visited.add(id(part))
                is_all_that_trains = parent is root and trainable_parts == [part]
                if part.training:
                    pending.append((part, is_in_pretrained))
                elif keeps_statistics(part):
                    self.add([part])
                elif not (part in held or is_all_that_trains or self._is_model(part, is_in_pretrained)):
                    self.add(part.modules())

    def _is_model(self, part: nn.Module, is_in_pretrained: bool) -> bool:
        """Tells whether code that has loaded `part`, or generated with it, may have left it in eval."""
        if hasattr(type(part), "generate") or hasattr(type(part), "get_base_model"):
            return True
        if is_pretrained(part) and not is_in_pretrained:
            return True
        if id(part) in self._seen_in_train_mode:
            return False
        has_joined_late = id(part) not in self._present_at_start
        is_taken_out_of_a_model = type(part).__module__.startswith(_LIBRARIES) and not is_in_pretrained
        return has_joined_late or is_taken_out_of_a_model or is_pretrained(part)
