"""keepstep's callbacks for Composer."""

from keepstep_composer._callbacks import AutoMicrobatch, KeepStep, LossCycleGuard, SyncHooks, TrainMode

__all__ = ["AutoMicrobatch", "KeepStep", "LossCycleGuard", "SyncHooks", "TrainMode"]
