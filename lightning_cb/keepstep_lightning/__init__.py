"""keepstep's callbacks for `lightning` and `pytorch_lightning`.

Lightning has no hook around a batch's forward and backward. So for the length of a job, the adapter wraps
methods of the trainer's loops and of its strategy.

    The ways in. They import no guard before a job needs one.
        _callbacks      The callbacks that a user passes to the Trainer.
        _discovery      The callback that Lightning adds by itself, through an entry point.
        _hooks          Their common base, which hands Lightning's hooks to the job.

    A job, which is one call of fit, validate, test or predict.
        _job            Opens and closes the session, and installs all that follows.
        _host           Describes the trainer to the core.
        _upstream       Checks at start-up the private names of Lightning that the adapter uses.
        _advice         Tells a hang report what to advise under Lightning.
        _after_failure  Keeps what Lightning does after an error from hiding that error.
        _modes          Marks the hooks in which a user chooses train or eval mode.

    Batches.
        _training       Runs a training batch as a Step, and gates the optimizer.
        _evaluation     Runs a batch of validation, test or prediction as a Step.
        _logs           Holds back `self.log` until its batch has succeeded.
        _syncs          Checks that all ranks reduce the same logged value.
        _data           Reads the loaders through an Epoch, which pads a short rank.

    Checkpoints.
        _checkpoints    Writes and reads the checkpoint's `keepstep` entry.
        _shards         Stamps and loads the checkpoints of the sharded strategies.
        _resume         Goes on at the saved place in the epoch.
        _opening        Keeps the loaders of a resumed run closed until that place is known.

A trainer may be from either distribution. So annotations name the classes of `lightning.pytorch`, and at run
time Lightning's modules are found from the trainer's own objects.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keepstep_lightning._callbacks import (
        AutoMicrobatch,
        ElasticResume,
        ExactResume,
        HangReport,
        HealthCheck,
        KeepStep,
        Lockstep,
        LossCycleGuard,
        ParameterGuard,
        TrainMode,
    )

__all__ = [
    "AutoMicrobatch",
    "ElasticResume",
    "ExactResume",
    "HangReport",
    "HealthCheck",
    "KeepStep",
    "Lockstep",
    "LossCycleGuard",
    "ParameterGuard",
    "TrainMode",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # The callbacks import both distributions, which discovery must not pay for.
    from keepstep_lightning import _callbacks

    return getattr(_callbacks, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
