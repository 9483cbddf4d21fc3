"""The errors that need no torch, so that `keepstep run` can check its settings without importing that."""


class KeepStepError(Exception):
    """The base class of every error that keepstep raises.

    It is not a RuntimeError, because Composer inspects the text of those, and may retry or reword them.
    """


class ConfigurationError(KeepStepError, ValueError):
    """An argument is wrong, or does not fit the model."""
