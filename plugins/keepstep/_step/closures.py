"""A plain loop's loss function, with what it reads from the code around it."""

import functools
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from keepstep._step.batch_objects import LastingObject
from keepstep._step.kept_batch import KeptBatch
from keepstep._step.variables import UNSET, Variable, variables_of


class _Outer:
    """A variable, with the value that it has for one batch."""

    def __init__(self, variable: Variable, is_direct: bool = True) -> None:
        """One that is not direct is named only by a function that the loss function calls."""
        self.variable = variable
        self._is_direct = is_direct
        # In a list, the value is put back like any that an object holds.
        self._box: list[Any] | LastingObject = [variable.get()]

    @property
    def box(self) -> list[Any]:
        box: list[Any] = self._box.current() if isinstance(self._box, LastingObject) else self._box
        return box

    @property
    def holds_arrays(self) -> bool:
        return isinstance(self._box, LastingObject) and self._box.holds_arrays

    @property
    def holders(self) -> dict[int, Any]:
        return self._box.holders if isinstance(self._box, LastingObject) else {}

    def keep(self, kept: KeptBatch) -> None:
        self._box = kept.keep_variable(self.variable.name, self.box)

    def let_go_of_all_but(self, holders: Container[int]) -> None:
        if isinstance(self._box, LastingObject):
            self._box.let_go_of_all_but(holders)

    def set_for_call(self, after_call: ExitStack) -> None:
        """A flag or a count that the step assigns is its own note, and keeps its newest value."""
        variable = self.variable
        is_followed = self.holds_arrays or (self._is_direct and not variable.is_assigned)
        if is_followed and variable.get() is not self.box[0]:
            after_call.callback(self._put_back, variable.get(), self.box[0])
            variable.set(self.box[0])
        elif is_followed and self._is_replay():
            after_call.callback(variable.set, variable.get())
        # The step may replace the value, and then the box must not keep it alive.
        self.box[0] = None
        after_call.callback(self._note_value)

    def _is_replay(self) -> bool:
        return isinstance(self._box, LastingObject) and not self._box.is_original

    def _note_value(self) -> None:
        self.box[0] = self.variable.get()

    def _put_back(self, found: object, given: object) -> None:
        """What is assigned in the batch's own turn stays, also if a hook has done it."""
        if self._is_replay() or (self.variable.get() is given and not self.variable.is_assigned):
            self.variable.set(found)


def _bound(name: str, value: object) -> _Outer:
    """A default or a bound argument. Its cell is empty between calls, so that it keeps nothing alive."""
    outer = _Outer(Variable(name, CellType(value)))
    outer.variable.set(UNSET)
    return outer


def _values(outers: dict[str, _Outer]) -> dict[str, Any]:
    return {name: each.variable.get() for name, each in outers.items()}


class Closure:
    """Each call sees the function's outer variables, such as a loop's, as they are now.

    It does not hold the function itself, whose defaults and arguments would keep device memory alive.
    """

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
        self._arguments = [_bound(f"in argument {place}", each) for place, each in enumerate(arguments, 1)]
        self._keywords = {name: _bound(name, each) for name, each in keywords.items()}
        self._outers = [*self._arguments, *self._keywords.values()]
        self._function: Callable[..., Any] | CodeType = function
        self._scope: dict[str, Any] = {}
        self._cells: list[_Outer] = []
        self._defaults: dict[str, _Outer] = {}
        self._keyword_defaults: dict[str, _Outer] = {}
        if isinstance(function, FunctionType):
            self._read(function)
        values = [function, *(each.box[0] for each in self._outers)]
        self.modules = [each for each in values if isinstance(each, nn.Module)]
        self._add_helpers(values[1:])

    def _read(self, function: FunctionType) -> None:
        code = self._function = function.__code__
        self._scope = function.__globals__
        named = [_Outer(each) for each in variables_of(function)]
        self._cells = named[: len(code.co_freevars)]
        defaults = function.__defaults__ or ()
        names = code.co_varnames[: code.co_argcount][-len(defaults) :]
        self._defaults = {name: _bound(name, each) for name, each in zip(names, defaults, strict=False)}
        self._keyword_defaults = {k: _bound(k, each) for k, each in (function.__kwdefaults__ or {}).items()}
        self._outers += [*named, *self._defaults.values(), *self._keyword_defaults.values()]

    def _add_helpers(self, values: Iterable[Any]) -> None:
        """The variables of the functions that it names from its own file, and so on."""
        known = {each.variable.key: each for each in self._outers}
        pending = list(values)
        while pending:
            helper = pending.pop()
            if not (isinstance(helper, FunctionType) and helper.__globals__ is self._scope):
                continue
            for variable in variables_of(helper):
                if variable.key not in known:
                    known[variable.key] = _Outer(variable, is_direct=False)
                    pending.append(variable.get())
                known[variable.key].variable.is_assigned |= variable.is_assigned
        self._outers = list(known.values())

    def keep(self, kept: KeptBatch) -> None:
        """From now on the variables' tensors are copied, put back and released with the batch's own."""
        for each in self._outers:
            each.keep(kept)

    def has_code_of(self, other: "Closure") -> bool:
        return self._function is other._function

    def give_way_to(self, following: "Closure") -> None:
        """Lets go of the objects and the variables in whose place the same code now has others."""
        holders = {key for each in following._outers for key in each.holders}
        for each in self._outers:
            each.let_go_of_all_but(holders)
        for own, other in zip(self._cells, following._cells, strict=True):
            if own.holds_arrays and own.variable.home is not other.variable.home:
                own.variable.home = CellType()

    def reaches(self) -> list[object]:
        """What a replay would find of the user's own, besides the model."""
        found: list[object] = [self._function]
        for each in self._outers:
            found += [each.variable, *each.holders.values()]
        return found

    def _rebuilt(self) -> Callable[..., Any]:
        if not isinstance(self._function, CodeType):
            return self._function
        cells: Any = tuple(each.variable.home for each in self._cells)
        function = FunctionType(
            self._function, self._scope, None, tuple(_values(self._defaults).values()), cells
        )
        function.__kwdefaults__ = _values(self._keyword_defaults)
        return function

    def call(self, batch: Any) -> Any:
        with ExitStack() as after_call:
            for each in self._outers:
                each.set_for_call(after_call)
            arguments = [each.variable.get() for each in self._arguments]
            return self._rebuilt()(*arguments, batch, **_values(self._keywords))
