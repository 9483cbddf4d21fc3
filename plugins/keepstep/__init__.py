"""Keeps sharded training in step. The callbacks are in each trainer's package, as `keepstep_lightning`."""

from keepstep import _errors
from keepstep._cycles import bind_model, break_cycles
from keepstep._errors import *  # noqa: F403
from keepstep._weights import TokenCount

__all__ = ["TokenCount", "bind_model", "break_cycles"]
__all__ += _errors.__all__
