"""keepstep's callbacks for Composer.

A map of the files, from the outside in:

    _callbacks.py       the public callbacks, which hand Composer's events to a Job
    _unasked.py         the callback that `keepstep run` adds
    _job.py             one Trainer's session, and the way of its loops and events into that
    _host.py            the Trainer, as the core sees it
    _training.py        a training batch, from Composer's loop to the optimizer
    _training_step.py   the passes of that batch
    _evaluation.py      the batches of `eval`
    _prediction.py      the batches of `predict`
    _steps.py           what the steps of training and of evaluation share
    _batches.py         the reading of loaders, where one rank's may end before another's
    _resume.py          each rank's place in the data, in checkpoints
    _checkpoints.py     the rest of the session's state in checkpoints, and the saved microbatch size
    _sync_hooks.py      SyncHooks, the one guard that is for Composer alone
    _votes.py           the hooks with which Composer's ranks vote on out-of-memory
    _upstream.py        the checks of Composer's private names, and the keys that its sharded load reads
"""

from keepstep_composer._callbacks import (
    AutoMicrobatch,
    ExactResume,
    HangReport,
    HealthCheck,
    KeepStep,
    Lockstep,
    LossCycleGuard,
    ParameterGuard,
    SyncHooks,
    TrainMode,
)

__all__ = [
    "AutoMicrobatch",
    "ExactResume",
    "HangReport",
    "HealthCheck",
    "KeepStep",
    "Lockstep",
    "LossCycleGuard",
    "ParameterGuard",
    "SyncHooks",
    "TrainMode",
]
