"""Pickled callbacks refer to these two classes by this module's name."""

from keepstep._config import Origin, Request

__all__ = ["Origin", "Request"]
