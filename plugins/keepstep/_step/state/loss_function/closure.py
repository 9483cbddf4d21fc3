"""A plain loop's loss function, with what it reads from the code around it."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from keepstep._containers.batch_objects import TakenApart
from keepstep._containers.batches import tensors
from keepstep._containers.walker import breadth_first
from keepstep._step.state.loss_function.named_values import NamedValues
from keepstep._step.state.values.bytecode import attributes_named_by, variables_of
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._step.state.values.variables import UNSET, Variable, holding
from keepstep._tensors import is_plain

_Function = Callable[..., object]


class _HostTensor(NamedTuple):
    copy: HostCopy
    device: torch.device

    def on_device(self) -> Tensor:
        return self.copy.values.to(self.device, copy=True)


def _value_of(variable: Variable) -> object:
    """Tensors that were moved to the host are on their device only for as long as the pass needs them."""
    value = variable.get()
    if not isinstance(value, TakenApart):
        return value
    whole = value.put_together(_HostTensor.on_device)
    value.release()
    return whole


def _values_of(variables: dict[str, Variable]) -> dict[str, object]:
    return {name: _value_of(variable) for name, variable in variables.items()}


def _held(values: dict[str, object]) -> dict[str, Variable]:
    return {name: holding(name, value) for name, value in values.items()}


def _unbound(function: _Function) -> tuple[_Function, list[object], dict[str, object]]:
    """Returns the function inside partials and a bound method, with the arguments that those give it."""
    arguments: list[object] = []
    keywords: dict[str, object] = {}
    while isinstance(function, functools.partial):
        arguments = [*function.args, *arguments]
        keywords = function.keywords | keywords
        function = function.func
    if isinstance(function, MethodType):
        arguments.insert(0, function.__self__)
        function = function.__func__
    return function, arguments, keywords


def _defaults_of(function: FunctionType) -> dict[str, object]:
    """Returns the defaults of the positional parameters, in their order."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    # The defaults belong to the last parameters.
    pairs = list(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    return dict(reversed(pairs))


class Closure:
    """Each call sees the outer variables that the function only reads, such as a loop's, as they are now."""

    def __init__(self, compute: _Function) -> None:
        function, arguments, keywords = _unbound(compute)
        # This becomes None once it would keep device memory alive. Each call then makes the function anew.
        self._function: _Function | None = function
        # A decorator, such as autocast or torch.compile, hides the function that has the variables.
        inner = function
        if isinstance(function, FunctionType):
            inner = inspect.unwrap(function)
        self._is_decorated = inner is not function
        self._code: CodeType | None = None
        self._globals: dict[str, object] = {}
        self._cells: list[Variable] = []
        self._arguments = [holding("an argument", value) for value in arguments]
        self._keywords = _held(keywords)
        self._defaults: dict[str, Variable] = {}
        self._keyword_defaults: dict[str, Variable] = {}
        # For each outer variable that the function only reads, this holds the value that it has now.
        self._read: dict[Variable, Variable] = {}
        # These are the variables that it assigns, and those of the functions that it calls.
        self._others: list[Variable] = []
        self._attribute_names: frozenset[str] = frozenset()
        self._named: NamedValues | None = None
        if isinstance(inner, FunctionType):
            self._look_into(inner)
        else:
            self._others.append(holding("compute_loss", function))
        values = [function, *(variable.get() for variable in self._given())]
        self.modules = [value for value in values if isinstance(value, nn.Module)]

    def call(self, batch: object) -> Any:
        with ExitStack() as undo:
            if self._named:
                self._named.forbid_reading_what_is_gone(undo)
            for variable, held in self._read.items():
                value = _value_of(held)
                # A variable that is as it was is left alone, since a hook may assign it.
                if value is not UNSET and variable.get() is not value:
                    undo.callback(variable.set, variable.get())
                    variable.set(value)
            arguments = [_value_of(held) for held in self._arguments]
            return self._rebuilt()(*arguments, batch, **_values_of(self._keywords))

    def save(self, batch: object) -> NamedValues:
        """Takes a snapshot of what the function names."""
        cut_from = {id(tensor._base) for _, tensor in tensors(batch)}
        variables = [*self._given(), *self._others]
        self._named = NamedValues(variables, self._attribute_names, cut_from)
        return self._named

    def reaches(self) -> list[object]:
        """Returns what a replay would find of the user's own, besides the model."""
        return [self._rebuilt(), *self._given()]

    def has_code_of(self, other: "Closure") -> bool:
        return self._code is other._code and len(self._given()) == len(other._given())

    def give_way_to(self, following: "Closure") -> None:
        """Moves to the host each value in whose place there is another one for the following batch.

        The loop has let go of such a value, so keeping it would take device memory that a plain run does not.
        """
        is_same_code = self.has_code_of(following)
        if is_same_code:
            pairs = list(zip(self._given(), following._given(), strict=True))
        else:
            pairs = [(held, variable) for variable, held in self._read.items()]
        for held, successor in pairs:
            if held.get() is not successor.get():
                self._move_to_host(held)
        if self._function is None and is_same_code:
            for cell, successor in zip(self._cells, following._cells, strict=True):
                if cell in self._read and cell.home is not successor.home:
                    # The cell is from an earlier call of the enclosing function, and still holds the value.
                    cell.home = CellType()

    def _look_into(self, function: FunctionType) -> None:
        code = function.__code__
        self._code = code
        self._globals = function.__globals__
        for argument, name in zip(self._arguments, code.co_varnames, strict=False):
            argument.name = name
        self._defaults = _held(_defaults_of(function))
        self._keyword_defaults = _held(function.__kwdefaults__ or {})
        direct = list(variables_of(function))
        self._cells = direct[: len(code.co_freevars)]
        known = self._with_helpers(function, direct)
        self._read = {each: holding(each.name, each.get()) for each in direct if not each.is_assigned}
        self._others = [each for each in known if each not in self._read]

    def _with_helpers(self, function: FunctionType, direct: list[Variable]) -> list[Variable]:
        """Adds the variables of the functions that it names from its own file, and so on."""
        self._attribute_names = attributes_named_by(function)
        known = {variable.key: variable for variable in direct}

        def visit(value: object) -> list[object]:
            if type(value) is not FunctionType:
                return []
            helper = inspect.unwrap(value)
            if type(helper) is not FunctionType or helper.__globals__ is not function.__globals__:
                return []
            self._attribute_names |= attributes_named_by(helper)
            new_values = []
            for variable in variables_of(helper):
                if variable.key not in known:
                    known[variable.key] = variable
                    new_values.append(variable.get())
                known[variable.key].is_assigned |= variable.is_assigned
            return new_values

        breadth_first([variable.get() for variable in (*direct, *self._given())], visit)
        return list(known.values())

    def _given(self) -> list[Variable]:
        """Returns the values that every call gets."""
        return [
            *self._arguments,
            *self._keywords.values(),
            *self._defaults.values(),
            *self._keyword_defaults.values(),
            *self._read.values(),
        ]

    def _move_to_host(self, held: Variable) -> None:
        if type(held.get()) is TakenApart:
            return
        taken_apart = TakenApart(held.get(), self._on_host)
        if not taken_apart.holds_arrays:
            return
        taken_apart.release()
        if self._named:
            self._named.forget(held)
        held.set(taken_apart)
        if self._code and not self._is_decorated:
            self._function = None

    def _on_host(self, value: object) -> _HostTensor | None:
        if not (isinstance(value, Tensor) and is_plain(value)) or value.requires_grad:
            return None
        if self._named:
            # The step may have written to the tensor since this copy was made.
            copy = self._named.copy_of(value)
            if copy:
                return _HostTensor(copy, value.device)
        if value.is_cpu:
            return None
        return _HostTensor(HostCopy(value), value.device)

    def _rebuilt(self) -> _Function:
        if self._function is not None:
            return self._function
        assert self._code is not None
        cells = tuple(cast(CellType, cell.home) for cell in self._cells)
        defaults = tuple(_values_of(self._defaults).values())
        function = FunctionType(self._code, self._globals, None, defaults, cells)
        function.__kwdefaults__ = _values_of(self._keyword_defaults)
        return function
