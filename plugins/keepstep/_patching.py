"""Reversible patches and hooks on other people's objects, and probes of their private names."""

import functools
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import nn

from keepstep._errors import UnsupportedError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_ABSENT = object()
# For each replaced attribute, its original value and then the replacements, newest last.
_layers: dict[tuple[int, str], dict[object, object]] = {}


def require(owner: Any, names: str, has: Callable[[str], bool] | None = None) -> None:
    """Probes private names at start-up, so that no guard finds one missing in the middle of a failure."""
    has = has or (lambda name: hasattr(type(owner), name) or hasattr(owner, name))  # runs no property
    if missing := [name for name in names.split() if not has(name)]:
        kind = getattr(owner, "__name__", type(owner).__name__)
        advice = "`python -m keepstep check` lists the tested versions."
        raise UnsupportedError(f"{kind} has no {', '.join(missing)} in this version. {advice}")


def require_used(owner: Any, names: str) -> None:
    """For attributes that are set only later. Probes whether the code of the owner's module uses them."""
    module: Any = sys.modules[getattr(owner, "__module__", None) or owner.__name__]
    require(module, names, _names_used_by(module).__contains__)


@functools.cache
def _names_used_by(module: Any) -> set[str]:
    code = [module.__loader__.get_code(module.__name__)]
    for each in code:
        code += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
    return {name for each in code for name in each.co_names}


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


class _Override(functools.partial[Any]):
    """A copy or a pickle of its owner gets the original method, and nothing of keepstep."""

    __wrapped__: Callable[..., Any]  # under this name, `inspect.signature` finds it

    def __get__(self, instance: object, _: object = None) -> Any:
        """On a class it binds, as a function would."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)


def overridden(owner: object, name: str, function: Any, *first: Any) -> AbstractContextManager[None]:
    """Makes `owner.name(...)` call `function(*first, ...)`."""
    override = _Override(function, *first)
    override.__wrapped__ = getattr(owner, name)
    return replaced(owner, name, override)


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Makes `owner.name(...)` call `wrapper(original, ...)`."""
    return overridden(owner, name, wrapper, getattr(owner, name))


def _put(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type) and value is _ABSENT:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value  # past `nn.Module.__setattr__`, which would register it


def never_compiled(function: FunctionT) -> FunctionT:
    """Keeps `torch.compile` out of a function that C++ calls, at no cost per call."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return cast(FunctionT, torch.compiler.disable(function))
    return function


class ModuleHook:
    """A hook on a user's module, hidden from copies and TorchScript. It runs under `torch.compile` too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @never_compiled
    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


class EagerHook(ModuleHook):
    """A hook that `torch.compile` traces as nothing, so that it breaks no graph."""

    @never_compiled
    def __call__(self, *args: Any) -> Any:
        return None if torch.compiler.is_compiling() else self._function(*args)


@contextmanager
def before_forward(module: nn.Module, hook: ModuleHook) -> Iterator[None]:
    with module.register_forward_pre_hook(hook), _hidden_in(module._forward_pre_hooks):
        yield


def watch_calls(hooks: ExitStack, modules: Iterable[nn.Module], notice: Callable[..., None]) -> None:
    """Hooks each module that can be hooked, which a scripted one cannot."""
    for module in (module for module in modules if not isinstance(module, torch.jit.ScriptModule)):
        hooks.enter_context(before_forward(module, EagerHook(notice)))


@contextmanager
def after_forward(module: nn.Module, hook: ModuleHook) -> Iterator[None]:
    """Also after a forward that raises."""
    with module.register_forward_hook(hook, always_call=True), _hidden_in(module._forward_hooks):
        yield


@contextmanager
def _hidden_in(hooks: dict[int, Any]) -> Iterator[None]:
    """Users copy, pickle and script models in the middle of a run, and must get them without our hooks.

    A module's call reads `items()`. TorchScript reads `values()`, and would try to compile each hook.
    """

    def others() -> dict[int, Any]:
        return {key: hook for key, hook in hooks.items() if not isinstance(hook, ModuleHook)}

    with (
        replaced(hooks, "values", lambda: others().values()),
        replaced(hooks, "__reduce_ex__", lambda _: (OrderedDict, (), None, None, iter(others().items()))),
    ):
        yield
