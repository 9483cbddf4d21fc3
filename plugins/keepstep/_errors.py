"""The exception family."""


class KeepStepError(Exception):
    """Base class of every error that keepstep raises.

    Not a RuntimeError: Composer inspects the text of those, and may retry or reword them.
    """


class ConfigurationError(KeepStepError, ValueError):
    """An argument is wrong, or does not fit the model."""


class UnsupportedError(KeepStepError):
    """A guard cannot work with this set-up or with these library versions."""


class BypassedWrapperError(KeepStepError):
    """A gradient was computed around the DDP wrapper, so the ranks would have drifted apart."""
