"""The public callbacks, which carry their options and find their trainer.

None of them is an `ExportableState`. The Trainer would write such a callback's name into each checkpoint, and
look for it again on a resume.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    advice = "Install keepstep's `transformers` extra."
    raise ImportError(f"keepstep_transformers needs transformers. {advice}") from error

from keepstep import ConfigurationError, UnsupportedError, _config
from keepstep._session import warn
from keepstep_transformers._upstream import require_names

if TYPE_CHECKING:
    from transformers import TrainerControl, TrainerState, TrainingArguments
    from typing_extensions import Self


@functools.cache
def _why_unsupported() -> str:
    """It is empty if the adapter can run on the installed transformers."""
    try:
        require_names()
    except UnsupportedError as error:
        return str(error)
    return ""


@functools.cache
def _attaching() -> ModuleType:
    """Imports the rest of the adapter, which would fail on a transformers that is not supported."""
    return importlib.import_module("keepstep_transformers._attaching")


class _Callback(_config.Options, TrainerCallback):  # type: ignore[misc]
    """Attaches itself to its trainer, whether it comes in `callbacks=` or through `add_callback`."""

    def __new__(cls, *args: object, **kwargs: object) -> "Self":
        callback: Self = super().__new__(cls)
        if _why_unsupported():
            return callback
        _attaching().await_trainer(callback)
        # If `add_callback` is given a class, it makes the instance itself.
        _attaching().notice_adding(callback, sys._getframe(1))
        return callback

    @property  # type: ignore[misc]
    def __class__(self) -> type["Self"]:
        """`add_callback` fires no event. All that it does to an instance is to read this attribute."""
        if not _why_unsupported():
            _attaching().notice_adding(self, sys._getframe(1))
        return type(self)

    def on_init_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        if not _why_unsupported():
            _attaching().attach(self, "state", state)

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        """Stops a run that would go unguarded, as when the callback was appended to the handler's list."""
        if problem := _why_unsupported():
            self._refuse(problem)
        elif not _attaching().is_guarded(state):
            raise ConfigurationError(
                f"{type(self).__name__} has missed the start of this run. Pass it in callbacks=, or to "
                "trainer.add_callback, and then call trainer.train()."
            )

    def _refuse(self, problem: str) -> None:
        """A guard that was asked for by name stops the job. Without the others it trains as it would have."""
        for request in _config.winning_requests([self]).values():
            if request.origin is _config.Origin.NAMED:
                raise UnsupportedError(f"{request.name} cannot run: {problem}")
        warn(f"All guards are off: {problem}")


class KeepStep(_config.KeepStepOptions, _Callback):
    """All of keepstep's guards."""


class TrainMode(_config.TrainModeOptions, _Callback):
    """Keeps what trains in train mode, and frozen teachers and frozen BatchNorm in eval."""


class LossCycleGuard(_config.LossCycleGuardOptions, _Callback):
    """Repairs a loss that holds its own model, and stops a loss that bypasses DDP."""


class AutoMicrobatch(_config.AutoMicrobatchOptions, _Callback):
    """When any rank runs out of memory, all ranks redo the batch with less, to the same result."""


class ParameterGuard(_config.ParameterGuardOptions, _Callback):
    """Lets frozen tables regrow, and stops trainable parameters from being replaced unnoticed."""


class HangReport(_config.HangReportOptions, _Callback):
    """Turns a deadlock into an error, on every rank, that names its cause."""


class HealthCheck(_config.HealthCheckOptions, _Callback):
    """Catches what would make a run finish wrong: NaN, shared samples, settings that differ, and more."""


class ExactResume(_config.ExactResumeOptions, _Callback):
    """Resumes with each rank's own random state, at its own place in the epoch."""


class ElasticResume(_config.ElasticResumeOptions, _Callback):
    """Resumes at any world size and global batch, with the optimizer's state, at the next sample."""


class Lockstep(_config.LockstepOptions, _Callback):
    """Lets ranks skip layers, call them in any order, have no loss, or run out of data."""


# A pickle stores the module of a class, and must name the public one.
for _callback in _Callback.__subclasses__():
    _callback.__module__ = __package__
