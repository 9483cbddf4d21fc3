"""Lets a stored callback be unpickled: an earlier release had these two classes in this module."""

from keepstep._config import Origin, Request

__all__ = ["Origin", "Request"]
