"""The errors that keepstep raises. All are public, and exported by `keepstep`."""

import torch

from keepstep._base_errors import ConfigurationError as ConfigurationError
from keepstep._base_errors import KeepStepError as KeepStepError


class UnsupportedError(KeepStepError):
    """A guard cannot work with this set-up or with these library versions."""


class BypassedWrapperError(KeepStepError):
    """A gradient was computed around the DDP wrapper, so the ranks would have drifted apart."""


class BatchError(KeepStepError):
    """A batch cannot be split or replayed safely."""


class OutOfMemoryError(KeepStepError, torch.OutOfMemoryError):
    """A rank ran out of memory where no exact remedy is left."""


class RankFailedError(KeepStepError):
    """One rank's exception, raised on all ranks. Where possible it is also of the original's type."""


class CheckpointError(KeepStepError):
    """A checkpoint is damaged, or does not fit the model."""


class ParameterError(KeepStepError):
    """A trainable parameter was replaced or added after the engine took the model."""


class NoGradientError(KeepStepError):
    """The run would finish without training what it is meant to train."""


class HangError(KeepStepError):
    """The ranks wait for each other in ways that can never match, or one of them has died."""


class DriftError(KeepStepError):
    """A parameter or an optimizer's setting that should be equal on all ranks is not."""


class NonFiniteError(KeepStepError):
    """A loss or a gradient is NaN or infinite, and nothing else would have dealt with it."""


# These errors belong to all ranks together, so a report names no rank as their source.
COMMON_ERRORS = (DriftError, HangError, NonFiniteError)
