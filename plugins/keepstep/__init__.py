"""Keeps sharded training from hanging, dying or going silently wrong.

This package is the core, and exports the errors and a few helpers. The callbacks are in each trainer's own
package: `keepstep_lightning`, `keepstep_composer` and `keepstep_transformers`. `keepstep.loop` has `Guarded`,
for a plain loop.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keepstep._bind_model import bind_model
    from keepstep._cycles import break_cycles
    from keepstep._errors import (
        BatchError,
        BypassedWrapperError,
        CheckpointError,
        ConfigurationError,
        DriftError,
        HangError,
        KeepStepError,
        NoGradientError,
        NonFiniteError,
        OutOfMemoryError,
        ParameterError,
        RankFailedError,
        UnsupportedError,
    )
    from keepstep._weights import TokenCount

__all__ = [
    "BatchError",
    "BypassedWrapperError",
    "CheckpointError",
    "ConfigurationError",
    "DriftError",
    "HangError",
    "KeepStepError",
    "NoGradientError",
    "NonFiniteError",
    "OutOfMemoryError",
    "ParameterError",
    "RankFailedError",
    "TokenCount",
    "UnsupportedError",
    "bind_model",
    "break_cycles",
]
_HELPERS = {"TokenCount": "_weights", "bind_model": "_bind_model", "break_cycles": "_cycles"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # These import torch, which `keepstep run` must not pay for.
    module = importlib.import_module(f"keepstep.{_HELPERS.get(name, '_errors')}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
