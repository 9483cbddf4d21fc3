"""keepstep's callbacks for Composer."""

from keepstep_composer._callbacks import (
    AutoMicrobatch,
    HangReport,
    KeepStep,
    Lockstep,
    LossCycleGuard,
    ParameterGuard,
    SyncHooks,
    TrainMode,
)

__all__ = [
    "AutoMicrobatch",
    "HangReport",
    "KeepStep",
    "Lockstep",
    "LossCycleGuard",
    "ParameterGuard",
    "SyncHooks",
    "TrainMode",
]
