"""All that an adapter sees of the core. See docs/maintainers/extending.md.

An adapter describes its trainer as a `Host` and each batch as a `Step`, and calls a `Session`.
"""

from keepstep._containers.batches import fields, mapped, rebuilt, tensors, with_leaves
from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import RestOfEpoch
from keepstep._data.epoch import Epoch
from keepstep._data.padding import Participation
from keepstep._data.plain_loop import PlainLoop
from keepstep._data.resume import Start
from keepstep._data.sample_order import SampleOrder
from keepstep._data.sample_position import Batching, ResumedRun, SamplePosition, SavedRun, Schedule
from keepstep._data.source import Progress, Restart, Skip, Source
from keepstep._engines.topology import is_distributed
from keepstep._guards.hang_report.roll_call import expect_all_ranks
from keepstep._heap import instances_of
from keepstep._integrations import pairs, stock_models, stock_trainers
from keepstep._integrations.packing import Packing
from keepstep._integrations.trl import RunningMetrics
from keepstep._report import say, warn
from keepstep._session import shards
from keepstep._session.between_jobs import cut_cycles_early, cuts_cycles, remembered_state
from keepstep._session.engines import deepspeed_in, fsdp1_in
from keepstep._session.entry_text import entry_as_text, entry_from_text
from keepstep._session.events import Event, MicrobatchSizeResumed
from keepstep._session.session import Session
from keepstep._session.update import Update
from keepstep._step import (
    NO_BATCH,
    Advice,
    Backward,
    Branch,
    Host,
    HostSpec,
    Logged,
    LoopSpec,
    LossObserver,
    ManualPass,
    ManualStep,
    Microbatch,
    Result,
    SplitSpec,
    Step,
    StepSpec,
    Whereabouts,
    ZeroGrad,
)
from keepstep._step.state.batch.snapshot import OuterState
from keepstep._step.state.loss_function.closure import Closure
from keepstep._tree import unwrapped, unwrapping
