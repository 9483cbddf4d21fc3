"""Lets a redo clear a gradient whose values a failure has lost, and stops one that would use them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_leaves

from keepstep._errors import OutOfMemoryError
from keepstep._report import in_units
from keepstep._step.state.model.weights import COPIED_BYTES

PROBLEM = (
    "it uses gradients of earlier batches that the failed attempt has changed, and of which there is no "
    f"copy. keepstep copies up to {in_units(COPIED_BYTES)} of dense gradients on each rank, before backward "
    "adds to them."
)

# These are the calls that `zero_grad` and its hand-written forms make.
_CLEARING = ("zero_", "_foreach_zero_")
_ALIASING = ("data", "detach", "detach_", "requires_grad_")
_DESCRIBING = ("device", "dtype", "grad_fn", "is_sparse", "requires_grad", "shape")


def _refuse() -> NoReturn:
    raise OutOfMemoryError(f"Cannot redo the step: {PROBLEM}")


def _is_lost(value: object) -> bool:
    return hasattr(type(value), "is_lost_gradient")


@functools.cache
def _lost_kind_of(kind: type[Tensor]) -> type[Tensor]:
    members = {"__slots__": (), "is_lost_gradient": True, "__torch_function__": classmethod(_on_call)}
    return type("LostGradient", (kind,), members)


def _make_ordinary(gradient: Tensor) -> None:
    gradient.__class__ = type(gradient).__bases__[0]


def _on_call(
    cls: type, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
) -> object:
    name = function.__name__
    if name == "__get__":
        # An attribute is being read, and this is its descriptor's method.
        name = function.__self__.__name__  # type: ignore[attr-defined]
    if name in _ALIASING:
        return args[0]
    if name not in (*_CLEARING, *_DESCRIBING):
        _refuse()
    lost = [each for each in tree_leaves(args) if _is_lost(each)]
    for gradient in lost:
        _make_ordinary(gradient)
    result = function(*args, **(kwargs or {}))
    if name in _DESCRIBING:
        args[0].__class__ = cls
    return result


@contextmanager
def guarding(parameters: Sequence[Tensor]) -> Iterator[None]:
    """While it lasts, their present gradients raise in any use but being cleared."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.__class__ = _lost_kind_of(type(parameter.grad))
    try:
        yield
    finally:
        for parameter in parameters:
            if parameter.grad is not None and _is_lost(parameter.grad):
                _make_ordinary(parameter.grad)


def refuse_if_left(parameters: Sequence[Tensor]) -> None:
    """Precedes a use that no tensor can notice, such as autograd's adding to it."""
    if any(_is_lost(parameter.grad) for parameter in parameters):
        _refuse()
