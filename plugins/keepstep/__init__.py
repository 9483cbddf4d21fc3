"""Keeps sharded training in step. The callbacks are in `keepstep_lightning` and `keepstep_composer`."""

from keepstep._cycles import bind_model, break_cycles
from keepstep._errors import BypassedWrapperError, ConfigurationError, KeepStepError, UnsupportedError

__all__ = [
    "BypassedWrapperError",
    "ConfigurationError",
    "KeepStepError",
    "UnsupportedError",
    "bind_model",
    "break_cycles",
]
