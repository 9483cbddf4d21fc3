"""Describes where a rank's main thread is, from its stack."""

import enum
import itertools
import linecache
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from torch import nn

from keepstep._distributed import GroupCoordinator
from keepstep._distributed.c10d import groups, interceptor, link, operators
from keepstep._distributed.recovery import dummies
from keepstep._frames import (
    CORE_PACKAGE,
    innermost_module,
    is_in_users_collective,
    is_library,
    is_public,
    is_running_a_step,
    outwards,
    package,
)

# A thread that stands still in one of these modules, or on a line with one of these calls, waits for peers.
_OWN_WAITING_MODULES = (dummies, groups, interceptor, link, operators)
_TORCH_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.nn.parallel.")
_WAITING_CALLS = ("wait(", "wait_tensor(", "run_backward(")

# All of the names below are those of functions in torch, in an engine or in a trainer.
_BACKWARD = "_engine_run_backward"
_LOOPS = ("fit", "train", "validate", "test", "predict", "eval", "evaluate")
_ENTRY_POINTS = (*_LOOPS, "backward", "_wrapped_call_impl")
_ENGINE_WORK = {_BACKWARD, "unshard", "fetch_sub_module"}
_STEPS = {
    _BACKWARD,
    "_train_microbatch",
    "eval_forward",
    "predict_step",
    "prediction_step",
    "test_step",
    "training_step",
    "validation_step",
}


class Activity(enum.Enum):
    OTHER = enum.auto()
    OWN_COLLECTIVE = enum.auto()  # The user's code has called a collective by name.
    MODEL_IN_STEP = enum.auto()  # An engine is gathering or reducing, as part of a step.
    MODEL_OUTSIDE_STEP = enum.auto()


class StackSummary(NamedTuple):
    """What a report shows of a stack, and what the choice of advice needs. Equal ones merge across ranks."""

    text: str
    activity: Activity
    called: frozenset[str]  # These functions of libraries run under a call that the user has made.
    looping: frozenset[str]  # These run as part of the trainer's own loop.
    has_ended_run: bool


def is_waiting(frame: FrameType) -> bool:
    """Whether a thread that stands still in this frame is blocked on a collective, and not in a long call."""
    if any(frame.f_globals is vars(module) for module in _OWN_WAITING_MODULES):
        return True
    module_name = str(frame.f_globals.get("__name__"))
    if module_name.startswith(_TORCH_WAITING_MODULES):
        return True
    if module_name == "deepspeed.utils.nvtx" and frame.f_back is not None:
        # DeepSpeed wraps the wait of a handle in this module's decorator.
        return frame.f_back.f_code.co_name == "wait"
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return any(call in line for call in _WAITING_CALLS)


def summarize_stack(innermost: FrameType, names: Mapping[nn.Module, str], directory: str) -> StackSummary:
    """Takes the names of the model's modules, and a `directory` to leave out of paths."""
    stack = list(outwards(innermost))
    parts = [_position_in_model(stack, names), _users_call(stack, directory)]
    text = "   ".join(part for part in parts if part)
    called, looping = _library_functions(stack)
    has_ended_run = any(frame.f_code is GroupCoordinator.end_together.__code__ for frame in stack)
    return StackSummary(text, _activity(stack), called, looping, has_ended_run)


def _position_in_model(stack: list[FrameType], names: Mapping[nn.Module, str]) -> str:
    """Gives a text such as "layers.3, forward", or nothing outside the model."""
    if any(frame.f_code.co_name == _BACKWARD for frame in stack):
        unit = _unit_in_backward(stack, names)
        if unit:
            return f"{unit}, backward"
        return "backward"
    module = innermost_module(names, stack[0])
    if module:
        return f"{module}, forward"
    return ""


def _unit_in_backward(stack: list[FrameType], names: Mapping[nn.Module, str]) -> str:
    """Finds the unit among the locals of an engine's hooks. On a GPU those run on another thread, unseen."""
    for frame in stack:
        if frame.f_code.co_name == _BACKWARD:
            break
        if package(frame) not in ("torch", "deepspeed"):
            continue
        for value in list(frame.f_locals.values()):
            module = value
            if type(value).__name__ == "FSDPParamGroup":
                module = next(iter(value.modules), None)
            if isinstance(module, nn.Module) and names.get(module):
                return names[module]
    return ""


def _users_call(stack: list[FrameType], directory: str) -> str:
    """Gives the user's innermost line and what it has called, such as "train.py:88 main > barrier"."""
    depth = next((depth for depth, frame in enumerate(stack) if not is_library(frame)), None)
    if depth is None:
        return ""
    user = stack[depth]
    file = user.f_code.co_filename.removeprefix(directory)
    parts = [f"{file}:{user.f_lineno} {user.f_code.co_name}"]
    calls = [frame for frame in reversed(stack[:depth]) if is_public(frame)]
    if calls:
        entry = calls[0]
        parts.append(_function_name(entry))
        # A name such as `fit` says little, so the innermost function of the same library is shown too.
        deeper = [frame for frame in calls[1:] if package(frame) == package(entry)]
        if deeper and entry.f_code.co_name in _ENTRY_POINTS:
            parts.append(_function_name(deeper[-1]))
    return " > ".join(parts)


def _function_name(frame: FrameType) -> str:
    if frame.f_code.co_varnames[:1] == ("self",):
        owner = frame.f_locals.get("self")
        if owner is not None:
            return f"{type(owner).__name__}.{frame.f_code.co_name}"
    return frame.f_code.co_name


def _library_functions(stack: list[FrameType]) -> tuple[frozenset[str], frozenset[str]]:
    """Gives `called` and `looping`.

    The user's frames cut the stack into stretches of library code. The trainer's loop is the outermost
    stretch that the user has entered through a function such as `fit`.
    """
    called: set[str] = set()
    looping: set[str] | None = None
    for is_library_code, group in itertools.groupby(reversed(stack), is_library):
        if not is_library_code:
            continue
        frames = list(group)
        entry = next((frame.f_code.co_name for frame in frames if is_public(frame)), "")
        # Advice is looked up by these names, so one of the core's must not pass for a trainer's. An adapter's
        # stay, since its overrides bear the names of the methods that the user has called.
        functions = {frame.f_code.co_name for frame in frames if package(frame) != CORE_PACKAGE}
        if looping is None and entry in _LOOPS:
            looping = functions
        else:
            called |= functions
    if looping is None:
        return frozenset(called), frozenset()
    return frozenset(called), frozenset(looping)


def _activity(stack: list[FrameType]) -> Activity:
    if is_in_users_collective(stack[0]):
        return Activity.OWN_COLLECTIVE
    functions = {frame.f_code.co_name for frame in stack if package(frame) != CORE_PACKAGE}
    if functions.isdisjoint(_ENGINE_WORK):
        return Activity.OTHER
    if functions & _STEPS or any(is_running_a_step(frame) for frame in stack):
        return Activity.MODEL_IN_STEP
    return Activity.MODEL_OUTSIDE_STEP
