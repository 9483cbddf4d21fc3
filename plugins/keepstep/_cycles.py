"""Takes cycles out of a module tree, and points losses at the wrapped model."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from keepstep._errors import ConfigurationError
from keepstep._tree import children, join, wrapped_by

ModuleT = TypeVar("ModuleT", bound=nn.Module)
LossT = TypeVar("LossT")

_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.Sequential)
_LOSS_NAME = re.compile("loss|criteri|objective", re.IGNORECASE)
# sentence-transformers' losses call these on their model, and DDP does not pass attributes on.
_LENT_TO_WRAPPER = ("preprocess", "get_embedding_dimension")


class Reference(nn.Module):
    """Stands for a module in a container, which has no place for an unregistered item."""

    def __init__(self, target: nn.Module) -> None:
        super().__init__()
        vars(self)["referent"] = target

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.referent(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Engines probe each module for their own marks, which must not come from the referent.
        if name.startswith(("_", "ds_")) or "referent" not in vars(self):
            raise AttributeError(name)
        return getattr(self.referent, name)


class _Items(dict[str, nn.Module]):
    """A container's children. Indexing and iterating give the real module; torch's walks use `items()`."""

    def __getitem__(self, name: str) -> nn.Module:
        item = super().__getitem__(name)
        return item.referent if isinstance(item, Reference) else item

    def values(self) -> Any:
        return [self[name] for name in self]

    def resolved(self) -> list[tuple[str, nn.Module]]:
        return [(name, self[name]) for name in self]

    def copy(self) -> "_Items":
        return _Items(self.items())


def _refer(container: nn.Module, name: str, target: nn.Module) -> Reference:
    items = vars(container)["_modules"] = _Items(children(container))
    reference = items[name] = Reference(target)
    if isinstance(container, nn.ModuleDict):
        vars(container)["items"] = items.resolved
    return reference


class Link(NamedTuple):
    """`holder.name` is `target`. `path` is how the user would write that."""

    holder: nn.Module
    name: str
    target: nn.Module
    path: str

    def cut(self) -> None:
        """Keeps the link usable, but out of sight of `to()`, `train()` and `state_dict()`."""
        if isinstance(self.holder, _CONTAINERS):
            _refer(self.holder, self.name, self.target)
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
    cut = []
    while cycle := find_cycle(root):
        # A wrapper must keep what it wraps, so the link to cut is the one that leads to the wrapper.
        link = next(
            (each for each in reversed(cycle) if _inner_model(each.holder) is not each.target), cycle[-1]
        )
        link.cut()
        cut.append(link)
    return cut


def cut_aliases(root: nn.Module) -> list[Link]:
    """Cuts the links from losses to weights that the model also reaches with no loss on the way."""
    owned, losses, pending = {root}, [], list(_links(root, ""))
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
        for link in _links(outer.target, outer.path) if outer.target not in owned else ():
            if link.target not in owned:
                losses.append(link)
            elif next(link.target.parameters(), None) is not None:
                link.cut()
                cut.append(link)
    return cut


def find_cycle(root: nn.Module) -> list[Link]:
    """The links of one cycle, in order from its module nearest the root. Empty if there is none."""
    trail: list[Link] = []
    depth = {root: 0}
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
    return bool(_LOSS_NAME.search(f"{link.name} {type(link.target).__name__}"))


def _links(holder: nn.Module, path: str) -> Iterator[Link]:
    """Losses come last: where a model and a loss hold each other, the model is the owner."""
    inner, found = wrapped_by(holder), children(holder)
    links = [Link(holder, name, child, path if child is inner else join(path, name)) for name, child in found]
    return iter(sorted(links, key=is_loss))


def _inner_model(module: nn.Module) -> nn.Module | None:
    """Like `wrapped_by`, but also sees through the two shells that PEFT puts around a model."""
    shells = {kind.__name__ for kind in type(module).__mro__}
    if "PeftModel" in shells:
        return module._modules.get("base_model")
    return module._modules.get("model") if "BaseTuner" in shells else wrapped_by(module)


def _layers(module: nn.Module) -> list[nn.Module]:
    """A wrapper, what it wraps, and so on down to the bare model."""
    layers = [module]
    while (inner := _inner_model(layers[-1])) is not None and inner not in layers:
        layers.append(inner)
    return layers


def bind_model(loss: LossT, wrapped: nn.Module) -> LossT:
    """Makes `loss`, and the losses inside it, call `wrapped` wherever they hold the model that it wraps.

    The loss keeps its parameters and `state_dict()` keys, and no cycle arises. Returns `loss`.
    """
    if not isinstance(wrapped, nn.Module):
        kind = type(wrapped).__name__
        raise ConfigurationError(f"bind_model(loss, wrapped) takes the wrapped model second, not a {kind}.")
    layers = _layers(wrapped)
    if not _rebind(loss, wrapped, layers[-1], set()):
        raise ConfigurationError(
            f"{type(loss).__name__} does not hold the {type(layers[-1]).__name__} that this "
            f"{type(wrapped).__name__} wraps. Build the loss from the same model object that you wrap."
        )
    break_cycles(wrapped)
    for name in _LENT_TO_WRAPPER:
        if hasattr(layers[-1], name) and not hasattr(wrapped, name):
            vars(wrapped)[name] = getattr(layers[-1], name)
    return loss


def _rebind(holder: object, wrapped: nn.Module, bare: nn.Module, seen: set[int]) -> bool:
    def is_model(value: object) -> bool:
        return isinstance(value, nn.Module) and _layers(value)[-1] is bare

    if id(holder) in seen or is_model(holder):
        return False
    seen.add(id(holder))
    slots: Any
    if isinstance(holder, dict | list | tuple):
        slots, items = holder, dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))
    else:
        slots = getattr(holder, "__dict__", {})
        registered = children(holder) if isinstance(holder, nn.Module) else []
        items = dict(registered) | {key: value for key, value in slots.items() if key != "_modules"}
    found = False
    for key, value in items.items():
        if not is_model(value):
            if isinstance(value, nn.Module | dict | list | tuple):
                found |= _rebind(value, wrapped, bare, seen)
            continue
        found = True
        if isinstance(holder, tuple):
            raise ConfigurationError("The loss holds its model in a tuple, which cannot change. Use a list.")
        if isinstance(holder, _CONTAINERS):
            reference = _refer(holder, str(key), wrapped)
            reference._modules.update(children(value))  # so that the container keeps its keys
            reference._parameters.update(value._parameters)
            reference._buffers.update(value._buffers)
        else:
            slots[key] = wrapped  # on a module, this shadows the registered child and leaves it in place
    return found
