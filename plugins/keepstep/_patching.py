"""Reversible changes to other people's objects."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import torch

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_ABSENT = object()
# For each replaced attribute, its original value and then the replacements, newest last.
_layers: dict[tuple[int, str], dict[object, object]] = {}


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute of an instance, class or module. Replacements may end in any order."""
    key, token = (id(owner), name), object()
    layers = _layers.setdefault(key, {None: vars(owner).get(name, _ABSENT)})
    layers[token] = value
    _put(owner, name, value)
    try:
        yield
    finally:
        del layers[token]
        _put(owner, name, next(reversed(layers.values())))
        if len(layers) == 1:
            del _layers[key]


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Makes `owner.name(...)` call `wrapper(original, ...)`."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))


def _put(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type) and value is _ABSENT:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value  # past `nn.Module.__setattr__`, which would register it


class ModuleHook:
    """A hook that does nothing in a copy of its module.

    Users deep-copy and pickle models in the middle of a run. The copy must not drag a guard along,
    and must load where keepstep is not installed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at NOTSET takes any arguments, is never enabled and returns None.
        return functools.partial, (logging.log, logging.NOTSET, "")


def never_compiled(function: FunctionT) -> FunctionT:
    """Keeps `torch.compile` out of a function that C++ calls, at no cost per call."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return cast(FunctionT, torch.compiler.disable(function))
    return function
