"""LossCycleGuard: cuts cycles as they form, and sees that losses go through the engine's wrapper."""

from typing import NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from keepstep._config import Origin
from keepstep._cycles import Link, cut_aliases, cut_cycles, find_cycle
from keepstep._guards.base import Guard
from keepstep._guards.loss_cycle_guard.bypass import BypassWatch
from keepstep._guards.loss_cycle_guard.fsdp1_links import FSDP1Links
from keepstep._patching import EagerHook
from keepstep._report import say
from keepstep._tree import ModuleTree, unwrapped


def cut_and_tell(model: nn.Module, told: set[str]) -> list[Link]:
    """Cuts the model's cycles. It tells of each link whose path is not yet in `told`, and adds it there."""
    links = cut_cycles(model)
    for link in links:
        if link.path not in told:
            told.add(link.path)
            say(
                f"LossCycleGuard: {link.path} leads back to the {type(unwrapped(link.target)).__name__} "
                "that contains it. It still works, but is no longer a submodule."
            )
    return links


class _Placeholder(NamedTuple):
    """An empty module that is registered as `holder.name` for a while, in place of a link that was cut."""

    holder: nn.Module
    name: str
    module: nn.Module


class LossCycleGuard(Guard):
    """Keeps the module tree free of cycles for the whole session, and watches the links that it has cut."""

    def set_up(self) -> None:
        self._told: set[str] = set()
        self._placeholders: list[_Placeholder] = []
        self._watches: dict[nn.Module, BypassWatch] = {}
        self._fsdp1_links = FSDP1Links(self.cleanup)
        self._tree: ModuleTree | None = None
        self._cut()
        # Trainers walk the tree at times when no callback runs, so a cycle must never exist at all.
        self.cleanup.enter_context(register_module_module_registration_hook(EagerHook(self._on_assignment)))
        self.cleanup.callback(self._drop_placeholders)

    def before_sharding_children(self) -> None:
        for link in cut_aliases(self.host.model):
            say(f"LossCycleGuard: {link.path} still works, but is no longer a submodule: it is sharded once.")

    def model_ready(self) -> None:
        self._cut()
        self._drop_placeholders()
        tree = ModuleTree(self.host.wrapped())
        self._tree = tree
        only_warns = self.origin is Origin.INSTALLED
        for module in tree.modules:
            if isinstance(module, DistributedDataParallel) and module not in self._watches:
                self._watches[module] = BypassWatch(module, tree, only_warns, self.cleanup)
        self._fsdp1_links.route(tree)

    def before_forward(self) -> None:
        if self._tree is None or self._tree.root is not self.host.wrapped() or self._tree.is_stale():
            self.model_ready()
        for watch in self._watches.values():
            watch.before_forward()

    def after_backward(self) -> None:
        for watch in self._watches.values():
            watch.backward_ended()

    def _cut(self) -> None:
        if cut_and_tell(self.host.model, self._told):
            self._tree = None

    def _on_assignment(self, holder: nn.Module, name: str, value: nn.Module | None) -> nn.Module | None:
        """Runs before any module in the process takes a child. Returns what to register in its place."""
        # A module with no children can close a cycle only by holding itself.
        if value is None or not (value is holder or value._modules):
            return None
        previous = holder._modules.get(name)
        holder._modules[name] = value
        if not find_cycle(value):
            return None
        self._cut()
        if name in holder._modules:
            # Another link was cut, or a container now has a Reference here, which indexing would see through.
            return holder._modules.get(name)
        # This link was cut, but torch insists on registering something. The previous child is best, because
        # the checkpoint's keys then stay those of a freshly built model.
        if previous is not None:
            return previous
        placeholder = nn.Module()
        self._placeholders.append(_Placeholder(holder, name, placeholder))
        return placeholder

    def _drop_placeholders(self) -> None:
        for holder, name, placeholder in self._placeholders:
            if holder._modules.get(name) is placeholder:
                del holder._modules[name]
        self._placeholders.clear()
