"""The guards, each in a folder with its own parts. Their options are declared in `_config`."""

from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._guards.base import Guard
from keepstep._guards.elastic_resume import ElasticResume
from keepstep._guards.exact_resume import ExactResume
from keepstep._guards.hang_report import HangReport
from keepstep._guards.health_check import HealthCheck
from keepstep._guards.lockstep import Lockstep
from keepstep._guards.loss_cycle_guard import LossCycleGuard
from keepstep._guards.parameter_guard import ParameterGuard
from keepstep._guards.train_mode import TrainMode

# In the order in which they hear of events.
GUARDS: list[type[Guard]] = [LossCycleGuard, TrainMode, ParameterGuard]
GUARDS += [AutoMicrobatch, Lockstep, HealthCheck, HangReport, ElasticResume, ExactResume]
