"""The guards that work under every trainer, in the order in which they hear of events."""

from collections.abc import Callable

from keepstep._suite import Guard
from keepstep.guards.auto_microbatch import AutoMicrobatch
from keepstep.guards.hang_report import HangReport
from keepstep.guards.lockstep import Lockstep
from keepstep.guards.loss_cycle_guard import LossCycleGuard
from keepstep.guards.parameter_guard import ParameterGuard
from keepstep.guards.train_mode import TrainMode

GUARDS: dict[str, Callable[..., Guard]] = {
    "LossCycleGuard": LossCycleGuard,
    "TrainMode": TrainMode,
    "ParameterGuard": ParameterGuard,
    "AutoMicrobatch": AutoMicrobatch,
    "Lockstep": Lockstep,
    "HangReport": HangReport,
}
