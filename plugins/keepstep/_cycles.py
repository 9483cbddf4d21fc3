"""Takes cycles out of a module tree.

A loss that holds its model, and is an attribute of that model, makes `to()`, `train()` and `state_dict()`
recurse without end. To *cut* such a link is to keep it working as an attribute, but not as a submodule.

A pickled model may hold `Reference` and `_Items`, so they must keep their names and their module.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from keepstep._errors import ConfigurationError
from keepstep._tree import children, join, wrapped_by

ModuleT = TypeVar("ModuleT", bound=nn.Module)

CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.Sequential)
_LOSS_NAME = re.compile("loss|criteri|objective", re.IGNORECASE)


class Reference(nn.Module):
    """Stands for a module in a container, which has no place for an unregistered item."""

    def __init__(self, target: nn.Module) -> None:
        super().__init__()
        vars(self)["referent"] = target

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.referent(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Engines look on each module for their own marks, which must not come from the referent.
        if name.startswith(("_", "ds_")) or "referent" not in vars(self):
            raise AttributeError(name)
        return getattr(self.referent, name)


class _Items(dict[str, nn.Module]):
    """The children of a container that holds a Reference.

    The user indexes and iterates, and gets the real module. Torch's walks call `items()`, and get the
    Reference, in which they find nothing more.
    """

    def __getitem__(self, name: str) -> nn.Module:
        item = super().__getitem__(name)
        if isinstance(item, Reference):
            referent: nn.Module = item.referent
            return referent
        return item

    def values(self) -> Any:
        return [self[name] for name in self]

    def resolved(self) -> list[tuple[str, nn.Module]]:
        return [(name, self[name]) for name in self]

    def copy(self) -> "_Items":
        return _Items(self.items())


def put_reference(container: nn.Module, name: str, target: nn.Module) -> Reference:
    """Replaces the container's item `name` by a Reference to `target`."""
    reference = Reference(target)
    items = _Items(children(container))
    items[name] = reference
    vars(container)["_modules"] = items
    if isinstance(container, nn.ModuleDict):
        # The user's `items()` on a ModuleDict would otherwise be the one that torch's walks call.
        vars(container)["items"] = items.resolved
    return reference


class Link(NamedTuple):
    """Says that `holder.name` is `target`. `path` is how the user would write that from the root."""

    holder: nn.Module
    name: str
    target: nn.Module
    path: str

    def cut(self) -> None:
        """Keeps the link usable, but out of sight of `to()`, `train()` and `state_dict()`."""
        if isinstance(self.holder, CONTAINERS):
            put_reference(self.holder, self.name, self.target)
        else:
            del self.holder._modules[self.name]
            vars(self.holder)[self.name] = self.target


def break_cycles(model: ModuleT) -> ModuleT:
    """Makes each link from a submodule back to a module that contains it a plain attribute.

    `loss.model` still works, and adds no keys to `state_dict()`. Returns `model`, changed in place.
    """
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"break_cycles takes a torch.nn.Module, not a {type(model).__name__}.")
    cut_cycles(model)
    return model


def cut_cycles(root: nn.Module) -> list[Link]:
    """Cuts one link of each cycle, and returns those links."""
    cut = []
    while cycle := find_cycle(root):
        link = _link_to_cut(cycle)
        link.cut()
        cut.append(link)
    return cut


def _link_to_cut(cycle: list[Link]) -> Link:
    """Chooses the last link of a cycle, but none from a wrapper to its model: the wrapper needs that one."""
    for link in reversed(cycle):
        if inner_model(link.holder) is not link.target:
            return link
    return cycle[-1]


def cut_aliases(root: nn.Module) -> list[Link]:
    """Cuts the links from losses to weights that the model also reaches with no loss on the way.

    Such a link makes no cycle, but an engine that shards each child of the root would shard them twice.
    """
    # First comes all that the model owns, which is what can be reached without passing through a loss.
    owned = {root}
    losses = []
    pending = list(_links(root, ""))
    while pending:
        link = pending.pop()
        if is_loss(link):
            losses.append(link)
        elif link.target not in owned:
            owned.add(link.target)
            pending += _links(link.target, link.path)

    cut = []
    while losses:
        outer = losses.pop()
        if outer.target in owned:
            continue
        for link in _links(outer.target, outer.path):
            if link.target not in owned:
                losses.append(link)
            elif next(link.target.parameters(), None) is not None:
                link.cut()
                cut.append(link)
    return cut


def find_cycle(root: nn.Module) -> list[Link]:
    """Returns the links of one cycle, in order from its module nearest the root, or none if there is none.

    The search goes depth first, with a stack of its own, so a deep model does not exhaust Python's.
    """
    trail: list[Link] = []
    depth = {root: 0}
    # These modules have been searched to the end, and lead to no cycle.
    cleared: set[nn.Module] = set()
    pending = [_links(root, "")]
    while pending:
        link = next(pending[-1], None)
        if link is None:
            pending.pop()
            if trail:
                cleared.add(trail.pop().target)
        elif link.target not in cleared:
            trail.append(link)
            if link.target in depth:
                return trail[depth[link.target] :]
            depth[link.target] = len(trail)
            pending.append(_links(link.target, link.path))
    return []


def is_loss(link: Link) -> bool:
    """Goes by the name of the attribute and of its class, because torch has no base class for all losses."""
    return bool(_LOSS_NAME.search(f"{link.name} {type(link.target).__name__}"))


def _links(holder: nn.Module, path: str) -> Iterator[Link]:
    """Gives the losses last, so that where a model and a loss hold each other, the model is the owner."""
    inner = wrapped_by(holder)
    links = []
    for name, child in children(holder):
        if child is inner:
            links.append(Link(holder, name, child, path))
        else:
            links.append(Link(holder, name, child, join(path, name)))
    return iter(sorted(links, key=is_loss))


def inner_model(module: nn.Module) -> nn.Module | None:
    """Does what `wrapped_by` does, and also sees through the two shells that PEFT puts around a model."""
    class_names = {base.__name__ for base in type(module).__mro__}
    if "PeftModel" in class_names:
        return module._modules.get("base_model")
    if "BaseTuner" in class_names:
        return module._modules.get("model")
    return wrapped_by(module)
