"""Keeps sharded training from hanging, dying or going silently wrong.

This package is the core, and exports the errors and a few helpers. The callbacks are in each trainer's own
package: `keepstep_lightning`, `keepstep_composer` and `keepstep_transformers`. `keepstep.loop` has `Guarded`,
for a plain loop.
"""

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
