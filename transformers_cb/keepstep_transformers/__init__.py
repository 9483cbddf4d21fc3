"""keepstep's callbacks for the transformers Trainer, and so for TRL and sentence-transformers."""

from keepstep_transformers._callbacks import *  # noqa: F403

__all__ = ["AutoMicrobatch", "ElasticResume", "ExactResume", "HangReport", "HealthCheck", "KeepStep"]  # noqa: F405
__all__ += ["Lockstep", "LossCycleGuard", "ParameterGuard", "TrainMode"]  # noqa: F405
