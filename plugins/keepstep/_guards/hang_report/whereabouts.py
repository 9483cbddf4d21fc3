"""Describes where a rank's main thread is, from its stack."""

import enum
import itertools
import linecache
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from torch import nn

from keepstep._frames import calling_module, is_by_hand, is_library, is_public, outwards, package

_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.nn.parallel.", "keepstep._distributed.c10d.")
_WAITING_WORDS = ("wait(", "wait_tensor(", "run_backward(")
_LOOPS = ("fit", "train", "validate", "test", "predict", "eval", "evaluate")
_ENTRY_POINTS = (*_LOOPS, "backward", "_wrapped_call_impl")
_STEPS = {"training_step", "validation_step", "test_step", "predict_step", "prediction_step", "eval_forward"}
_STEPS |= {"_train_microbatch", "_attempt", "_run_once", "_engine_run_backward"}
_ENGINE_WORK = {"_engine_run_backward", "unshard", "fetch_sub_module"}


class Activity(enum.Enum):
    OTHER = enum.auto()
    OWN_COLLECTIVE = enum.auto()  # the user's code has called for it by name
    MODEL_IN_STEP = enum.auto()  # an engine is gathering or reducing
    MODEL_OUTSIDE_STEP = enum.auto()


class Whereabouts(NamedTuple):
    text: str
    activity: Activity
    # The libraries' functions on the stack: under a call of the user's, and in the trainer's own loop.
    called: frozenset[str]
    looping: frozenset[str]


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


def _unit_in_backward(stack: list[FrameType], names: Mapping[nn.Module, str]) -> str:
    """An engine's hooks hold the unit that they work on. On a GPU they run on another thread."""
    for frame in itertools.takewhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", stack):
        values = frame.f_locals.values() if package(frame) in ("torch", "deepspeed") else ()
        for value in list(values):
            module = next(iter(value.modules), None) if type(value).__name__ == "FSDPParamGroup" else value
            if isinstance(module, nn.Module) and names.get(module):
                return f"{names[module]}, "
    return ""


def _functions(stack: list[FrameType]) -> tuple[frozenset[str], frozenset[str]]:
    """`called` and `looping`. The trainer's loop is the outermost, and ends where the user's code begins."""
    runs = [list(run) for is_ours, run in itertools.groupby(reversed(stack), is_library) if is_ours]
    entries = [next((each.f_code.co_name for each in run if is_public(each)), "") for run in runs]
    loop = next((run for run, entry in zip(runs, entries, strict=True) if entry in _LOOPS), [])
    called = frozenset(each.f_code.co_name for run in runs if run is not loop for each in run)
    return called, frozenset(each.f_code.co_name for each in loop)


def _activity(stack: list[FrameType]) -> Activity:
    functions = {each.f_code.co_name for each in stack}
    if is_by_hand(stack[0]):
        return Activity.OWN_COLLECTIVE
    if functions.isdisjoint(_ENGINE_WORK):
        return Activity.OTHER
    return Activity.MODEL_OUTSIDE_STEP if functions.isdisjoint(_STEPS) else Activity.MODEL_IN_STEP


def whereabouts(frame: FrameType, names: Mapping[nn.Module, str], directory: str) -> Whereabouts:
    stack, parts = list(outwards(frame)), []
    if any(outer.f_code.co_name == "_engine_run_backward" for outer in stack):
        parts.append(f"{_unit_in_backward(stack, names)}backward")
    elif (module := calling_module(names, frame)) != "the step":
        parts.append(f"{module}, forward")
    depth = next((depth for depth, outer in enumerate(stack) if not is_library(outer)), None)
    if depth is not None:
        user, calls = stack[depth], [outer for outer in reversed(stack[:depth]) if is_public(outer)]
        file = user.f_code.co_filename.removeprefix(directory)
        shown = calls[:1]
        if calls and calls[0].f_code.co_name in _ENTRY_POINTS:  # which says little, so add what it is doing
            shown += [outer for outer in calls[1:] if package(outer) == package(calls[0])][-1:]
        parts.append(" > ".join([f"{file}:{user.f_lineno} {user.f_code.co_name}", *map(_name, shown)]))
    return Whereabouts("   ".join(parts), _activity(stack), *_functions(stack))
