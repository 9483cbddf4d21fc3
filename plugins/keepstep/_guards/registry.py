"""The guards that work under every trainer, in the order in which they hear of events."""

from collections.abc import Callable

from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._guards.hang_report import HangReport
from keepstep._guards.lockstep import Lockstep
from keepstep._guards.loss_cycle_guard import LossCycleGuard
from keepstep._guards.parameter_guard import ParameterGuard
from keepstep._guards.train_mode import TrainMode
from keepstep._suite import Guard

GUARDS: dict[str, Callable[..., Guard]] = {
    "LossCycleGuard": LossCycleGuard,
    "TrainMode": TrainMode,
    "ParameterGuard": ParameterGuard,
    "AutoMicrobatch": AutoMicrobatch,
    "Lockstep": Lockstep,
    "HangReport": HangReport,
}
