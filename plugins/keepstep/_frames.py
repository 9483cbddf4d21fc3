"""Reads from a thread's stack where the user's code is, and what it has called."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import NamedTuple, TypeVar

from torch import nn
from torch.distributed import distributed_c10d

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

CORE_PACKAGE = __name__.partition(".")[0]
_CORE_PREFIX = f"{CORE_PACKAGE}."
_OWN_PACKAGES = frozenset({CORE_PACKAGE, "keepstep_composer", "keepstep_lightning", "keepstep_transformers"})
# Any code outside these packages counts as the user's.
_LIBRARIES = frozenset(
    {
        "accelerate",
        "composer",
        "deepspeed",
        "huggingface_hub",
        "lightning",
        "lightning_fabric",
        "lightning_utilities",
        "peft",
        "pytorch_lightning",
        "safetensors",
        "sentence_transformers",
        "torch",
        "torchmetrics",
        "transformers",
        "trl",
        "typing_extensions",
        *_OWN_PACKAGES,
        *sys.stdlib_module_names,
    }
)
# These modules issue collectives of their own accord. Any other library only passes on a call of the user's.
_ENGINE_MODULES = (
    "torch.distributed.fsdp",
    "torch.nn.parallel",
    "torch.autograd.graph",
    "deepspeed.runtime",
    _CORE_PREFIX,
)
_COLLECTIVE_PREFIXES = ("all_", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
# Functions with such names are a library's helpers and decorators, which would mean nothing to the user.
_HELPER_PREFIXES = ("_", "<", "wrap", "decorate", "inner", "launch")

_step_functions: set[CodeType] = set()


class Line(NamedTuple):
    """A line of code. It is cheap to make, and keeps no frame alive."""

    code: CodeType
    number: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.number} {self.code.co_name}"


def runs_a_step(function: FunctionT) -> FunctionT:
    """Marks a function of keepstep under which a model's passes belong to a step. It adds no wrapper."""
    _step_functions.add(function.__code__)
    return function


def is_running_a_step(frame: FrameType) -> bool:
    """Whether the frame is that of a function which `runs_a_step` has marked."""
    return frame.f_code in _step_functions


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """Whether the frame is not the user's. A model's or a loss's code is the user's, wherever it is from."""
    return _is_library_module(str(frame.f_globals.get("__name__", "")))


def is_library_file(path: str) -> bool:
    """Does what `is_library` does, for a frame of which only the file is known."""
    for name, module in list(sys.modules.items()):
        # To ask a lazy module for an attribute could make it import something.
        if getattr(module, "__dict__", {}).get("__file__") == path:
            return _is_library_module(name)
    return False


@functools.cache
def _is_library_module(module: str) -> bool:
    parts = module.split(".")
    is_model = "transformers" in parts[0] and not {"models", "modules", "losses"}.isdisjoint(parts)
    return parts[0] in _LIBRARIES and not is_model


def is_public(frame: FrameType) -> bool:
    """Whether a library's frame is of a function that the user may know by name."""
    return not frame.f_code.co_name.startswith(_HELPER_PREFIXES) and package(frame) not in _OWN_PACKAGES


def users_line(innermost: FrameType) -> str:
    """The innermost line of the user's code on a stack, or nothing."""
    for frame in outwards(innermost):
        if not is_library(frame):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return ""


def calling_line() -> str:
    """The innermost line of the user's code on this thread's stack."""
    return users_line(sys._getframe()) or "an unknown line"


def raising_line(error: BaseException) -> str:
    """The innermost line of the user's code that an exception has passed through, or nothing."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library(frame):
            return f"{frame.f_code.co_filename}:{number}"
    return ""


@functools.cache
def _passes_calls_on(module: str) -> bool:
    return _is_library_module(module) and not module.startswith(_ENGINE_MODULES)


def issuing_line() -> Line | None:
    """The user's line that has called for a collective, or None if an engine has.

    Only the collective's kernel may call it, and directly, since it skips exactly that frame.
    """
    frame = sys._getframe(1).f_back
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not _passes_calls_on(module):
            if _is_library_module(module):
                return None
            return Line(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def _library_frames(innermost: FrameType) -> list[FrameType]:
    """The frames from the innermost up to the user's code."""
    frames = []
    for frame in outwards(innermost):
        if not is_library(frame):
            break
        frames.append(frame)
    return frames


def _begins_with_collective(library_frames: list[FrameType]) -> bool:
    for frame in reversed(library_frames):
        if is_public(frame):
            return frame.f_code.co_name.startswith(_COLLECTIVE_PREFIXES)
    return False


def is_in_users_collective(innermost: FrameType) -> bool:
    """Whether the function that the user's code has called is itself a collective, such as `all_reduce`."""
    return _begins_with_collective(_library_frames(innermost))


def is_blocking_on_own_tensors() -> bool:
    """Tells a kernel whether the user has chosen the sizes of its collective, and waits for it to finish."""
    caller = sys._getframe(1)
    while caller.f_back is not None and caller.f_globals.get("__name__", "").startswith(_CORE_PREFIX):
        caller = caller.f_back
    if caller.f_globals is not vars(distributed_c10d) or caller.f_locals.get("async_op") is not False:
        return False
    frames = _library_frames(caller)
    # In `all_gather_object` and its like, torch chooses the sizes.
    if any("_object" in frame.f_code.co_name for frame in frames):
        return False
    return _begins_with_collective(frames)


def is_in_forward() -> bool:
    """Whether this thread is inside the call of some module."""
    return any(frame.f_code.co_name == "_call_impl" for frame in outwards(sys._getframe()))


def innermost_module(names: Mapping[nn.Module, str], innermost: FrameType) -> str:
    """The name of the innermost named module that is being called on a stack, or nothing."""
    for frame in outwards(innermost):
        if frame.f_code.co_name == "_call_impl":
            name = names.get(frame.f_locals["self"])
            if name:
                return name
    return ""


def calling_module(names: Mapping[nn.Module, str]) -> str:
    """Tells, for a message, which module this thread is in."""
    name = innermost_module(names, sys._getframe())
    if not name:
        return "the step"
    return name
