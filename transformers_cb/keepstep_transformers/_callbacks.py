"""The public callbacks.

None is an `ExportableState`, which would tie a checkpoint to it. They carry options and find their trainer.
"""

import functools
import importlib
import sys
from typing import Any

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    advice = "Install keepstep's `transformers` extra."
    raise ImportError(f"keepstep_transformers needs transformers. {advice}") from error

from keepstep import ConfigurationError, _config
from keepstep_transformers._upstream import probe


@functools.cache
def _attaching() -> Any:
    """The rest of the adapter, which an old transformers could not even import."""
    probe()
    return importlib.import_module("keepstep_transformers._attaching")


class _Events(_config.Options, TrainerCallback):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _attaching().await_trainer(callback := super().__new__(cls))
        _attaching().notice_adding(callback, sys._getframe(1))  # `add_callback` was given the class
        return callback

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`add_callback` fires no event. All that it does to a callback is to read this."""
        _attaching().notice_adding(self, sys._getframe(1))
        return type(self)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _attaching().attach(self, "state", state)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not _attaching().is_guarded(state):
            raise ConfigurationError(
                f"{type(self).__name__} has missed the start of this run. Pass it in callbacks=, or to "
                "trainer.add_callback, and then call trainer.train()."
            )


class KeepStep(_config.KeepStepOptions, _Events):
    """All of keepstep's guards."""


class TrainMode(_config.TrainModeOptions, _Events):
    """Keeps what trains in train mode, and frozen teachers and frozen BatchNorm in eval."""


class LossCycleGuard(_config.LossCycleGuardOptions, _Events):
    """Repairs a loss that holds its own model, and stops a loss that bypasses DDP."""


class AutoMicrobatch(_config.AutoMicrobatchOptions, _Events):
    """When any rank runs out of memory, all ranks redo the batch with less, to the same result."""


class ParameterGuard(_config.ParameterGuardOptions, _Events):
    """Lets frozen tables regrow, and stops trainable parameters from being replaced unnoticed."""


class HangReport(_config.HangReportOptions, _Events):
    """Turns a deadlock into an error, on every rank, that names its cause."""


class HealthCheck(_config.HealthCheckOptions, _Events):
    """Catches what would make a run finish wrong: NaN, shared samples, settings that differ, and more."""


class ExactResume(_config.ExactResumeOptions, _Events):
    """Resumes with each rank's own random state, at its own place in the epoch."""


class ElasticResume(_config.ElasticResumeOptions, _Events):
    """Resumes at any world size and global batch, with the optimizer's state, at the next sample."""


class Lockstep(_config.LockstepOptions, _Events):
    """Lets ranks skip layers, call them in any order, have no loss, or run out of data."""


for _callback in _Events.__subclasses__():
    _callback.__module__ = __package__  # the path that pickles store
