"""keepstep's callbacks for Composer."""

from keepstep_composer._callbacks import (
    AutoMicrobatch,
    KeepStep,
    Lockstep,
    LossCycleGuard,
    SyncHooks,
    TrainMode,
)

__all__ = ["AutoMicrobatch", "KeepStep", "Lockstep", "LossCycleGuard", "SyncHooks", "TrainMode"]
