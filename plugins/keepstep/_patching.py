"""Reversible patches and hooks on other people's objects, and checks of their private names.

Every patch and hook is a context manager, which a guard enters on an ExitStack. Closing that stack leaves the
user's model and trainer as they were. There are three ways to patch, each built on the one before:

    replaced(owner, "name", value)        # owner.name is value
    overridden(owner, "name", function)   # owner.name(x) calls function(x)
    wrapped(owner, "name", wrapper)       # owner.name(x) calls wrapper(original, x)

Use one of the last two for a method of an object that the user may copy or pickle, such as a module.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import nn

from keepstep._errors import UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")

# This stands for an attribute that the owner does not have itself, as with a method of its class.
_ABSENT = object()
# Each attribute that is patched now has an entry, under its owner's id and its name. The entry holds the
# original value and then the replacements, newest last.
_layers: dict[tuple[int, str], dict[object, object]] = {}


def require(owner: object, names: str) -> None:
    """Raises UnsupportedError unless `owner` has each of `names`, which are separated by spaces.

    Call it at start-up for every private name of another library, so that no guard finds one missing in the
    middle of a failure.
    """
    # The class is asked first, because asking the instance would run a property.
    missing = [name for name in names.split() if not (hasattr(type(owner), name) or hasattr(owner, name))]
    if missing:
        raise _unsupported(owner, missing)


def require_used(owner: object, names: str) -> None:
    """Like `require`, for attributes that do not exist yet because they are set later.

    It checks that the code of the module uses each name. `owner` is that module, or a class, function or
    instance from it.
    """
    module_name = getattr(owner, "__module__", None)
    if module_name is None:
        module_name = vars(owner)["__name__"]
    used = _names_used_by(module_name)
    missing = [name for name in names.split() if name not in used]
    if missing:
        raise _unsupported(sys.modules[module_name], missing)


def _unsupported(owner: object, missing: Sequence[str]) -> UnsupportedError:
    label = getattr(owner, "__name__", type(owner).__name__)
    return UnsupportedError(
        f"{label} has no {', '.join(missing)} in this version. "
        "`python -m keepstep check` lists the tested versions."
    )


@functools.cache
def _names_used_by(module_name: str) -> set[str]:
    """Returns the attributes and globals that a module's bytecode names, in nested functions too."""
    module = sys.modules[module_name]
    pending = [vars(module)["__loader__"].get_code(module.__name__)]
    names: set[str] = set()
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of an instance, class or module, and puts back what was there on exit.

    Several guards may replace the same attribute, and may end in any order. The newest replacement that has
    not ended is the one in force. An attribute that was only inherited is deleted at the end, so that the
    owner inherits it again.
    """
    key = (id(owner), name)
    layers = _layers.setdefault(key, {None: vars(owner).get(name, _ABSENT)})
    token = object()
    layers[token] = value
    _put(owner, name, value)
    try:
        yield
    finally:
        del layers[token]
        _put(owner, name, next(reversed(layers.values())))
        if len(layers) == 1:
            del _layers[key]


def _put(owner: object, name: str, value: object) -> None:
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        # `nn.Module.__setattr__` would register a module or a parameter, and so change the state dict.
        vars(owner)[name] = value


class _Override(functools.partial[object]):
    """The callable that stands in a method's place. Being a `partial`, it adds no frame to the stack."""

    # `inspect.signature` looks under this name, so trainers still see the original's parameters.
    __wrapped__: Callable[..., object]

    def __get__(self, instance: object, owner: object = None) -> Callable[..., object]:
        """Binds like a function, so that an override on a class is given `self`."""
        if instance is None:
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        """Gives a copy or a pickle of the owner the original method, and nothing of keepstep."""
        return operator.getitem, ([self.__wrapped__], 0)


def overridden(
    owner: object, name: str, function: Callable[..., object], *first: object
) -> AbstractContextManager[None]:
    """Makes `owner.name(...)` call `function(*first, ...)`."""
    override = _Override(function, *first)
    override.__wrapped__ = getattr(owner, name)
    return replaced(owner, name, override)


class Wrapper(Protocol):
    """Takes the original function, and then whatever that takes. A name in a string cannot say more."""

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object: ...


def wrapped(owner: object, name: str, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Makes `owner.name(...)` call `wrapper(original, ...)`.

    `original` is what the attribute was when `wrapped` was called, so wrappers nest with the newest outside.
    On an instance it is a bound method. On a class it is a function, and the instance is the next argument.
    """
    return overridden(owner, name, wrapper, getattr(owner, name))


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps `torch.compile` from compiling a function as a frame of its own.

    It would do that to a hook or a kernel that is called while compiled code runs. Where torch allows it, the
    function's code is marked, which costs nothing per call. `torch.compiler.disable` costs a wrapper.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        disabled: Callable[P, T] = torch.compiler.disable(function)
        return disabled
    return function


class ModuleHook:
    """A hook of keepstep's on a user's module. It runs under `torch.compile` too.

    Its type is what tells it from the user's own hooks, and so hides it from copies and from TorchScript.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    @never_compiled
    def __call__(self, *args: object) -> Any:
        return self._function(*args)


class EagerHook(ModuleHook):
    """A hook that `torch.compile` traces as nothing. It breaks no graph, and does not run in one."""

    @never_compiled
    def __call__(self, *args: object) -> Any:
        if torch.compiler.is_compiling():
            return None
        return self._function(*args)


@contextmanager
def before_forward(module: nn.Module, hook: ModuleHook) -> Iterator[None]:
    """Calls `hook(module, args)` before each forward of the module."""
    with module.register_forward_pre_hook(hook), _hidden_in(module._forward_pre_hooks):
        yield


@contextmanager
def after_forward(module: nn.Module, hook: ModuleHook) -> Iterator[None]:
    """Calls `hook(module, args, output)` after each forward of the module, also after one that raises."""
    with module.register_forward_hook(hook, always_call=True), _hidden_in(module._forward_hooks):
        yield


def watch_calls(hooks: ExitStack, modules: Iterable[nn.Module], notice: Callable[..., None]) -> None:
    """Calls `notice(module, args)` before each eager forward of these modules, until `hooks` is closed.

    Scripted modules are left out, because they take no hooks.
    """
    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            hooks.enter_context(before_forward(module, EagerHook(notice)))


@contextmanager
def _hidden_in(hooks: Mapping[int, object]) -> Iterator[None]:
    """Hides each ModuleHook in a module's dict of hooks from everything but the module's call.

    Users copy, pickle and script models in the middle of a run, and must get them without our hooks. A call
    reads `items()`, which is left alone. TorchScript reads `values()`, and would try to compile each hook.
    """

    def users_hooks() -> dict[int, object]:
        return {key: hook for key, hook in hooks.items() if not isinstance(hook, ModuleHook)}

    def values() -> Iterable[object]:
        return users_hooks().values()

    def reduce(protocol: int) -> tuple[object, ...]:
        return OrderedDict, (), None, None, iter(users_hooks().items())

    with replaced(hooks, "values", values), replaced(hooks, "__reduce_ex__", reduce):
        yield
