"""The guards that work under every trainer, in the order in which they hear of events."""

from collections.abc import Callable

from keepstep._auto_microbatch import AutoMicrobatch
from keepstep._hang_report import HangReport
from keepstep._lockstep import Lockstep
from keepstep._loss_cycle_guard import LossCycleGuard
from keepstep._parameter_guard import ParameterGuard
from keepstep._suite import Guard
from keepstep._train_mode import TrainMode

GUARDS: dict[str, Callable[..., Guard]] = {
    "LossCycleGuard": LossCycleGuard,
    "TrainMode": TrainMode,
    "ParameterGuard": ParameterGuard,
    "AutoMicrobatch": AutoMicrobatch,
    "Lockstep": Lockstep,
    "HangReport": HangReport,
}
