"""What a plain loop's loss function reads from the code around it."""

import dis
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FunctionType
from typing import Any

from torch import nn


@functools.lru_cache(maxsize=64)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code reads, and the outer variables that it assigns."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    found = [(i.opname, i.argval) for each in codes for i in dis.get_instructions(each)]
    assigned = {name for operation, name in found if operation in ("STORE_GLOBAL", "STORE_DEREF")}
    return {name for operation, name in found if operation == "LOAD_GLOBAL"}, assigned


class Variables:
    """The outer variables that a function only reads, such as a loop's, with the values they have now."""

    def __init__(self, function: Any) -> None:
        self._cells: list[tuple[Any, Any]] = []
        self._globals: dict[str, Any] = {}
        self._bound = [getattr(function, "__self__", function)]
        while isinstance(function, functools.partial):
            self._bound += [*function.args, *function.keywords.values()]
            function = function.func
        function = getattr(function, "__func__", function)
        if not isinstance(function, FunctionType):
            return
        (read, assigned), self._scope = _names(function.__code__), function.__globals__
        self._globals = {name: self._scope[name] for name in read - assigned if name in self._scope}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                self._cells += [] if name in assigned else [(cell, cell.cell_contents)]

    def modules(self) -> list[nn.Module]:
        values = [*self._bound, *self._globals.values(), *(value for _, value in self._cells)]
        return [value for value in values if isinstance(value, nn.Module)]

    @contextmanager
    def as_they_were(self) -> Iterator[None]:
        with ExitStack() as undo:
            for cell, value in self._cells:
                with suppress(ValueError):  # it has been deleted
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = value
            for name, value in self._globals.items():
                undo.callback(self._scope.__setitem__, name, self._scope.get(name, value))
                self._scope[name] = value
            yield
