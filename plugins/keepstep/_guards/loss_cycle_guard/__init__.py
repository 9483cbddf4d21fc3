"""LossCycleGuard: cuts cycles as they form, and sees that losses go through the engine's wrapper."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from keepstep._config import Origin
from keepstep._cycles import Link, Reference, cut_aliases, cut_cycles, find_cycle
from keepstep._engines import DDP, FSDP1
from keepstep._guards.base import Guard
from keepstep._guards.loss_cycle_guard.bypass import BypassWatch
from keepstep._patching import EagerHook, ModuleHook, after_forward, before_forward, replaced
from keepstep._report import say
from keepstep._tree import ModuleTree, children, unwrapped


def cut_and_tell(model: nn.Module, told: set[str]) -> list[Link]:
    links = cut_cycles(model)
    for link in links:
        if link.path not in told:
            told.add(link.path)
            say(
                f"LossCycleGuard: {link.path} leads back to the {type(unwrapped(link.target)).__name__} "
                "that contains it. It still works, but is no longer a submodule."
            )
    return links


class LossCycleGuard(Guard):
    def set_up(self) -> None:
        self._told: set[str] = set()
        self._placeholders: list[tuple[nn.Module, str, nn.Module]] = []
        self._watches: dict[nn.Module, BypassWatch] = {}
        self._routed: set[tuple[nn.Module, str]] = set()
        self._tree: ModuleTree | None = None
        self._cut()
        # Trainers walk the tree at times when no callback runs, so a cycle must never exist at all.
        self.cleanup.enter_context(register_module_module_registration_hook(EagerHook(self._on_assignment)))
        self.cleanup.callback(self._drop_placeholders)

    def model_ready(self) -> None:
        self._cut()
        self._drop_placeholders()
        self._tree = tree = ModuleTree(self.host.wrapped())
        for ddp in (each for each in tree.modules if DDP.is_unit(each) and each not in self._watches):
            self._watches[ddp] = BypassWatch(ddp, tree, self.origin is Origin.INSTALLED, self.cleanup)
        self._route_through_fsdp(tree)

    def before_forward(self) -> None:
        if self._tree is None or self._tree.root is not self.host.wrapped() or self._tree.is_stale():
            self.model_ready()
        for watch in self._watches.values():
            watch.before_forward()

    def after_backward(self) -> None:
        for watch in self._watches.values():
            watch.backward_ended()

    def before_sharding_children(self) -> None:
        for link in cut_aliases(self.host.model):
            say(f"LossCycleGuard: {link.path} still works, but is no longer a submodule: it is sharded once.")

    def _cut(self) -> None:
        if cut_and_tell(self.host.model, self._told):
            self._tree = None

    def _on_assignment(self, holder: nn.Module, name: str, value: nn.Module | None) -> nn.Module | None:
        """Runs before any module in the process takes a child. Returns what to register in its place."""
        if value is None or not (value is holder or value._modules):
            return None
        previous = holder._modules.get(name)
        holder._modules[name] = value
        if not find_cycle(value):
            return None
        self._cut()
        if name in holder._modules:
            return holder._modules.get(name)  # unlike indexing, gives a container's Reference
        # Keeping the previous child keeps the checkpoint's keys those of a freshly built model.
        if previous is None:
            previous = nn.Module()  # torch insists on registering something
            self._placeholders.append((holder, name, previous))
        return previous

    def _drop_placeholders(self) -> None:
        for holder, name, placeholder in self._placeholders:
            if holder._modules.get(name) is placeholder:
                del holder._modules[name]
        self._placeholders.clear()

    def _route_through_fsdp(self, tree: ModuleTree) -> None:
        """FSDP1 swaps registered children for wrappers, and misses the other links to them."""
        wrappers = {unwrapped(m): m for m in tree.modules if FSDP1.is_unit(m)}
        for holder in tree.modules if wrappers else ():
            if unwrapped(holder) is not holder:
                continue
            aliases = [(name, child) for name, child in children(holder) if child in wrappers]
            for name, value in [*vars(holder).items(), *aliases]:
                if isinstance(value, nn.Module) and (holder, name) not in self._routed:
                    wrapper = wrappers.get(unwrapped(value))
                    if wrapper is not None and (isinstance(holder, Reference) or not name.startswith("_")):
                        self._route(holder, name, wrapper)

    def _route(self, holder: nn.Module, name: str, wrapper: Any) -> None:
        """Outside its forward, only the wrapper has the weights. Inside, it cannot be entered again."""
        attributes = vars(holder)
        if name not in attributes:  # FSDP wraps a module at only one of the places that hold it
            self.cleanup.enter_context(replaced(holder, name, holder._modules[name]))
        original, bare = attributes[name], unwrapped(wrapper)

        def point_at(target: nn.Module) -> None:
            current = attributes.get(name)
            if isinstance(current, nn.Module) and unwrapped(current) is bare:
                attributes[name] = target

        entering = ModuleHook(lambda *_: point_at(wrapper.module))
        leaving = ModuleHook(lambda *_: point_at(wrapper))
        self._routed.add((holder, name))
        self.cleanup.callback(point_at, original)
        self.cleanup.enter_context(before_forward(wrapper, entering))
        self.cleanup.enter_context(after_forward(wrapper, leaving))
        point_at(wrapper)
