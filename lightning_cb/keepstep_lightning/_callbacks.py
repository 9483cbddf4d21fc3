"""The public callbacks. Each is a Callback of every Lightning distribution that is installed."""

import contextlib
import importlib
from typing import TYPE_CHECKING

from keepstep import _config
from keepstep_lightning._hooks import Hooks


def _installed_bases() -> tuple[type, ...]:
    """A Trainer knows only its own distribution's Callback, and a user may have both installed."""
    bases = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            bases.append(importlib.import_module(package).Callback)
    if not bases:
        raise ImportError("keepstep_lightning needs Lightning. Install keepstep with its `lightning` extra.")
    return tuple(bases)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", _installed_bases(), {})


class KeepStep(_config.KeepStepOptions, Hooks, _Callback):
    """All of keepstep's guards."""


class TrainMode(_config.TrainModeOptions, Hooks, _Callback):
    """Keeps what trains in train mode, and frozen teachers and frozen BatchNorm in eval."""


class LossCycleGuard(_config.LossCycleGuardOptions, Hooks, _Callback):
    """Repairs a loss that holds its own model, and stops a loss that bypasses DDP."""


class AutoMicrobatch(_config.AutoMicrobatchOptions, Hooks, _Callback):
    """When any rank runs out of memory, all ranks redo the batch with less, to the same result."""


class ParameterGuard(_config.ParameterGuardOptions, Hooks, _Callback):
    """Lets frozen tables regrow, and stops trainable parameters from being replaced unnoticed."""


class HangReport(_config.HangReportOptions, Hooks, _Callback):
    """Turns a deadlock into an error, on every rank, that names its cause."""


class HealthCheck(_config.HealthCheckOptions, Hooks, _Callback):
    """Catches what would make a run finish wrong: NaN, shared samples, settings that differ, and more."""


class ExactResume(_config.ExactResumeOptions, Hooks, _Callback):
    """Resumes with each rank's own random state, at its own place in the epoch."""


class ElasticResume(_config.ElasticResumeOptions, Hooks, _Callback):
    """Loads DeepSpeed checkpoints at any world size, and in little memory."""


class Lockstep(_config.LockstepOptions, Hooks, _Callback):
    """Lets ranks skip layers, call them in any order, have no loss, or run out of data."""


# Pickles and LightningCLI's YAML store a class's module, so that must be the public one.
for _callback in _Callback.__subclasses__():
    _callback.__module__ = __package__
