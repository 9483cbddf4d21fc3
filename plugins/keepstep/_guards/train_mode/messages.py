"""Tells the user which modes TrainMode has changed, or would have."""

from collections.abc import Container, Sequence

from torch import nn

from keepstep._report import listing, say, warn, with_argument
from keepstep._tree import ModuleTree, unwrapped


class Messages:
    """Tells of each module and mode once, although the same repair may recur in every step."""

    def __init__(self) -> None:
        self.has_warned = False
        # Modules are kept by id, because the hash of a torchmetrics Metric changes.
        self._told: set[tuple[int, bool]] = set()

    def tell_of_changes(
        self, tree: ModuleTree, modes_before: Sequence[bool], held: Container[nn.Module]
    ) -> None:
        changed = []
        for module, was_training in zip(tree.modules, modes_before, strict=True):
            if module.training == was_training or (id(module), module.training) in self._told:
                continue
            # A wrapper has the name of what it wraps, and would hide its contents from `outermost`.
            if unwrapped(module) is module:
                changed.append(module)
                self._told.add((id(module), module.training))

        now_training = [module for module in changed if module.training]
        if now_training:
            message = f"TrainMode: put {_listed(tree, now_training)} in train mode. "
            left_in_eval = [module for module in tree.modules if module in held]
            if left_in_eval:
                message += f"Left in eval: {_listed(tree, left_in_eval)}. "
            code = with_argument("train_mode", "keep_eval", "names")
            say(f"{message}To hold modules in eval, name them in a list: {code}")

        now_in_eval = [module for module in changed if not module.training]
        if now_in_eval:
            say(f"TrainMode: put {_listed(tree, now_in_eval)} back in eval mode.")

    def warn_of_eval(self, tree: ModuleTree, modules: Sequence[nn.Module]) -> None:
        """Warns that these modules train in eval mode, if there are any."""
        if not modules:
            return
        self.has_warned = True
        warn(
            "Training in eval mode, so with no dropout and no gradient checkpointing: "
            f"{_listed(tree, modules)}. "
            "Nothing was changed. To repair it, add the TrainMode() callback or set KEEPSTEP=all."
        )


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Leaves out each module that lies inside another of these."""
    inside = {inner for module in modules for inner in module.modules() if inner is not module}
    return [module for module in modules if module not in inside]


def _listed(tree: ModuleTree, modules: Sequence[nn.Module]) -> str:
    return listing([tree.label(module) for module in outermost(modules)])
