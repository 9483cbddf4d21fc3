"""Describes where a rank's main thread is, from its stack."""

import itertools
import linecache
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from torch import nn

from keepstep._frames import calling_module, is_library, outwards, package

_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.nn.parallel.", "keepstep._distributed.c10d.")
_WAITING_WORDS = ("wait(", "wait_tensor(", "run_backward(")
_COLLECTIVE_CALLS = ("all_", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_ENTRY_POINTS = ("fit", "train", "validate", "test", "predict", "eval", "backward", "_wrapped_call_impl")


class Whereabouts(NamedTuple):
    text: str
    functions: frozenset[str]  # of the libraries on the stack, to pick the advice by
    is_by_hand: bool  # the user's code has called for the collective itself


def is_waiting(frame: FrameType) -> bool:
    """Whether the host is blocked on a collective, and not merely busy in one long call."""
    if str(frame.f_globals.get("__name__")).startswith(_WAITING_MODULES):
        return True
    if frame.f_globals.get("__name__") == "deepspeed.utils.nvtx" and frame.f_back:  # it wraps a handle's wait
        return frame.f_back.f_code.co_name == "wait"
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return any(word in line for word in _WAITING_WORDS)


def _name(frame: FrameType) -> str:
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    return frame.f_code.co_name if owner is None else f"{type(owner).__name__}.{frame.f_code.co_name}"


def _is_public(frame: FrameType) -> bool:
    is_inner = frame.f_code.co_name.startswith(("_", "<", "wrap", "decorate", "inner", "launch"))
    return not is_inner and "keepstep" not in package(frame)


def _unit_in_backward(stack: list[FrameType], names: Mapping[nn.Module, str]) -> str:
    """An engine's hooks hold the unit that they work on. On a GPU they run on another thread."""
    for frame in itertools.takewhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", stack):
        values = frame.f_locals.values() if package(frame) in ("torch", "deepspeed") else ()
        for value in list(values):
            module = next(iter(value.modules), None) if type(value).__name__ == "FSDPParamGroup" else value
            if isinstance(module, nn.Module) and names.get(module):
                return f"{names[module]}, "
    return ""


def whereabouts(frame: FrameType, names: Mapping[nn.Module, str], directory: str) -> Whereabouts:
    stack = list(outwards(frame))
    functions = frozenset(outer.f_code.co_name for outer in stack if is_library(outer))
    parts, is_by_hand = [], False
    if "_engine_run_backward" in functions:
        parts.append(f"{_unit_in_backward(stack, names)}backward")
    elif (module := calling_module(names, frame)) != "the step":
        parts.append(f"{module}, forward")
    depth = next((depth for depth, outer in enumerate(stack) if not is_library(outer)), None)
    if depth is not None:
        user, calls = stack[depth], [outer for outer in reversed(stack[:depth]) if _is_public(outer)]
        file = user.f_code.co_filename.removeprefix(directory)
        shown = calls[:1]
        is_by_hand = bool(calls) and calls[0].f_code.co_name.startswith(_COLLECTIVE_CALLS)
        if calls and calls[0].f_code.co_name in _ENTRY_POINTS:  # which says little, so add what it is doing
            shown += [outer for outer in calls[1:] if package(outer) == package(calls[0])][-1:]
        parts.append(" > ".join([f"{file}:{user.f_lineno} {user.f_code.co_name}", *map(_name, shown)]))
    return Whereabouts("   ".join(parts), functions, is_by_hand)
