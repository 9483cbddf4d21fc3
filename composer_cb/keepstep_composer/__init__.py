"""keepstep's callbacks for Composer."""

from keepstep_composer._callbacks import *  # noqa: F403

__all__ = ["AutoMicrobatch", "ExactResume", "HangReport", "HealthCheck", "KeepStep", "Lockstep"]  # noqa: F405
__all__ += ["LossCycleGuard", "ParameterGuard", "SyncHooks", "TrainMode"]  # noqa: F405
