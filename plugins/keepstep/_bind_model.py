"""Points a loss that calls its own model at that model's wrapper.

Such a loss is built before DDP wraps the model, so it would go around the wrapper, and its gradients would
never be averaged over the ranks.
"""

from typing import Any, TypeVar

from torch import nn

from keepstep._cycles import CONTAINERS, break_cycles, inner_model, put_reference
from keepstep._errors import ConfigurationError
from keepstep._tree import children

LossT = TypeVar("LossT")

# sentence-transformers' losses call these on their model, and DDP does not pass attributes on.
_LENT_TO_WRAPPER = ("preprocess", "get_embedding_dimension")


def bind_model(loss: LossT, wrapped: nn.Module) -> LossT:
    """Makes `loss`, and the losses inside it, call `wrapped` wherever they hold the model that it wraps.

    The loss keeps its parameters and `state_dict()` keys, and no cycle arises. Returns `loss`.
    """
    if not isinstance(wrapped, nn.Module):
        kind = type(wrapped).__name__
        raise ConfigurationError(f"bind_model(loss, wrapped) takes the wrapped model second, not a {kind}.")
    bare = _bare_model(wrapped)
    if not _rebind(loss, wrapped, bare, seen=set()):
        raise ConfigurationError(
            f"{type(loss).__name__} does not hold the {type(bare).__name__} that this "
            f"{type(wrapped).__name__} wraps. Build the loss from the same model object that you wrap."
        )
    break_cycles(wrapped)
    for name in _LENT_TO_WRAPPER:
        if hasattr(bare, name) and not hasattr(wrapped, name):
            vars(wrapped)[name] = getattr(bare, name)
    return loss


def _bare_model(module: nn.Module) -> nn.Module:
    """Returns the model beneath all wrappers. It ends even if the wrappers hold each other."""
    layers = [module]
    inner = inner_model(module)
    while inner is not None and inner not in layers:
        layers.append(inner)
        inner = inner_model(inner)
    return layers[-1]


def _rebind(holder: object, wrapped: nn.Module, bare: nn.Module, seen: set[int]) -> bool:
    """Puts `wrapped` wherever `holder` or its contents hold the model, and tells whether any of them did."""
    if id(holder) in seen:
        return False
    if isinstance(holder, nn.Module) and _bare_model(holder) is bare:
        return False
    seen.add(id(holder))
    found = False
    for key, value in _contents(holder).items():
        if isinstance(value, nn.Module) and _bare_model(value) is bare:
            _replace(holder, key, value, wrapped)
            found = True
        elif isinstance(value, nn.Module | dict | list | tuple):
            found |= _rebind(value, wrapped, bare, seen)
    return found


def _contents(holder: object) -> dict[object, object]:
    """Returns a collection's items, or an object's attributes, among which are a module's children."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    contents: dict[object, object] = {}
    if isinstance(holder, nn.Module):
        contents.update(children(holder))
    contents.update(getattr(holder, "__dict__", {}))
    contents.pop("_modules", None)
    return contents


def _replace(holder: object, key: Any, model: nn.Module, wrapped: nn.Module) -> None:
    if isinstance(holder, tuple):
        raise ConfigurationError("The loss holds its model in a tuple, which cannot change. Use a list.")
    if isinstance(holder, CONTAINERS):
        reference = put_reference(holder, str(key), wrapped)
        # The Reference takes the model's contents, so that the container's state dict keeps its keys.
        reference._modules.update(children(model))
        reference._parameters.update(model._parameters)
        reference._buffers.update(model._buffers)
    elif isinstance(holder, dict | list):
        holder[key] = wrapped
    else:
        # On a module, this shadows the registered child and leaves it in the state dict.
        vars(holder)[key] = wrapped
