"""Takes apart what a `compute_loss` returns, and puts the result of the whole batch into the same form."""

from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor

from keepstep import ConfigurationError
from keepstep._session import fields, mapped, rebuilt, with_leaves

_FORMS = (
    "It must return the loss, a tuple that begins with it such as (loss, outputs), or a mapping with the key "
    "'loss'."
)


class Returned(NamedTuple):
    """What one call has returned."""

    loss: Tensor | None
    # These are the other items, detached, by their place or key. It is None if the loss came alone.
    outputs: dict[object, object] | None = None

    @classmethod
    def of(cls, value: object) -> "Returned":
        if value is None or isinstance(value, Tensor):
            return cls(_checked(value, "a"))
        items = dict(fields(value) or {})
        key = _key_of_loss(value)
        if key not in items:
            raise ConfigurationError(f"compute_loss has returned {_described(value)}. {_FORMS}")
        loss = _checked(items.pop(key), f"a {type(value).__name__} whose item {key!r} is a")
        return cls(loss, mapped(items, Tensor.detach))

    def without_objects(self) -> "Returned":
        """An object such as a model's cache cannot be joined with those of a batch's other parts."""
        return self._replace(outputs=with_leaves(self.outputs, _unless_object))


def _unless_object(value: object) -> object:
    if isinstance(value, Tensor | Number | str | bytes) or type(value).__module__ == "numpy":
        return value
    return None


class Form:
    """The container that a `compute_loss` has returned, without its contents."""

    def __init__(self, value: object) -> None:
        self._key = _key_of_loss(value)
        self._keys = list(fields(value) or ())
        # A model's output class must stay a valid one, so its tensors give way to others that hold nothing.
        self._empty = rebuilt(value, dict.fromkeys(self._keys, Tensor()))

    def filled(self, loss: Tensor | None, outputs: Mapping[object, object] | None) -> Any:
        items = {self._key: loss, **(outputs or {})}
        return rebuilt(self._empty, {key: items.get(key) for key in self._keys})


def _key_of_loss(value: object) -> object:
    if isinstance(value, tuple | list):
        return 0
    return "loss"


def _checked(loss: object, article: str) -> Tensor | None:
    if loss is None:
        return None
    if not isinstance(loss, Tensor):
        raise ConfigurationError(f"compute_loss has returned {article} {type(loss).__name__}. {_FORMS}")
    if loss.numel() != 1:
        raise ConfigurationError(
            f"compute_loss has returned {article} tensor of shape {tuple(loss.shape)}, and a loss is one "
            f"number. {_FORMS}"
        )
    return loss


def _described(value: object) -> str:
    description = f"a {type(value).__name__} with no loss"
    if isinstance(value, Mapping):
        return f"{description} among its keys {list(value)}"
    return description
