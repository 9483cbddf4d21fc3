"""Reads from a thread's stack where the user's code is."""

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn
from torch.distributed import distributed_c10d

_LIBRARIES = frozenset(
    {"composer", "deepspeed", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
    | {
        "keepstep",
        "keepstep_composer",
        "keepstep_lightning",
        "keepstep_transformers",
        "torch",
        "torchmetrics",
    }
    | {"accelerate", "sentence_transformers", "transformers", "trl"}
    | {"huggingface_hub", "peft", "safetensors", "typing_extensions"}
    | sys.stdlib_module_names
)


_ENGINES = ("torch.distributed.fsdp", "torch.nn.parallel", "torch.autograd.graph", "deepspeed.runtime")
_COLLECTIVE_CALLS = ("all_", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")


class Line(NamedTuple):
    code: CodeType
    number: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.number} {self.code.co_name}"


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """A model's or a loss's code counts as the user's, wherever it is from."""
    return _is_library(str(frame.f_globals.get("__name__", "")))


def is_library_file(path: str) -> bool:
    """For a frame of which only the file is known."""
    names = (
        name
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get("__file__") == path
    )
    return _is_library(next(names, ""))


@functools.cache
def _is_library(module: str) -> bool:
    parts = module.split(".")
    is_model = "transformers" in parts[0] and not {"models", "modules", "losses"}.isdisjoint(parts)
    return parts[0] in _LIBRARIES and not is_model


def calling_line() -> str:
    frames = (frame for frame in outwards(sys._getframe()) if not is_library(frame))
    return next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames), "an unknown line")


@functools.cache
def _is_users(module: str) -> bool | None:
    """None for a library that may be passing on the user's call."""
    return False if module.startswith((*_ENGINES, "keepstep.")) else None if _is_library(module) else True


def issuing_line() -> Line | None:
    """For a kernel: the user's line that has called for its collective. None if an engine has."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        if (is_users := _is_users(frame.f_globals.get("__name__", ""))) is not None:
            return Line(frame.f_code, frame.f_lineno) if is_users else None
        frame = frame.f_back
    return None


def is_public(frame: FrameType) -> bool:
    is_inner = frame.f_code.co_name.startswith(("_", "<", "wrap", "decorate", "inner", "launch"))
    return not is_inner and "keepstep" not in package(frame)


def is_by_hand(frame: FrameType) -> bool:
    """Whether the user's innermost code has called for a collective itself, by that name."""
    calls = filter(is_public, itertools.takewhile(is_library, outwards(frame)))
    return any(each.f_code.co_name.startswith(_COLLECTIVE_CALLS) for each in list(calls)[-1:])


def is_blocking_on_own_tensors() -> bool:
    """For a kernel: whether the user has chosen the sizes of its collective, and waits for it."""
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals.get("__name__", "").startswith("keepstep."):
        caller = caller.f_back
    if caller.f_globals is not vars(distributed_c10d) or caller.f_locals.get("async_op") is not False:
        return False
    callers = itertools.takewhile(is_library, outwards(caller))
    return not any("_object" in each.f_code.co_name for each in callers) and is_by_hand(caller)


def is_in_forward() -> bool:
    return any(frame.f_code.co_name == "_call_impl" for frame in outwards(sys._getframe()))


def calling_module(names: Mapping[nn.Module, str], frame: FrameType | None = None) -> str:
    """The innermost module that is being called."""
    for outer in outwards(frame or sys._getframe()):
        if outer.f_code.co_name == "_call_impl" and (name := names.get(outer.f_locals["self"])):
            return name
    return "the step"
