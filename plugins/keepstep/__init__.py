"""Keeps sharded training in step. The callbacks are in `keepstep_lightning` and `keepstep_composer`."""

from keepstep._cycles import bind_model, break_cycles
from keepstep._errors import (
    BatchError,
    BypassedWrapperError,
    CheckpointError,
    ConfigurationError,
    DriftError,
    HangError,
    KeepStepError,
    NoGradientError,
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
    "OutOfMemoryError",
    "ParameterError",
    "RankFailedError",
    "TokenCount",
    "UnsupportedError",
    "bind_model",
    "break_cycles",
]
