"""Points the links that FSDP1 has missed at its wrappers.

FSDP1 swaps a registered child for a wrapper, at only one of the places that hold it. Any other link, such as
a loss's, still leads to the bare module, whose weights are sharded while the wrapper is not running.
"""

from contextlib import ExitStack

from torch import nn

from keepstep._cycles import Reference
from keepstep._engines import FSDP1
from keepstep._patching import ModuleHook, after_forward, before_forward, replaced
from keepstep._tree import ModuleTree, children, unwrapped


class FSDP1Links:
    """The links that have been redirected. Closing `cleanup` points them back at what they held."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._routed: set[tuple[nn.Module, str]] = set()

    def route(self, tree: ModuleTree) -> None:
        """Redirects the links that are new since the last call."""
        wrappers = {unwrapped(module): module for module in tree.modules if FSDP1.is_unit(module)}
        if not wrappers:
            return
        for holder in tree.modules:
            if unwrapped(holder) is not holder:
                continue
            bare_children = [(name, child) for name, child in children(holder) if child in wrappers]
            for name, value in [*vars(holder).items(), *bare_children]:
                if not isinstance(value, nn.Module) or (holder, name) in self._routed:
                    continue
                # A private attribute may be an engine's own note of the bare module.
                if name.startswith("_") and not isinstance(holder, Reference):
                    continue
                wrapper = wrappers.get(unwrapped(value))
                if wrapper is not None:
                    self._route(holder, name, wrapper)

    def _route(self, holder: nn.Module, name: str, wrapper: nn.Module) -> None:
        """Points `holder.name` at the wrapper, except in the wrapper's forward, which cannot be reentered."""
        attributes = vars(holder)
        if name not in attributes:
            # An instance attribute shadows the registered child, and leaves the state dict as it is.
            self._cleanup.enter_context(replaced(holder, name, holder._modules[name]))
        bare = unwrapped(wrapper)

        def point_at(target: object) -> None:
            # If the user has since put another module there, that one stays.
            current = attributes.get(name)
            if isinstance(current, nn.Module) and unwrapped(current) is bare:
                attributes[name] = target

        self._routed.add((holder, name))
        self._cleanup.callback(point_at, attributes[name])
        self._cleanup.enter_context(before_forward(wrapper, ModuleHook(lambda *_: point_at(wrapper.module))))
        self._cleanup.enter_context(after_forward(wrapper, ModuleHook(lambda *_: point_at(wrapper))))
        point_at(wrapper)
