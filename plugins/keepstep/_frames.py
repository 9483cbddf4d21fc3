"""Reads from a thread's stack where the user's code is."""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType

from torch import nn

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
    | sys.stdlib_module_names
)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    """A model's or a loss's code counts as the user's, wherever it is from."""
    parts = str(frame.f_globals.get("__name__", "")).split(".")
    is_model = "transformers" in parts[0] and not {"models", "modules", "losses"}.isdisjoint(parts)
    return parts[0] in _LIBRARIES and not is_model


def calling_line() -> str:
    frames = (frame for frame in outwards(sys._getframe()) if not is_library(frame))
    return next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames), "an unknown line")


def calling_module(names: Mapping[nn.Module, str], frame: FrameType | None = None) -> str:
    """The innermost module that is being called."""
    for outer in outwards(frame or sys._getframe()):
        if outer.f_code.co_name == "_call_impl" and (name := names.get(outer.f_locals["self"])):
            return name
    return "the step"
