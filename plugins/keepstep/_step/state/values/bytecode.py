"""Reads from a function's bytecode which outer variables and which attributes it names."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from keepstep._step.state.values.variables import Variable


class _Names(NamedTuple):
    globals: list[str]
    assigned_variables: set[str]
    attributes: frozenset[str]
    assigned_attributes: frozenset[str]


def _with_nested_code(code: CodeType) -> list[CodeType]:
    """A comprehension, a lambda and an inner function each have code of their own."""
    found = [code]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += _with_nested_code(constant)
    return found


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    codes = _with_nested_code(code)
    instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]

    def operands_of(*operations: str) -> set[str]:
        return {each.argval for each in instructions if each.opname.endswith(operations)}

    attributes = operands_of("_ATTR", "_METHOD")
    if any("getattr" in each.co_names for each in codes):
        # Any string may then be the name of an attribute.
        for each in codes:
            attributes.update(constant for constant in each.co_consts if isinstance(constant, str))
    return _Names(
        globals=sorted(operands_of("LOAD_GLOBAL", "STORE_GLOBAL")),
        assigned_variables=operands_of("STORE_GLOBAL", "STORE_DEREF"),
        attributes=frozenset(attributes),
        assigned_attributes=frozenset(operands_of("STORE_ATTR")),
    )


def attributes_named_by(function: FunctionType) -> frozenset[str]:
    return _names_in(function.__code__).attributes


def attributes_assigned_by(function: FunctionType) -> frozenset[str]:
    return _names_in(function.__code__).assigned_attributes


def variables_of(function: FunctionType) -> Iterator[Variable]:
    """Yields the function's cells in their order, and then the globals that it names."""
    names = _names_in(function.__code__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Variable(name, cell, name in names.assigned_variables)
    for name in names.globals:
        is_assigned = name in names.assigned_variables
        if is_assigned or name in function.__globals__:
            yield Variable(name, function.__globals__, is_assigned)
