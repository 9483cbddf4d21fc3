"""The step: runs a batch on all ranks, and again after a failure."""

from keepstep._step.interface import NO_BATCH, Branch, FusedStep, Host, Logged, Microbatch, Result, Step
from keepstep._step.passes import PassRunner
from keepstep._step.runner import Runner
from keepstep._step.window import Window
