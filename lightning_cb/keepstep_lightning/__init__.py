"""keepstep's callbacks for `lightning` and `pytorch_lightning`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keepstep_lightning._callbacks import *  # noqa: F403

__all__ = ["AutoMicrobatch", "ElasticResume", "ExactResume", "HangReport", "HealthCheck", "KeepStep"]  # noqa: F405
__all__ += ["Lockstep", "LossCycleGuard", "ParameterGuard", "TrainMode"]  # noqa: F405


def __getattr__(name: str) -> Any:
    # Lazy, because the callbacks import both Lightning distributions and discovery needs only one.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("keepstep_lightning._callbacks"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
