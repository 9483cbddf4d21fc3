"""A plain loop's loss function, with what it reads from the code around it."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keepstep._containers.batch_objects import TakenApart
from keepstep._containers.batches import tensors
from keepstep._step.state.loss_function.named_values import NamedValues
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.variables import UNSET, Variable, attributes_named_by, holding, variables_of
from keepstep._tensors import is_plain


class _HostTensor(NamedTuple):
    copy: HostCopy
    device: torch.device


def _on_device(value: object) -> object:
    """A variable's earlier value. Its tensors live only as long as the pass needs them."""
    if not isinstance(value, TakenApart):
        return value
    whole = value.put_together(lambda each: each.copy.values.to(each.device, copy=True))
    value.release()
    return whole


def _values(variables: dict[str, Variable]) -> dict[str, Any]:
    return {name: _on_device(each.get()) for name, each in variables.items()}


class Closure:
    """Each call sees the outer variables that the function only reads, such as a loop's, as they are now."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        function: Any = compute
        arguments: list[Any] = []
        keywords: dict[str, Any] = {}
        while isinstance(function, functools.partial):
            arguments[:0] = function.args
            keywords = function.keywords | keywords
            function = function.func
        if isinstance(function, MethodType):
            arguments.insert(0, function.__self__)
            function = function.__func__
        self._function: Any = function
        # A decorator, such as autocast or torch.compile, hides the function that has the variables.
        inner = inspect.unwrap(function) if isinstance(function, FunctionType) else function
        self._code = inner.__code__ if isinstance(inner, FunctionType) else None
        self._is_decorated = inner is not function
        names = self._code.co_varnames if self._code else ()
        names += ("an argument",) * len(arguments)
        self._arguments = list(map(holding, names, arguments))
        self._keywords = {name: holding(name, each) for name, each in keywords.items()}
        self._names: frozenset[str] = frozenset()  # of the attributes that the code uses
        self._read: dict[Variable, Variable] = {}  # for each outer variable that it only reads, the value
        self._others: list[Variable] = []  # those that it assigns, and those of the functions that it calls
        self._cells: list[Variable] = []
        self._defaults: dict[str, Variable] = {}
        self._keyword_defaults: dict[str, Variable] = {}
        self._named: NamedValues | None = None
        if isinstance(inner, FunctionType):
            self._look_into(inner)
        else:
            self._others.append(holding("compute_loss", function))
        values = [function, *(each.get() for each in self._given())]
        self.modules = [each for each in values if isinstance(each, nn.Module)]

    def _look_into(self, function: FunctionType) -> None:
        code = function.__code__
        self._scope = function.__globals__
        direct = list(variables_of(function))
        self._cells = direct[: len(code.co_freevars)]
        names = code.co_varnames[: code.co_argcount][::-1]
        defaults = zip(names, (function.__defaults__ or ())[::-1], strict=False)
        self._defaults = {name: holding(name, each) for name, each in reversed(list(defaults))}
        self._keyword_defaults = {k: holding(k, each) for k, each in (function.__kwdefaults__ or {}).items()}
        known = self._with_helpers(function, direct)
        self._read = {each: holding(each.name, each.get()) for each in direct if not each.is_assigned}
        self._others = [each for each in known if each not in self._read]

    def _with_helpers(self, function: FunctionType, direct: list[Variable]) -> list[Variable]:
        """Adds the variables of the functions that it names from its own file, and so on."""
        self._names = attributes_named_by(function)
        known = {each.key: each for each in direct}
        pending = [each.get() for each in (*direct, *self._given())]
        for value in pending:
            helper = inspect.unwrap(value) if type(value) is FunctionType else None
            if type(helper) is not FunctionType or helper.__globals__ is not function.__globals__:
                continue
            self._names |= attributes_named_by(helper)
            for variable in variables_of(helper):
                if variable.key not in known:
                    known[variable.key] = variable
                    pending.append(variable.get())
                known[variable.key].is_assigned |= variable.is_assigned
        return list(known.values())

    def _given(self) -> list[Variable]:
        """The values that every call gets."""
        named = (self._keywords, self._defaults, self._keyword_defaults, self._read)
        return [*self._arguments, *(each for variables in named for each in variables.values())]

    def save(self, batch: Any) -> NamedValues:
        cut_from = {id(each._base) for _, each in tensors(batch)}
        self._named = NamedValues([*self._given(), *self._others], self._names, cut_from)
        return self._named

    def _to_host(self, value: object) -> _HostTensor | None:
        if not (isinstance(value, Tensor) and is_plain(value)) or value.requires_grad:
            return None
        # The step may have written to it since this copy was made.
        if self._named and (copy := self._named.copy_of(value)):
            return _HostTensor(copy, value.device)
        if value.is_cpu:
            return None
        return _HostTensor(HostCopy(value), value.device)

    def has_code_of(self, other: "Closure") -> bool:
        return self._code is other._code and len(self._given()) == len(other._given())

    def give_way_to(self, following: "Closure") -> None:
        """Moves to the host each value in whose place there is another one for the following batch."""
        is_same_code = self.has_code_of(following)
        pairs = [(own, variable) for variable, own in self._read.items()]
        if is_same_code:
            pairs = list(zip(self._given(), following._given(), strict=True))
        for own, other in pairs:
            if own.get() is other.get() or type(own.get()) is TakenApart:
                continue
            parts = TakenApart(own.get(), self._to_host)
            if not parts.holds_arrays:
                continue
            parts.release()
            if self._named:
                self._named.forget(own)
            own.set(parts)
            if self._code and not self._is_decorated:
                self._function = None
        if self._function is None and is_same_code:
            for own, other in zip(self._cells, following._cells, strict=True):
                if own in self._read and own.home is not other.home:
                    # It is a variable of an earlier call, and still holds the value.
                    own.home = CellType()

    def reaches(self) -> list[object]:
        """What a replay would find of the user's own, besides the model."""
        return [self._rebuilt(), *self._given()]

    def _rebuilt(self) -> Any:
        if self._function is not None:
            return self._function
        assert self._code is not None
        cells: Any = tuple(each.home for each in self._cells)
        function = FunctionType(self._code, self._scope, None, tuple(_values(self._defaults).values()), cells)
        function.__kwdefaults__ = _values(self._keyword_defaults)
        return function

    def call(self, batch: Any) -> Any:
        with ExitStack() as undo:
            if self._named:
                self._named.forbid_reading_what_is_gone(undo)
            for variable, own in self._read.items():
                value = _on_device(own.get())
                # One that is as it was is left alone, since a hook may assign it.
                if value is not UNSET and variable.get() is not value:
                    undo.callback(variable.set, variable.get())
                    variable.set(value)
            arguments = [_on_device(each.get()) for each in self._arguments]
            return self._rebuilt()(*arguments, batch, **_values(self._keywords))
