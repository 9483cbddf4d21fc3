"""The step: runs a batch on all ranks, and again after a failure.

A batch goes from `runner` through the retry loop in `retry` to an `attempt`, which makes one or more
`passes`. The `window` keeps the batches since the optimizer last stepped, and `state/` the snapshots from
which they can be replayed. `host` and `step` are what an adapter implements. A step that runs its optimizers
itself is a `manual_step`, and has a `manual_attempt` and a `manual_history`.
"""

from keepstep._step.host import Advice, Branch, Host, HostSpec, LoopSpec, Whereabouts
from keepstep._step.manual_step import ManualPass, ManualStep
from keepstep._step.passes import PassRunner
from keepstep._step.plan import Plan
from keepstep._step.runner import LoopSetup, Runner
from keepstep._step.step import (
    NO_BATCH,
    Backward,
    Logged,
    LossObserver,
    Microbatch,
    Result,
    SplitSpec,
    Step,
    StepSpec,
    ZeroGrad,
)
from keepstep._step.window import Window
