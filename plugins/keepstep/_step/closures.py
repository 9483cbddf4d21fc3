"""A plain loop's loss function, with what it reads from the code around it."""

import dis
import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from keepstep._step.batch_objects import TakenApart
from keepstep._step.host_copies import HostCopy
from keepstep._tensors import is_plain

_Kind = Literal["cell", "global", "default", "keyword default", "argument", "keyword"]


@functools.lru_cache(maxsize=64)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code reads, and the outer variables that it assigns."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    found = [(i.opname, i.argval) for each in codes for i in dis.get_instructions(each)]
    assigned = {name for operation, name in found if operation in ("STORE_GLOBAL", "STORE_DEREF")}
    return {name for operation, name in found if operation == "LOAD_GLOBAL"}, assigned


class _HostTensor(NamedTuple):
    copy: HostCopy
    device: torch.device


def _to_host(value: object) -> _HostTensor | None:
    if not (isinstance(value, Tensor) and is_plain(value)) or value.is_cpu or value.requires_grad:
        return None
    return _HostTensor(HostCopy(value), value.device)


def _on_device(value: object) -> object:
    """A variable's earlier value. Its tensors live only as long as the pass needs them."""
    if not isinstance(value, TakenApart):
        return value
    whole = value.put_together(lambda each: each.copy.values.to(each.device))
    value.release()
    return whole


class Closure:
    """Each call sees the outer variables that the function only reads, such as a loop's, as they are now."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute: Callable[[Any], Any] | None = compute  # None once it would keep device memory alive
        self._code: CodeType | None = None
        self._scope: dict[str, Any] = {}
        self._cells: dict[str, CellType] = {}
        self._values: dict[_Kind, dict[Any, Any]] = {"cell": {}, "global": {}, "keyword": {}}
        function: Any = compute
        arguments: list[Any] = []
        while isinstance(function, functools.partial):
            arguments[:0] = function.args
            self._values["keyword"] = function.keywords | self._values["keyword"]
            function = function.func
        if isinstance(function, MethodType):
            arguments.insert(0, function.__self__)
            function = function.__func__
        self._values["argument"] = dict(enumerate(arguments))
        if isinstance(function, FunctionType):
            self._read(function)
        self.modules = [each for each in (function, *self._all_values()) if isinstance(each, nn.Module)]

    def _all_values(self) -> list[Any]:
        return [value for values in self._values.values() for value in values.values()]

    def _read(self, function: FunctionType) -> None:
        self._code = function.__code__
        self._scope = function.__globals__
        self._cells = dict(zip(self._code.co_freevars, function.__closure__ or (), strict=True))
        read, assigned = _names(self._code)
        self._values["global"] = {name: self._scope[name] for name in read - assigned if name in self._scope}
        self._values["default"] = dict(enumerate(function.__defaults__ or ()))
        self._values["keyword default"] = dict(function.__kwdefaults__ or {})
        for name in self._cells.keys() - assigned:
            with suppress(ValueError):  # it has no value yet
                self._values["cell"][name] = self._cells[name].cell_contents

    def give_way_to(self, following: "Closure") -> None:
        """Moves to the host each value for which the same code has another one in the following batch."""
        if self._code is None or self._code is not following._code:
            return
        for kind, values in self._values.items():
            for key, value in values.items():
                if value is following._values[kind].get(key):
                    continue
                parts = TakenApart(value, _to_host)
                if not parts.kept:
                    continue
                parts.release()
                values[key] = parts
                self._compute = None
                if kind == "cell" and self._cells[key] is not following._cells[key]:
                    # It is a variable of an earlier call, and still holds the value.
                    self._cells[key] = CellType(None)

    def _of_kind(self, kind: _Kind) -> dict[Any, Any]:
        return {key: _on_device(value) for key, value in self._values[kind].items()}

    def _rebuilt(self) -> Callable[[Any], Any]:
        assert self._code is not None
        defaults = tuple(self._of_kind("default").values())
        function = FunctionType(self._code, self._scope, None, defaults, tuple(self._cells.values()))
        function.__kwdefaults__ = self._of_kind("keyword default")
        return functools.partial(function, *self._of_kind("argument").values(), **self._of_kind("keyword"))

    def call(self, batch: Any) -> Any:
        with ExitStack() as undo:
            for name, value in self._of_kind("cell").items():
                cell = self._cells[name]
                with suppress(ValueError):  # it has been deleted
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = value
            for name, value in self._of_kind("global").items():
                undo.callback(self._scope.__setitem__, name, self._scope.get(name, value))
                self._scope[name] = value
            if self._compute is None:
                return self._rebuilt()(batch)
            return self._compute(batch)
