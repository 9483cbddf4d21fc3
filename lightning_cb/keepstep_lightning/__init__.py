"""keepstep's callbacks for `lightning` and `pytorch_lightning`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keepstep_lightning._callbacks import (
        AutoMicrobatch,
        ElasticResume,
        HangReport,
        KeepStep,
        Lockstep,
        LossCycleGuard,
        ParameterGuard,
        TrainMode,
    )

__all__ = [
    "AutoMicrobatch",
    "ElasticResume",
    "HangReport",
    "KeepStep",
    "Lockstep",
    "LossCycleGuard",
    "ParameterGuard",
    "TrainMode",
]


def __getattr__(name: str) -> Any:
    # Lazy, because the callbacks import both Lightning distributions and discovery needs only one.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keepstep_lightning import _callbacks

    return getattr(_callbacks, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
